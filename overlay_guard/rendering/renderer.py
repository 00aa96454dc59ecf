"""`render`: build the prompt, tokenise it, and mark the tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate, chain
from typing import Any

from overlay_guard.errors import InputError, RenderError
from overlay_guard.messages import (
    Conversation,
    Tool,
    iterate_tool_parts,
    parse_messages,
    parse_tools,
    validate_size,
)
from overlay_guard.rendering.chat_template import (
    ChatTemplate,
    load_standalone_template,
    load_tokenizer_template,
    substitute_date,
    validate_template_kwargs,
)
from overlay_guard.rendering.encoders import Offsets, TiktokenEncoder, get_encoder
from overlay_guard.rendering.prompt import PartRange, PromptBuilder, validate_completeness
from overlay_guard.rendering.tokenization import tokenize
from overlay_guard.reply import MarkedRange
from overlay_guard.spans import NX, Part


@dataclass(frozen=True, slots=True, repr=False)
class Rendered:
    """A prompt as the model gets it. Use `token_ids`: tokenising `text` again is not safe."""

    text: str
    token_ids: list[int]
    marks: list[int]
    """One int a token, with a bit for each overlay on it. 0 is unmarked."""
    offsets: Offsets
    """Each token's range of characters in `text`."""
    spans: tuple[MarkedRange, ...]
    """Each span's token range, in prompt order."""
    _span_ranges: tuple[PartRange, ...] = field(default=(), compare=False)

    def get_span_token_offsets(self) -> list[Sequence[tuple[int, int, int]]]:
        """Return, for each of `spans`, `(token index, start, end)` for each of its tokens.

        `start` and `end` index the span's own text, before the template trimmed or escaped it.

        Raises:
            ValueError: If this object came from a server, and not from `render`.
        """
        return [
            _SpanTokenOffsets(self, span, part_range)
            for span, part_range in zip(self.spans, self._span_ranges, strict=True)
        ]

    @property
    def marked_tokens(self) -> int:
        """The number of tokens with at least one overlay."""
        return len(self.marks) - self.marks.count(0)

    def __repr__(self) -> str:
        counts = f"tokens={len(self.token_ids)} marked={self.marked_tokens} spans={len(self.spans)}"
        return f"<Rendered {counts}>"


def render(
    messages: Conversation,
    tokenizer: Any,
    *,
    tools: Sequence[Tool] | None = None,
    overlays: Sequence[str] | None = None,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    template_date: datetime | None = None,
) -> Rendered:
    """Convert a conversation to token ids and marks.

    Args:
        messages: OpenAI-shaped messages, whose content may contain spans.
        tokenizer: A transformers tokenizer or a `tiktoken.Encoding`. It is not modified.
        tools: OpenAI-shaped tool definitions.
        overlays: The overlay of each bit of a mark. By default `nx` is bit 0, and the other
            overlays in the text follow in sorted order.
        chat_template: Jinja source that replaces the tokenizer's template, or ChatML for tiktoken.
        add_generation_prompt: Whether to end with the header of the assistant's turn.
        chat_template_kwargs: Template variables, such as `{"enable_thinking": False}`.
        template_date: The time that the template's `strftime_now` reports. By default, now.

    Returns:
        The prompt's text, token ids, marks and span ranges.

    Raises:
        InputError: If an argument is invalid, or the conversation is too long.
        RenderError: If the template or tokenizer cannot represent the conversation and its marks.
    """
    if not isinstance(chat_template, str | None):
        raise InputError("chat_template is a string of Jinja. If it is in a file, read that first.")
    parsed, tools = parse_messages(messages), parse_tools(tools)
    parts = [*chain(*(message.parts() for message in parsed), *map(iterate_tool_parts, tools))]
    validate_size(parts)
    bits = _assign_marks(parts, overlays)
    encoder = get_encoder(tokenizer)

    def load_template(source: str | None) -> ChatTemplate:
        if isinstance(encoder, TiktokenEncoder):
            return load_standalone_template(source, add_generation_prompt)
        return load_tokenizer_template(tokenizer, source, bool(tools), add_generation_prompt)

    template = load_template(chat_template)
    if template_date is not None and template.source:
        template = load_template(substitute_date(template.source, template_date))
    arguments = validate_template_kwargs(
        {} if chat_template_kwargs is None else chat_template_kwargs
    )
    template = template.bind_arguments(arguments)

    prompt = PromptBuilder(template, parsed, tools, encoder.contains_control_token)
    text, part_ranges = prompt.build_text()
    validate_completeness(prompt)
    _validate_unicode(text)
    token_ids, offsets = tokenize(encoder, text, [(each.start, each.end) for each in part_ranges])
    return Rendered(text, token_ids, *_mark_tokens(offsets, part_ranges, bits))


class _SpanTokenOffsets(Sequence[tuple[int, int, int]]):
    """Computes an entry when it is read. Mapping all would add 4% to a GPU's prefill time."""

    def __init__(self, rendered: Rendered, span: MarkedRange, part_range: PartRange) -> None:
        self._offsets, self._indices = rendered.offsets, range(span.start, span.end)
        self._start, self._end, part, escape = part_range
        self._boundaries: Sequence[int] = range(len(part.text) + 1)
        if (escaped := escape(part.text)) != part.text:
            characters = list(map(escape, part.text))
            escaped, self._boundaries = "".join(characters), [0, *accumulate(map(len, characters))]
        # The template may have trimmed leading whitespace from the part.
        self._origin = self._start - max(escaped.find(rendered.text[self._start : self._end]), 0)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        start, end = self._offsets[index := self._indices[position]]
        return (
            index,
            bisect_right(self._boundaries, max(start, self._start) - self._origin) - 1,
            bisect_left(self._boundaries, min(end, self._end) - self._origin),
        )


def _assign_marks(parts: Iterable[Part], names: Sequence[str] | None) -> dict[tuple[str, ...], int]:
    """Return the mark for each combination of overlays in the text."""
    combinations = {part.overlays for part in parts}
    present = set(chain(*combinations))
    if names is None:
        names = [NX, *sorted(present - {NX})]
    elif not isinstance(names, list | tuple) or any(names.count(name) > 1 for name in names):
        raise InputError(
            f"overlays must be a list of distinct names, like ['nx'], got {names!r:.80}."
        )
    if unknown := present.difference(names):
        raise RenderError(
            f"The text carries the overlay {min(unknown)!r}, which is not among {list(names)}. "
            "Use an adapter that has it and name it in overlays, or remove the mark."
        )
    return {group: sum(1 << names.index(name) for name in set(group)) for group in combinations}


def _validate_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RenderError(
            "The prompt has a lone surrogate, which no tokenizer can read. "
            "Remove escapes like \\ud800 from the arguments of tool calls."
        ) from None


def _mark_tokens(
    offsets: Offsets, part_ranges: Iterable[PartRange], bits: dict[tuple[str, ...], int]
) -> tuple[list[int], Offsets, tuple[MarkedRange, ...], tuple[PartRange, ...]]:
    """Mark every token that shares a character with a span."""
    marks, spans, span_ranges = [0] * len(offsets), [], []
    marked_to = 0
    for part_range in part_ranges:
        start, end, part, _ = part_range
        first = bisect_left(offsets, (start,), marked_to)
        last = bisect_left(offsets, (end,), first)
        while first and offsets[first - 1][1] > start:  # Tokens that start earlier.
            first -= 1
        while first < last and offsets[first][1] <= start:  # Tokens of no width.
            first += 1
        if first == last or not part.overlays:
            continue
        mark, first_unmarked = bits[part.overlays], max(first, marked_to)
        for shared in range(first, first_unmarked):
            marks[shared] |= mark
        marks[first_unmarked:last] = [mark] * (last - first_unmarked)
        marked_to = last
        spans.append(MarkedRange(part.source, part.overlays, first, last))
        span_ranges.append(part_range)
    return marks, offsets, tuple(spans), tuple(span_ranges)
