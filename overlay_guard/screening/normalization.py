"""Normalization of text to words, for matching that ignores spacing, quoting and escapes."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from urllib.parse import unquote

_SPACED_LETTER = r"[^\W_\u0e00-\U0010ffff]"
"""Scripts from Thai onwards may put no space between words, so there each letter is a word."""

_ESCAPE_LEVELS = 3
_PREFIX_LENGTH = 256
_MAX_DIRECT_SEARCHES = 16
_BACKSLASH = re.compile(r"\\+(?:(u[\da-fA-F]{4}|x[\da-fA-F]{2}|U000[\da-fA-F]{5})|([bfnrt]))?")
_ENTITY = re.compile(r"&#?\w{1,32};")
_TRAILING_ZEROS = re.compile(r"(?<=\d)(?:\.0{1,20}|(\.\d{0,20}[1-9])0{1,20})(?!\.?\w)")
_EXPONENT = re.compile(r"(?<![^\W_])\d{1,20}(?:\.\d{1,20})?e[+-]?\d{1,2}(?![^\W_])")
_WORD = re.compile(rf"({_SPACED_LETTER}+|[^\W_])")


class NormalizedText:
    """Folded words, and the punctuation between them: `gaps[i]` comes before `words[i]`."""

    def __init__(self, text: str) -> None:
        self.text = _fold_text(_decode_escapes(text))
        segments = _WORD.split(self.text)
        self.gaps, self.words = segments[::2], segments[1::2]
        self.letters = "".join(self.words)

    def match_letters(self, letters: str, index: int) -> int | None:
        """If whole words from `index` on spell `letters`, return the index of the next word."""
        start = self.word_offsets[index]
        end = self.index_by_offset.get(start + len(letters))
        return end if end and letters and self.letters.startswith(letters, start) else None

    def contains_letters(self, letters: str) -> bool:
        """Return whether a sequence of whole words spells `letters`."""
        start = -1
        while (start := self.letters.find(letters, start + 1)) >= 0:
            if start in self.index_by_offset and start + len(letters) in self.index_by_offset:
                return True
        return False

    @cached_property
    def word_offsets(self) -> list[int]:
        """The offset of each word in `letters`, followed by the length of `letters`."""
        return [0, *accumulate(map(len, self.words))]

    @cached_property
    def index_by_offset(self) -> dict[int, int]:
        """The inverse of `word_offsets`."""
        return {offset: index for index, offset in enumerate(self.word_offsets)}


class PhraseSet:
    """Phrases, as `NormalizedText.letters`, hashed so that matching time ignores their number."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = set(phrases) - {""}
        self._by_prefix: dict[str, list[str]] = {}
        self._prefix_lengths: dict[str, set[int]] = {}
        for phrase in self._phrases:
            prefix = phrase[:_PREFIX_LENGTH]
            self._by_prefix.setdefault(prefix, []).append(phrase)
            self._prefix_lengths.setdefault(phrase[0], set()).add(len(prefix))

    def match_at(self, text: NormalizedText, index: int) -> Iterator[tuple[str, int]]:
        """Yield each phrase that starts at word `index`, with the index of the word after it."""
        start = text.word_offsets[index]
        for length in self._prefix_lengths.get(text.letters[start : start + 1], ()):
            for phrase in self._by_prefix.get(text.letters[start : start + length], ()):
                if end := text.match_letters(phrase, index):
                    yield phrase, end

    def find_all(self, text: NormalizedText) -> set[str]:
        """Return the phrases that occur in `text` as whole words."""
        if len(self._phrases) <= _MAX_DIRECT_SEARCHES:  # str.find is faster than a Python loop.
            return set(filter(text.contains_letters, self._phrases))
        return {
            phrase for index in range(len(text.words)) for phrase, _ in self.match_at(text, index)
        }


def _normalize_numbers(text: str) -> str:
    """Rewrite each number in lower-case text with no exponent and no trailing zeros."""
    text = _EXPONENT.sub(lambda number: f"{Decimal(number[0]):f}", text)
    return _TRAILING_ZEROS.sub(r"\1", text)


def _decode_escapes(text: str) -> str:
    """Undo backslash, HTML and URL escapes, which may be nested."""
    for _ in range(_ESCAPE_LEVELS):
        before = text
        text = _ENTITY.sub(lambda match: html.unescape(match[0]), unquote(text))
        text = _BACKSLASH.sub(lambda m: chr(int(m[1][1:], 16)) if m[1] else "\n" * bool(m[2]), text)
        if text == before:
            break
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _fold_text(text: str) -> str:
    # A character at a time: normalizing a long run of combining marks takes quadratic time.
    text = text.translate({ord(character): _fold_character(character) for character in set(text)})
    return _normalize_numbers(text)


def _fold_character(character: str) -> str:
    if character in "'`" or unicodedata.category(character) in ("Pi", "Pf"):
        return '"'
    if unicodedata.category(character) == "Cc":
        return "\n"
    plain = unicodedata.normalize("NFKD", character).casefold()
    return "".join(c for c in plain if unicodedata.category(c) not in ("Mn", "Cf"))
