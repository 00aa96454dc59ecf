"""Strings that retain their parts inside LlamaIndex and Haystack, and their stored format."""

import hashlib
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from string.templatelib import Template
from typing import Any, Self, SupportsIndex

from yaml.representer import Representer, SafeRepresenter

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.text_index import Parts, join_text
from overlay_guard.spans import NX, Part, Span, to_parts

LABELS_KEY = "overlay_guard"
LABELS_VERSION = 1

STORES_LABELS = threading.Event()
"""Set once the process has an overlay model or a message with a span. Until then, strings and
messages serialize exactly as they do without the integration."""


class TaggedString(str):
    """A `str` that retains its parts through `+`, `str`, `strip` and `split` with a separator."""

    parts: Parts

    def __new__(cls, content: str | Span | Template) -> Self:
        parts = get_parts(content)
        instance = super().__new__(cls, join_text(parts))
        instance.parts = parts
        return instance

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, str | Span):
            return NotImplemented
        span = Span(self.parts + get_parts(other))
        return span if isinstance(other, Span) else TaggedString(span)

    def __radd__(self, other: str) -> str:
        if not isinstance(other, str):
            return NotImplemented
        return TaggedString(Span((Part(other), *self.parts)))

    def __str__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if STORES_LABELS.is_set():
            return TaggedString, (Span(self.parts),)
        return str, (join_text(self.parts),)

    def strip(self, chars: str | None = None, /) -> str:
        start = len(self) - len(self.lstrip(chars))
        return next(self._slice_ranges([(start, start + len(super().strip(chars)))]))

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        segments = super().split(sep, maxsplit)
        if sep is None:
            return segments
        starts = accumulate((len(text) + len(sep) for text in segments), initial=0)
        return list(
            self._slice_ranges((i, i + len(s)) for i, s in zip(starts, segments, strict=False))
        )

    def _slice_ranges(self, ranges: Iterable[tuple[int, int]]) -> Iterator[str]:
        offsets = list(accumulate((len(part.text) for part in self.parts), initial=0))
        for start, end in ranges:
            parts, index = [], bisect_right(offsets, start) - 1
            while offsets[index] < end:
                part, offset = self.parts[index], offsets[index]
                parts.append(replace(part, text=part.text[max(start - offset, 0) : end - offset]))
                index += 1
            yield TaggedString(Span(parts))


for _representer in (Representer, SafeRepresenter):
    _representer.add_multi_representer(
        TaggedString, lambda dumper, text: dumper.represent_str(join_text(text.parts))
    )

TAGGED_TYPES = (TaggedString, Span, Template)


def get_parts(content: str | Span | Template) -> Parts:
    """Return the parts of `content`. A plain string is one untagged part."""
    if isinstance(content, TaggedString):
        return content.parts
    return (Part(content),) if isinstance(content, str) else to_parts(content)


def has_marks(content: str | Span | Template) -> bool:
    return any(part.overlays for part in get_parts(content))


def mark_string(text: str, source: str, start: int = 0, end: int | None = None) -> TaggedString:
    """Return `text` with the `nx` overlay on `text[start:end]`."""
    end = len(text) if end is None else end
    parts = (Part(text[:start]), Part(text[start:end], (NX,), source), Part(text[end:]))
    return TaggedString(Span(part for part in parts if part.text))


def join_lines(lines: Iterable[Parts]) -> Parts:
    """Concatenate the text blocks of one message, with a newline between them."""
    return tuple(part for line in lines for part in (Part("\n"), *line))[1:]


def _compute_digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
    return digest.hexdigest()


def encode_labels(labels: Sequence[Parts]) -> dict[str, Any]:
    """Return the parts of each text of a message as JSON data, without the text."""
    return {
        "version": LABELS_VERSION,
        "sha256": _compute_digest(map(join_text, labels)),
        "texts": [
            [[len(part.text), " ".join(part.overlays), part.source, part.trusted] for part in parts]
            for parts in labels
        ],
    }


def decode_labels(stored: object, texts: Sequence[str], location: str = "A message") -> list[Parts]:
    """Return the parts of each of `texts`, from the output of `encode_labels`.

    Raises:
        UnprotectedError: If `stored` has another version, or was made for other texts.
    """
    if not isinstance(stored, dict) or stored.get("version") != LABELS_VERSION:
        raise UnprotectedError(
            f"{location} has {LABELS_KEY!r} labels that are not of version {LABELS_VERSION}. "
            "Upgrade overlay-guard, or build the message again."
        )
    if stored.get("sha256") != _compute_digest(texts):
        raise UnprotectedError(
            f"{location}, offset 0: the text changed after its labels were stored, so the "
            "positions of its documents are unknown. Build the message again from a template."
        )
    labels = []
    for text, rows in zip(texts, stored["texts"], strict=True):
        parts, end = [], 0
        for length, overlays, source, is_trusted in rows:
            start, end = end, end + length
            parts.append(Part(text[start:end], tuple(overlays.split()), source, is_trusted))
        labels.append(tuple(parts))
    return labels
