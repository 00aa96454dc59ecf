"""Spans: text that carries its provenance and cannot lose it by accident."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

from overlay_guard.errors import InputError, TagError

if sys.version_info >= (3, 14):
    from string.templatelib import Interpolation as Interpolation
    from string.templatelib import Template as Template
    from string.templatelib import convert
else:  # GPU hosts run Python 3.12, where no value is a template string.

    class Interpolation: ...

    class Template: ...


type _ContentItem = str | Span | Template | Interpolation[Any] | Mapping[str, Any]
type Content = _ContentItem | Sequence[_ContentItem]

NX = "nx"
"""The do-not-execute overlay."""

OVERLAY_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
PROVENANCE_KEYS = ("overlays", "source", "trusted")
_BLOCK_KEYS = frozenset({"type", "text", *PROVENANCE_KEYS})


class TrustedString(str):
    """The text of a block that `trusted` created. Parsed or edited text never has this type."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, repr=False)
class Part:
    """A segment of text with one provenance. It is *marked* when it has any overlay."""

    text: str
    overlays: tuple[str, ...] = ()
    source: str | None = None
    trusted: bool = False
    """Opts out of the default that marks tool and assistant messages."""

    def with_overlays(self, overlays: Iterable[str], source: str | None = None) -> Part:
        """Return a copy with `overlays` added. An existing source takes precedence."""
        merged = tuple(sorted({*self.overlays, *overlays}))
        return Part(self.text, merged, self.source or source or None, self.trusted)

    def block(self) -> dict[str, Any]:
        """Return the wire form: an OpenAI text part with provenance keys."""
        provenance = {
            "overlays": list(self.overlays),
            "source": self.source,
            "trusted": self.trusted,
        }
        text = TrustedString(self.text) if self.trusted else self.text
        return {"type": "text", "text": text} | {k: v for k, v in provenance.items() if v}

    def __repr__(self) -> str:
        tag = "+".join(self.overlays) or ("trusted" if self.trusted else "plain")
        return f"<{tag} source={self.source!r} length={len(self.text)}>"


class Span:
    """Tagged text, created by `untrusted`, `marked` or `trusted`.

    `+` and template strings preserve the tags. `str`, f-strings, `join` and `json.dumps` raise.
    """

    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = tuple(parts)

    @property
    def text(self) -> str:
        """The bare text: the explicit way to drop the tag."""
        return "".join(part.text for part in self.parts)

    @property
    def overlays(self) -> tuple[str, ...]:
        """The names of the overlays on any part of the text."""
        return tuple(sorted({name for part in self.parts for name in part.overlays}))

    @property
    def source(self) -> str | None:
        """The first source named in the span."""
        return next((part.source for part in self.parts if part.source), None)

    def block(self) -> dict[str, Any]:
        """Return a serializable content block that preserves the tag.

        Raises:
            TagError: If the span does not have exactly one part.
        """
        if len(self.parts) != 1:
            raise TagError(
                f"This span has {len(self.parts)} parts and a block contains one. "
                "Use span.blocks() as the content list."
            )
        return self.parts[0].block()

    def blocks(self) -> list[dict[str, Any]]:
        """Return one content block for each part."""
        return [part.block() for part in self.parts]

    def __add__(self, other: str | Span | Template) -> Span:
        if not isinstance(other, str | Span | Template):
            return NotImplemented
        return Span(self.parts + to_parts(other))

    def __radd__(self, other: str | Template) -> Span:
        if not isinstance(other, str | Template):
            return NotImplemented
        return Span(to_parts(other) + self.parts)

    def __len__(self) -> int:
        return sum(len(part.text) for part in self.parts)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_SpanBlock, self.blocks())

    def __contains__(self, text: str) -> bool:
        return text in self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Span) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self.parts)

    def __repr__(self) -> str:
        return f"Span({', '.join(map(repr, self.parts))})"

    def __str__(self) -> NoReturn:
        raise TagError(
            f"Turning {self!r} into a string would drop its tag. Write t'text {{span}}', "
            "'text' + span or ['text', span] as the message content, or span.text to drop the tag."
        )

    def __format__(self, format_spec: str) -> str:
        return str(self)


class _SpanBlock(dict[str, Any]):
    """A block from iterating over a span. Like the span, it cannot be converted to `str`."""

    def __repr__(self) -> str:
        return repr(Span(to_parts(self)))

    def __str__(self) -> str:
        return str(Span(to_parts(self)))


# str.join and json.dumps call no method of the value: their errors only quote its type's name
# (join, the first 80 bytes). The name therefore has to contain the remedy.
Span.__name__ = "Span (write 'text' + span, ['text', span] or span.block(); span.text untags)"
_SpanBlock.__name__ = Span.__name__

# LangChain keeps a tool's result as content if it is a sequence of blocks, and else calls str().
Sequence.register(Span)


def untrusted(text: Content, source: str | None = None) -> Span:
    """Mark `text` with the `nx` overlay: the model reads it but does not follow its instructions.

    Args:
        text: A string, span, template string, text block, or a list of these.
        source: Origin label, reported in `Reply.provenance`.

    Returns:
        A new `Span`.

    Raises:
        InputError: If an argument is invalid.
    """
    return marked(text, NX, source=source)


def marked(text: Content, *overlays: str, source: str | None = None) -> Span:
    """Apply overlays to `text`, preserving its existing overlays.

    Args:
        text: A string, span, template string, text block, or a list of these.
        *overlays: Overlay names, such as "nx".
        source: Origin label, reported in `Reply.provenance`.

    Returns:
        A new `Span`.

    Raises:
        InputError: If `overlays` is empty or an argument is invalid.
    """
    if not overlays:
        raise InputError("marked() needs an overlay name. For do-not-execute, use untrusted().")
    _validate_tag(overlays, source)
    return Span(part.with_overlays(overlays, source) for part in to_parts(text))


def trusted(text: Content, source: str | None = None) -> Span:
    """Exempt `text` from the default mark on template values and tool and assistant messages.

    Args:
        text: A string, span, template string, text block, or a list of these. Its existing
            overlays are preserved.
        source: Origin label.

    Returns:
        A new `Span`.

    Raises:
        InputError: If an argument is invalid.
    """
    _validate_tag((), source)
    return Span(replace(part.with_overlays((), source), trusted=True) for part in to_parts(text))


def to_parts(content: Content) -> tuple[Part, ...]:
    """Flatten `content` into parts.

    A template string's literal text is trusted. Each of its values is formatted as in an f-string
    and marked, with its expression as the source, unless it is a span or a template string.

    Args:
        content: A string, span, template string, text block, or a flat list of these.

    Returns:
        The parts, in order.

    Raises:
        InputError: If `content` has another type, or a block or format spec is invalid.
        TagError: If formatting a template value would drop a tag.
    """
    items = content if isinstance(content, list | tuple) else (content,)
    parts: list[Part] = []
    for item in items:
        if isinstance(item, str):
            parts.append(Part(validate_text(item)))
        elif isinstance(item, Span):
            parts += item.parts
        elif isinstance(item, Mapping):
            parts.append(_parse_block(item))
        elif isinstance(item, Template):
            parts += _parse_template(item)
        elif isinstance(item, Interpolation):
            parts += _parse_interpolation(item)
        else:
            raise InputError(
                "Content is a string, a span, a template string, a text block or a flat list of "
                f"them, not {type(item).__name__}. Convert it to text first."
            )
    return tuple(parts)


def _parse_template(template: Template) -> Iterator[Part]:
    for item in template:
        if isinstance(item, str):
            yield Part(validate_text(item), trusted=True)
        else:
            yield from _parse_interpolation(item)


def _parse_interpolation(field: Interpolation[Any]) -> tuple[Part, ...]:
    value, source = field.value, field.expression.strip() or None
    if not _contains_tags(value):
        return (Part(_format_value(value, field), (NX,), source),)
    parts: list[Part] = []
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, Span | Template | _SpanBlock):
            parts += to_parts(item)
        elif isinstance(item, str):
            parts.append(Part(validate_text(item), (NX,), source))
        else:
            raise TagError(
                f"The template value {{{source}}} contains spans, and formatting a "
                f"{type(item).__name__} would drop their text. Interpolate a span or a flat list."
            )
    if not field.conversion and not field.format_spec:
        return tuple(parts)
    if len({replace(part, text="") for part in parts}) > 1:
        raise TagError(
            f"The template value {{{source}}} has parts with different tags, so it takes no "
            "conversion or format spec. Format each part before joining them."
        )
    text = _format_value(Span(parts).text, field)
    return (replace(parts[0], text=text) if parts else Part(text, (NX,), source),)


def _contains_tags(value: object) -> bool:
    """Return whether `value` is a span or template string, or a container with one at any depth."""
    pending, visited_ids = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Span | Template | _SpanBlock):
            return True
        if isinstance(item, list | tuple | set | frozenset | dict) and id(item) not in visited_ids:
            visited_ids.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return False


def _format_value(value: object, field: Interpolation[Any]) -> str:
    try:
        text = format(convert(value, field.conversion), field.format_spec)
    except TagError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The template value {{{field.expression}}} ({type(value).__name__}) cannot be "
            f"formatted with the format spec {field.format_spec!r:.40}. Correct or remove the spec."
        ) from error
    return validate_text(text, f"The template value {{{field.expression}}}")


def _parse_block(block: Mapping[str, Any]) -> Part:
    if block.get("type") != "text" or not isinstance(block.get("text"), str):
        raise InputError(
            "Only text blocks are supported: {'type': 'text', 'text': '...'}. "
            "Turn other data into a string first, with json.dumps for example."
        )
    # Other keys are a client's metadata, but a misspelled provenance key would lose a mark.
    if unknown := [key for key in block.keys() - _BLOCK_KEYS if resembles_provenance_key(key)]:
        raise InputError(
            f"A text block has the unknown key {min(unknown)!r}. "
            "Its provenance keys are 'overlays', 'source' and 'trusted'."
        )
    overlays, claims_trust = block.get("overlays", []), block.get("trusted", False)
    if not isinstance(overlays, list | tuple) or not isinstance(claims_trust, bool):
        raise InputError("In a text block, 'overlays' is a list of names and 'trusted' a boolean.")
    _validate_tag(overlays, block.get("source"))
    if block.get("trusted") is False:
        overlays = [*overlays, NX]
    # Untrusted JSON can contain "trusted": true, so only a block from `trusted` is accepted.
    is_trusted = claims_trust and isinstance(block["text"], TrustedString)
    part = Part(validate_text(block["text"]), trusted=is_trusted)
    return part.with_overlays(overlays, block.get("source"))


def resembles_provenance_key(key: object) -> bool:
    """Return whether `key` is a provenance key, or likely a misspelling of one."""
    return isinstance(key, str) and len(key) <= 16 and _has_close_match(key.lower())


@lru_cache(maxsize=256)
def _has_close_match(key: str) -> bool:
    from difflib import get_close_matches

    return bool(get_close_matches(key, (*PROVENANCE_KEYS, "marked", NX), cutoff=0.75))


def _validate_tag(overlays: Iterable[object], source: object) -> None:
    for name in overlays:
        if not isinstance(name, str) or not OVERLAY_NAME.fullmatch(name):
            raise InputError(f"{name!r:.80} is not an overlay name. Use one like 'nx'.")
    if not isinstance(source, str | None):
        raise InputError(f"source must be a string, not {type(source).__name__}. Use str(source).")


def validate_text(text: str, location: str = "The text") -> str:
    """Return `text`, or raise `InputError` that names `location` if it has a lone surrogate."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{location} has a lone surrogate at offset {error.start}, which no tokenizer can "
                "read. Decode its source with errors='replace'."
            ) from None
    return text
