"""Chat templates, their arguments, and their inputs with placeholders for marked text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

from overlay_guard.errors import InputError, RenderError, require_extra
from overlay_guard.messages import Message, PastCall, Tool
from overlay_guard.rendering.call_formats import CallFormat, detect_instructed_format, to_json
from overlay_guard.rendering.placeholders import Placeholders
from overlay_guard.spans import Part, Span

type Dicts = list[dict[str, Any]]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


_STRFTIME_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])(?P<pattern>[^"'\\]*)\1\s*\)""")
_ARGUMENT_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}", re.ASCII | re.IGNORECASE)
_ARGUMENT_STRING = re.compile(r"[\w.:-]{0,32}", re.ASCII)
_MAX_ARGUMENT_COUNT = 32
_RESERVED_NAME = re.compile(
    # Inputs of the template, special tokens, and functions that the template calls.
    r"messages|conversations?|documents|(.*_)?tools|.*_tokens?"
    r"|strftime_now|raise_exception|namespace|dict|range|cycler|joiner|lipsum|self"
    # Parameters of `apply_chat_template`.
    r"|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|padding|truncation|max_length|return_.*"
)


def validate_template_kwargs(arguments: object) -> dict[str, Any]:
    """Validate `chat_template_kwargs`, and return a copy.

    A template writes its arguments unmarked, so they are limited to switches such as
    `enable_thinking=False` or `reasoning_effort="low"`.

    Raises:
        InputError: If a name is reserved, or a value is not a boolean, number, None or one word.
    """
    if not isinstance(arguments, Mapping) or len(arguments) > _MAX_ARGUMENT_COUNT:
        raise InputError(
            f"chat_template_kwargs must be a dict of at most {_MAX_ARGUMENT_COUNT} items, "
            "such as {'enable_thinking': False}."
        )
    for name, value in arguments.items():
        if not isinstance(name, str) or not _ARGUMENT_NAME.fullmatch(name):
            raise InputError("Each key of chat_template_kwargs must be a Jinja variable name.")
        if _RESERVED_NAME.fullmatch(name):
            raise InputError(
                f"chat_template_kwargs cannot set {name!r}, which the renderer controls. "
                "Remove it, and pass text in messages or tools."
            )
        is_word = isinstance(value, str) and _ARGUMENT_STRING.fullmatch(value)
        is_number = isinstance(value, int | float) and abs(value) < 2**63
        if not (is_word or is_number or value is None):
            raise InputError(
                f"chat_template_kwargs[{name!r}] must be a boolean, a finite number, None, or up "
                "to 32 letters, digits or any of _ . : - because it enters the prompt unmarked. "
                "Pass other text in messages."
            )
    return dict(arguments)


class ChatTemplate(NamedTuple):
    """A chat template that is ready to run."""

    source: str
    """The Jinja text. It is empty for the built-in ChatML."""
    add_generation_prompt: bool
    apply: Callable[..., str]
    """Takes the messages, then `tools=` and `add_generation_prompt=`."""
    arguments: tuple[tuple[str, Any], ...] = ()
    """The `chat_template_kwargs` that are bound to `apply`."""

    def bind_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """Return the template with the variables in `arguments` set."""
        apply = partial(self.apply, **arguments)
        return self._replace(apply=apply, arguments=tuple(arguments.items()))

    def detect_inline_format(self) -> CallFormat | None:
        """Return the call format of a template that describes one but never writes past calls."""
        return None if "tool_calls" in self.source else detect_instructed_format(self.apply)


def substitute_date(source: str, date: datetime) -> str:
    """Replace each `strftime_now("...")` in Jinja `source` with its result at `date`.

    transformers passes only plain data to a template, so the function cannot be overridden.
    """
    source = _STRFTIME_CALL.sub(lambda match: to_json(date.strftime(match["pattern"])), source)
    if re.search(r"strftime_now\s*\(", source):
        raise RenderError(
            "template_date requires the chat template to call strftime_now with a string literal. "
            "Pass a chat_template that does."
        )
    return source


def load_tokenizer_template(
    tokenizer: Any, chat_template: str | None, has_tools: bool, add_generation_prompt: bool
) -> ChatTemplate:
    """Return `chat_template` or the tokenizer's own. Raise `RenderError` if there is neither."""
    try:
        source = tokenizer.get_chat_template(chat_template, [] if has_tools else None)
    except ValueError as error:
        raise RenderError(
            "The tokenizer has no default chat template. Use an instruct model's tokenizer, "
            "or pass chat_template."
        ) from error
    apply = partial(tokenizer.apply_chat_template, chat_template=source, tokenize=False)
    return ChatTemplate(source, add_generation_prompt, apply)


def load_standalone_template(
    chat_template: str | None, add_generation_prompt: bool
) -> ChatTemplate:
    """Return `chat_template` or ChatML, to run without transformers."""
    apply = _render_chatml if chat_template is None else _compile_template(chat_template)
    return ChatTemplate(chat_template or "", add_generation_prompt, apply)


def _render_chatml(
    messages: Dicts, *, tools: Dicts | None, add_generation_prompt: bool, **_: Any
) -> str:
    """ChatML, with the tools in a system turn of their own and each call as a line of JSON."""
    turns = [("system", "\n".join(map(to_json, tools)))] if tools else []
    for message in messages:
        calls = (to_json(call["function"]) for call in message.get("tool_calls", ()))
        turns.append((message["role"], "\n".join(filter(None, [message.get("content"), *calls]))))
    text = "".join(f"<|im_start|>{role}\n{body}<|im_end|>\n" for role, body in turns)
    return text + "<|im_start|>assistant\n" * add_generation_prompt


@lru_cache(maxsize=32)
def _compile_template(source: str) -> Callable[..., str]:
    """Compile a template with the settings and helpers that transformers gives it."""
    with require_extra("tiktoken"):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    helpers = {
        "raise_exception": raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "bos_token": "",
        "eos_token": "",
    }
    try:
        # {% generation %} only labels text for training; {% with %} has the same output and scope.
        template = environment.from_string(_GENERATION_TAG.sub(r"\1\2with", source), helpers)
    except TemplateError as error:
        raise RenderError(f"The chat template is not valid Jinja: {error}. Correct it.") from error
    return lambda messages, **variables: template.render(messages=messages, **variables)


@dataclass(frozen=True, slots=True)
class Dialect:
    """The form of past tool calls that a template expects. The default is transformers'."""

    string_arguments: bool = False
    empty_content: bool = False
    """Write "" for an assistant message with no content, instead of leaving the key out."""


def list_dialects(messages: Sequence[Message]) -> list[Dialect]:
    """Return the dialects in which these messages differ, in the order to try them."""
    strings = (False, True) if any(message.tool_calls for message in messages) else (False,)
    empties = (False,) if all(message.content for message in messages) else (False, True)
    return [Dialect(string, empty) for string in strings for empty in empties]


def find_commentary_indices(messages: Sequence[Message]) -> set[int]:
    """Return the indices of messages with tool calls that a later final answer follows.

    Templates such as gpt-oss's treat their text as past reasoning, and omit it.
    """
    answers = (i for i, m in enumerate(messages) if m.role == "assistant" and not m.tool_calls)
    return {index for index in range(max(answers, default=0)) if messages[index].tool_calls}


@dataclass(frozen=True, slots=True)
class TemplateInputs:
    """Builds a template's inputs, and records what it hides in `placeholders`."""

    placeholders: Placeholders
    dialect: Dialect
    contains_control_token: Callable[[str], bool]
    key_order: Callable[[str], str]
    """How the template would sort argument names."""
    inline_format: CallFormat | None
    """The format in which to append past calls to the content, if the template omits them."""

    def convert_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        optional = find_commentary_indices(messages)
        return [
            self._convert_message(message, f"messages[{index}]", index in optional)
            for index, message in enumerate(messages)
        ]

    def convert_tools(self, tools: Sequence[Tool]) -> list[dict[str, Any]] | None:
        return [
            self._hide_schema(tool, f"tools[{index}]") for index, tool in enumerate(tools)
        ] or None

    def _convert_message(self, message: Message, location: str, optional: bool) -> dict[str, Any]:
        converted: dict[str, Any] = {"role": message.role}
        if message.content or message.role != "assistant" or self.dialect.empty_content:
            converted["content"] = self.placeholders.hide_text(
                message.content, None if optional else location
            )
        if message.reasoning:
            reasoning = self.placeholders.hide_text(message.reasoning, None)
            converted |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if message.tool_calls:
            converted["tool_calls"] = [
                self._convert_call(call, location) for call in message.tool_calls
            ]
            if self.inline_format:
                calls = self.inline_format.separator.join(
                    self.inline_format.format_call(**call["function"])
                    for call in converted.pop("tool_calls")
                )
                converted["content"] = "\n".join(filter(None, [converted.get("content"), calls]))
        if message.tool_call_id:
            converted["tool_call_id"] = message.tool_call_id
        if message.name:
            converted["name"] = message.name
        return converted

    def _convert_call(self, call: PastCall, location: str) -> dict[str, Any]:
        location, part = f"a tool call in {location}", call.arguments
        if self.dialect.string_arguments and not self.inline_format:
            arguments = self.placeholders.hide_text([part], location)
        else:
            arguments = json.loads(part.text)
            if part.overlays:
                arguments = self._hide_argument(arguments, part, location)
        converted = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": call.id, **converted} if call.id else converted

    def _hide_argument(self, value: Any, part: Part, location: str) -> Any:
        """Hide the keys, strings and numbers of a JSON value, and keep its shape."""

        def create_part(text: str) -> Part:
            return Part(text, part.overlays, part.source)

        if isinstance(value, str):
            return self.placeholders.hide_text([create_part(value)], location)
        if isinstance(value, dict):
            ordered = sorted(value, key=self.key_order)
            keys = {key: self.placeholders.hide_key(create_part(key), location) for key in ordered}
            return {
                keys[key]: self._hide_argument(item, part, location) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._hide_argument(item, part, location) for item in value]
        if value is None or isinstance(value, bool):
            return value
        return self.placeholders.hide_number(create_part(json.dumps(value)), location)

    def _hide_schema(self, value: Any, location: str, path: tuple[object, ...] = ()) -> Any:
        """Hide spans, and plain strings that spell a control token. Templates read the others."""
        if isinstance(value, Mapping):
            return {
                self._hide_schema(key, location, (*path, key)): self._hide_schema(
                    child, location, (*path, key)
                )
                for key, child in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._hide_schema(item, location, (*path, None)) for item in value]
        if not isinstance(value, str | Span):
            return value
        parts = value.parts if isinstance(value, Span) else (Part(value),)
        texts = {"".join(part.text for part in parts), *(part.text for part in parts)}
        hide_all = any(map(self.contains_control_token, texts))
        required = location if _is_required_tool_text(path) else None
        return self.placeholders.hide_text(parts, required, hide_all=hide_all)


def _is_required_tool_text(path: tuple[object, ...]) -> bool:
    """Templates that summarise a schema, as Gemma 4's does, may omit its other annotations."""
    match path:
        case ("function", "parameters", "properties", _, *rest):
            return rest in ([], ["description"])
        case ("function", "parameters", *_):
            return False
    return True
