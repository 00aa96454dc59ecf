"""Exact lookup of argument values in trusted text.

A value matches only as a sequence of whole tokens, so `bob@example.com` does not match inside
`jim.bob@example.com`, nor 500 inside `1,500`. Nothing is decoded or Unicode-normalized: a value
that is spelled differently may name a different recipient.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

# These scripts put no space between words, so each character is a token.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\uff00-\uffef"
_DELIMITERS = rf"""\s<>()\[\]{{}}"'`\u2018\u2019\u201c\u201d\u00ab\u00bb\u2014{_UNSPACED}"""
_WORD_CHARACTER = rf"[^{_DELIMITERS},;=#*|$\u20ac\u00a3\u00a5]"
_TOKEN = re.compile(
    r"(?P<space>\s+)"
    rf"|(?P<url>[A-Za-z][A-Za-z0-9+]{{0,15}}://[^{_DELIMITERS}]+)"
    r"|(?P<number>-?[0-9]{1,3}(?:,[0-9]{3}){1,8}(?:\.[0-9]+)?(?![0-9]|,[0-9]))"
    # An apostrophe inside a word joins it (o'brien), unless it starts a possessive (Bob's).
    rf"|(?P<word>{_WORD_CHARACTER}++(?:['\u2019](?!s(?![\w.@-]*\w))(?=\w){_WORD_CHARACTER}++)*+)"
    r"|.",
    re.DOTALL,
)
_TRAILING_PUNCTUATION = ".,;:!?%"
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,39})(?:\.[0-9]{1,40})?(?:e[+-]?[0-9]{1,2})?")
_EMAIL_ADDRESS = re.compile(r"[\w.+'-]{1,64}@[A-Za-z0-9.-]{1,255}", re.ASCII)
_ADDRESS_SEPARATOR = re.compile(r"[,;] ?")
_ALPHANUMERIC = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_BOUNDARY = ""
"""Separates texts. No token is empty, so no value matches across it."""


def tokenize_text(text: str) -> list[str]:
    """Split `text` into normalized tokens. Whitespace and punctuation are tokens too."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match.lastgroup == "space":
            tokens.append("\n" if token.strip(" \t\u00a0") else " ")
        elif match.lastgroup == "number":
            tokens.append(token.replace(",", ""))
        else:
            stem = token.rstrip(_TRAILING_PUNCTUATION) or token
            tokens += [_fold_case(stem), *token[len(stem) :]]
    return tokens


def _fold_case(token: str) -> str:
    """Ignore case in words and email addresses. It is significant in ids, paths and URLs."""
    lower = token.lower()
    is_word = token.isalpha() and token in (lower.title(), lower.upper())
    return lower if is_word or _EMAIL_ADDRESS.fullmatch(token) else token


def split_alphanumeric(text: str) -> frozenset[str]:
    """Return the case-folded runs of letters and digits in `text`."""
    return frozenset(_ALPHANUMERIC.findall(text.casefold()))


def _is_echo(token: str, echoed_words: frozenset[str]) -> bool:
    words = split_alphanumeric(token) if echoed_words else None
    return bool(words and words <= echoed_words)


def split_email_addresses(value: str) -> list[str]:
    """Return the addresses in a comma-separated recipient list, or `[value]` for other text."""
    items = _ADDRESS_SEPARATOR.split(value)
    return items if all(map(_EMAIL_ADDRESS.fullmatch, items)) else [value]


class TrustedValues:
    """An inverted index of trusted text. Lookup time does not depend on the text's length.

    Args:
        texts: Each trusted text, with the words that it may echo. A token that consists of those
            words never matches.
    """

    def __init__(self, texts: Iterable[tuple[str, frozenset[str]]]) -> None:
        self._tokens: list[str] = []
        for text, echoed_words in texts:
            tokens = tokenize_text(text)
            self._tokens += [_BOUNDARY if _is_echo(t, echoed_words) else t for t in tokens]
            self._tokens.append(_BOUNDARY)
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, token in enumerate(self._tokens):
            self._positions[token].append(position)
        self._numbers = {Decimal(t) for t in self._positions if _NUMBER.fullmatch(t.lower())}

    def __contains__(self, value: object) -> bool:
        """Return whether a JSON string, number or boolean occurs in the trusted text."""
        if isinstance(value, bool):
            return str(value).lower() in self._positions
        if isinstance(value, int | float):
            return Decimal(value if isinstance(value, int) else repr(value)) in self._numbers
        # Punctuation alone, such as "." or "*", occurs in any prose.
        if not isinstance(value, str) or not any(map(str.isalnum, value)):
            return False
        tokens = tokenize_text(value)
        candidates = [self._positions.get(token, ()) for token in tokens]
        offset = min(range(len(tokens)), key=lambda index: len(candidates[index]))
        return any(
            self._tokens[position - offset : position - offset + len(tokens)] == tokens
            for position in candidates[offset]
            if position >= offset
        )
