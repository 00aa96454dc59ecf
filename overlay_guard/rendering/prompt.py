"""Builds the prompt's text with each span's range, and validates that nothing is omitted."""

import json
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from overlay_guard.errors import OverlayGuardError, RenderError
from overlay_guard.messages import Message, Tool
from overlay_guard.rendering.chat_template import (
    ChatTemplate,
    TemplateInputs,
    find_commentary_indices,
    list_dialects,
)
from overlay_guard.rendering.placeholders import (
    NONCE,
    Escape,
    Placeholders,
    Segment,
    Side,
    TemplateOutput,
)
from overlay_guard.spans import Part

_STRIPS_CHARACTERS: dict[Side, re.Pattern[str]] = {
    "left": re.compile(r"(?:strip(?<!rstrip)|trim)\(\s*[^\s)]"),
    "right": re.compile(r"(?:strip(?<!lstrip)|trim)\(\s*[^\s)]"),
}


class PartRange(NamedTuple):
    """A range of prompt characters that must yield no control token."""

    start: int
    end: int
    part: Part
    escape: Escape
    """The escaping that the template applied to the part's text."""


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    """One conversation with its chat template."""

    template: ChatTemplate
    messages: Sequence[Message]
    tools: Sequence[Tool]
    contains_control_token: Callable[[str], bool]

    def build_text(self) -> tuple[str, list[PartRange]]:
        """Run the template on placeholders, then substitute the text for them."""
        placeholders, output = self.run_template()
        parsed_output = placeholders.split_output(output)
        rendered_indices = {index for index, _ in parsed_output.occurrences}
        for index, value in enumerate(placeholders.values):
            if value.required and index not in rendered_indices:
                raise _create_omission_error(f"marked text from {value.required}")
        left, right = (
            self._measure_stripping(side, placeholders, parsed_output) for side in ("left", "right")
        )

        texts, position = [parsed_output.literals[0]], len(parsed_output.literals[0])
        part_ranges: list[PartRange] = []
        last_owner = None
        for occurrence_index, (index, escape) in enumerate(parsed_output.occurrences):
            segments = placeholders.values[index].segments
            if escape is not str:
                segments = [(escape(text), owner) for text, owner in segments]
            if occurrence_index in left or occurrence_index in right:
                segments = _trim_segments(
                    segments, left.get(occurrence_index, 0), right.get(occurrence_index, 0)
                )
            for text, owner in segments:
                start, position = position, position + len(text)
                texts.append(text)
                if owner is None:
                    continue
                if owner == last_owner and part_ranges[-1].end == start:
                    start = part_ranges.pop().start
                part_ranges.append(PartRange(start, position, placeholders.parts[owner], escape))
                last_owner = owner
            texts.append(parsed_output.literals[occurrence_index + 1])
            position += len(texts[-1])
        return "".join(texts), part_ranges

    def run_template(self, expose: Side | None = None) -> tuple[Placeholders, str]:
        """Return the template's output, in the first dialect that it accepts."""
        key_order = str if "sort_keys" in self.template.source else str.lower  # As dictsort does.
        has_calls = any(message.tool_calls for message in self.messages)
        inline_format = self.template.detect_inline_format() if has_calls else None
        errors: list[Exception] = []
        for dialect in list_dialects(self.messages):
            inputs = TemplateInputs(
                Placeholders(expose), dialect, self.contains_control_token, key_order, inline_format
            )
            try:
                return inputs.placeholders, self.template.apply(
                    inputs.convert_messages(self.messages),
                    tools=inputs.convert_tools(self.tools),
                    add_generation_prompt=self.template.add_generation_prompt,
                )
            except (OverlayGuardError, ImportError):
                raise
            except RecursionError as error:  # Nesting in marked text must not pick the dialect.
                errors.append(error)
                break
            except Exception as error:  # A template is a program, and may raise anything.
                errors.append(error)
        # A template's own raise_exception() says more than a crash in the wrong dialect.
        cause = next((e for e in errors if type(e).__name__ == "TemplateError"), errors[0])
        raise RenderError(
            f"The chat template refuses this conversation ({type(cause).__name__}: {cause}). "
            "Change the messages to suit it, or pass another chat_template."
        ) from cause

    def _measure_stripping(
        self, side: Side, hidden: Placeholders, parsed_output: TemplateOutput
    ) -> dict[int, int]:
        """Return how many characters strip('\\n') removes from one side of each blank value.

        Such a call leaves a placeholder alone, so a second pass puts the real whitespace beside
        it. Only the amount that goes missing is used: the second pass cannot change anything else.
        """
        stripped_lengths: dict[int, int] = {}
        if side not in hidden.open_sides or not _STRIPS_CHARACTERS[side].search(
            self.template.source
        ):
            return stripped_lengths
        with suppress(RenderError):
            placeholders, output = self.run_template(side)
            exposed = placeholders.split_output(output)
            if exposed.occurrences != parsed_output.occurrences:
                return stripped_lengths
            for occurrence_index, (index, escape) in enumerate(parsed_output.occurrences):
                if not hidden.values[index].is_blank:
                    continue
                whitespace = escape("".join(text for text, _ in hidden.values[index].segments))
                literal_index = occurrence_index + (side == "right")
                without, actual = (
                    parsed_output.literals[literal_index],
                    exposed.literals[literal_index],
                )
                stripped_length = len(without) + len(whitespace) - len(actual)
                retained = (
                    without + whitespace[stripped_length:]
                    if side == "left"
                    else whitespace[:-stripped_length] + without
                )
                if stripped_length > 0 and actual == retained:
                    stripped_lengths[occurrence_index] = stripped_length
        return stripped_lengths


def _trim_segments(segments: list[Segment], left: int, right: int) -> list[Segment]:
    """Remove `left` and `right` characters from the ends of consecutive segments."""
    end = sum(len(text) for text, _ in segments) - right
    retained, position = [], 0
    for text, owner in segments:
        if rest := text[max(left - position, 0) : max(end - position, 0)]:
            retained.append((rest, owner))
        position += len(text)
    return retained


def _create_omission_error(location: str) -> RenderError:
    return RenderError(
        f"The chat template drops {location}, so the model would never see it. "
        "Move or remove it, or pass a chat_template that shows it."
    )


_SENTINEL = re.compile(rf"{NONCE}(\d{{8}})")
_MAX_CACHED_SHAPES = 4096
_validated_shapes: set[int] = set()
"""Hashes of the conversation shapes that passed, so that each costs one extra pass, once."""


def validate_completeness(prompt: PromptBuilder) -> None:
    """Raise `RenderError` if the template omits a message, a tool call or a tool.

    The template runs on a conversation of the same shape, with a unique sentinel in each field.
    Searching the real prompt would prove nothing: "user" is found in it whatever was dropped.
    Unmarked text is retained, because it can steer the template, as `/system_override` does.
    """
    shape = hash(
        (
            prompt.template.source,
            prompt.template.add_generation_prompt,
            prompt.template.arguments,
            tuple(map(_get_shape, prompt.messages)),
            tuple(tool["function"]["name"] for tool in prompt.tools),
        )
    )
    if shape in _validated_shapes:
        return
    locations: list[str | None] = []

    def create_sentinel(location: str | None) -> str:
        locations.append(location)
        return f"{NONCE}{len(locations) - 1:08}"

    messages, optional = [], find_commentary_indices(prompt.messages)
    for index, message in enumerate(prompt.messages):
        location, content = f"messages[{index}] ({message.role})", message.content
        if _has_content(message):
            location = (
                f"the text beside the calls in {location}" if message.tool_calls else location
            )
            suffix = create_sentinel(None if index in optional else location)
            content = (Part(_join_unmarked_text(message) + suffix),)
        calls = tuple(
            replace(
                call,
                arguments=Part(json.dumps({"a": create_sentinel(f"a tool call in {location}")})),
            )
            for call in message.tool_calls
        )
        messages.append(replace(message, content=content, tool_calls=calls))
    tools = [
        {**tool, "function": {**tool["function"], "name": create_sentinel(f"tools[{index}]")}}
        for index, tool in enumerate(prompt.tools)
    ]

    _, output = replace(prompt, messages=messages, tools=tools).run_template()
    rendered_indices = set(map(int, _SENTINEL.findall(output)))
    for index, missing in enumerate(locations):
        if missing and index not in rendered_indices:
            raise _create_omission_error(missing)
    if len(_validated_shapes) >= _MAX_CACHED_SHAPES:
        _validated_shapes.clear()
    _validated_shapes.add(shape)


def _has_content(message: Message) -> bool:
    """Return whether the content is required. That of a user or tool is, even if blank."""
    return message.role in ("user", "tool") or any(part.text.strip() for part in message.content)


def _join_unmarked_text(message: Message) -> str:
    return "".join("x" if part.overlays else part.text for part in message.content)


def _get_shape(message: Message) -> Hashable:
    calls = tuple((call.id, call.name) for call in message.tool_calls)
    content = _has_content(message), bool(message.content), bool(message.reasoning)
    return (
        message.role,
        content,
        _join_unmarked_text(message),
        calls,
        message.tool_call_id,
        message.name,
    )
