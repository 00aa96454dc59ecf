"""Exact search for recorded text, shared by the integrations."""

import html
import re
import threading
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from overlay_guard.spans import NX, Part

type Parts = tuple[Part, ...]

MIN_SEARCH_LENGTH = 16
"""Shorter text occurs inside other text by chance, so it is not indexed."""
QUOTE_WORD_COUNT = 8
"""A text quotes a record if they share this many consecutive words."""

_CJK = "\u2e80-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_CJK}]|[^\W_{_CJK}]+")
_LETTER = re.compile(r"[^\W\d_]")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})|\\[nrt]")


def join_text(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts)


def has_letters(text: str) -> bool:
    return _LETTER.search(text) is not None


def has_words(text: str) -> bool:
    return _WORD.search(text) is not None


def split_words(text: str) -> list[str]:
    """Return the words of `text` in a form that case, JSON, `repr` and HTML escaping preserve."""
    if "\\" in text:
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return _WORD.findall(html.unescape(text).casefold())


def _iterate_ngrams(words: Sequence[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[offset:] for offset in range(size)), strict=False)


class TextIndex:
    """A set of strings that reports which of them starts at an offset of a text."""

    def __init__(self) -> None:
        self._buckets: dict[str, list[str]] = {}

    def add(self, text: str) -> None:
        if len(text) >= MIN_SEARCH_LENGTH:
            bucket = self._buckets.setdefault(text[:MIN_SEARCH_LENGTH], [])
            index = bisect_right(bucket, text)
            if not index or bucket[index - 1] != text:
                insort(bucket, text)

    def match(self, text: str, offset: int) -> str:
        """Return the longest member that starts at `offset`, or an empty string."""
        bucket = self._buckets.get(text[offset : offset + MIN_SEARCH_LENGTH])
        if not bucket:
            return ""
        end = bisect_right(
            bucket, False, key=lambda member: member > text[offset : offset + len(member)]
        )
        # Members that extend a common prefix sort between that prefix and the text.
        candidates = reversed(bucket[max(end - 8, 0) : end])
        return next((member for member in candidates if text.startswith(member, offset)), "")


def find_matches(text: str, indexes: Sequence[TextIndex]) -> Iterator[tuple[int, str]]:
    """Yield the offset and text of each leftmost-longest member of `indexes`, in linear time."""
    tables = [index._buckets for index in indexes if index._buckets]
    offset = 0
    while tables and offset <= len(text) - MIN_SEARCH_LENGTH:
        prefix, member = text[offset : offset + MIN_SEARCH_LENGTH], ""
        for table in tables:
            if prefix in table:
                member = max((index.match(text, offset) for index in indexes), key=len)
                break
        if member:
            yield offset, member
        offset += len(member) or 1


class ExternalText:
    """Text from retrievers, tools and other untrusted origins.

    Its word-level tests only choose between marking and refusing. They never grant trust.
    """

    def __init__(self) -> None:
        self.records: dict[str, Part] = {}
        self.index = TextIndex()
        self._unindexed: list[object] = []
        self._words: set[str] = set()
        self._field_words: set[str] = set()
        self._ngrams: set[tuple[str, ...]] = set()
        """Every three consecutive words of a record, and its first two."""
        self._lock = threading.Lock()

    def add(self, part: Part, fields: object = None) -> None:
        """Record a marked part. `fields` is data that may be printed with it, such as metadata."""
        if part.text and part.text not in self.records:
            self.records[part.text] = part
            self.index.add(part.text)
            self._unindexed += (part.text, fields) if fields else (part.text,)

    def add_text(self, text: str, source: str) -> None:
        self.add(Part(text, (NX,), source))

    def mark(self, text: str, source: str) -> Parts:
        """Mark all of `text`. Each record in it keeps its own source, and the rest has `source`."""
        if record := self.records.get(text):
            return (record,)
        parts: list[Part] = []
        end = 0
        for start, member in [*find_matches(text, [self.index]), (len(text), "")]:
            gap = text[end:start]
            if parts and gap.isspace():
                parts[-1] = Part(parts[-1].text + gap, parts[-1].overlays, parts[-1].source)
            elif gap:
                parts.append(Part(gap, (NX,), source))
            if member:
                parts.append(self.records[member])
            end = start + len(member)
        return tuple(parts)

    def has_word(self, word: str) -> bool:
        self._index_words()
        return word in self._words

    def is_excerpt(self, text: str) -> bool:
        """Return whether `text` is records that were cut, joined, escaped or changed in case."""
        if not self.records:
            return False
        self._index_words()
        words = split_words(text)
        vocabulary = self._words if len(words) < 3 else self._field_words
        covered = [word in vocabulary or word.isdigit() for word in words]
        for size in (2, 3):
            for index, ngram in enumerate(_iterate_ngrams(words, size)):
                if ngram in self._ngrams:
                    covered[index : index + size] = [True] * size
        # Up to two other words in a row are a label or a truncated word.
        gaps = [len(list(run)) for is_covered, run in groupby(covered) if not is_covered]
        return max(gaps, default=0) < 3 and 2 * sum(gaps) <= len(words)

    def is_quoted_in(self, text: str) -> bool:
        """Return whether `text` has a whole record, or `QUOTE_WORD_COUNT` words of one."""
        words = split_words(text) if self.records else []
        ngrams: dict[int, set[tuple[str, ...]]] = {}
        for record in list(self.records) if words else ():
            if len(record) < MIN_SEARCH_LENGTH:
                continue
            # A text of few words can only quote a record of few words.
            record_words = split_words(record if len(words) >= QUOTE_WORD_COUNT else record[:400])
            size = min(len(record_words), QUOTE_WORD_COUNT)
            if size not in ngrams:
                ngrams[size] = set(_iterate_ngrams(words, size))
            if not ngrams[size].isdisjoint(_iterate_ngrams(record_words, size)):
                return True
        return False

    def _index_words(self) -> None:
        with self._lock:
            while self._unindexed:
                item = self._unindexed.pop()
                words = split_words(str(item))
                self._words.update(words)
                self._ngrams.update(_iterate_ngrams(words, 3), [tuple(words[:2])])
                if len(words) < 3 or not isinstance(item, str):
                    self._field_words.update(words)


def apply_tags(labels: Parts, tagged: Parts) -> Parts:
    """Apply the explicit tags in `tagged` to `labels`, which has the same text."""
    if not any(part.overlays or part.trusted for part in tagged):
        return labels
    merged: list[Part] = []
    remaining = (label for label in labels if label.text)
    label, label_offset = Part(""), 0
    for tag in tagged:
        tag_offset = 0
        while tag_offset < len(tag.text):
            if label_offset == len(label.text):
                label, label_offset = next(remaining), 0
            text = tag.text[tag_offset : tag_offset + len(label.text) - label_offset]
            tag_offset, label_offset = tag_offset + len(text), label_offset + len(text)
            if tag.trusted or NX in tag.overlays:
                merged.append(Part(text, tag.overlays, tag.source, tag.trusted))
            else:
                overlays = tuple(sorted({*tag.overlays, *label.overlays}))
                merged.append(
                    type(label)(text, overlays, tag.source or label.source, label.trusted)
                )
    return tuple(merged)


def iterate_leaves(value: object) -> Iterator[object]:
    """Yield every value inside nested lists, tuples and dicts."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value
