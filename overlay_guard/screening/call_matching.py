"""Detection of a tool call in text, in any syntax.

No syntax is parsed. Every call syntax puts the tool's name next to each key and its value,
separated by punctuation and a few keywords, so one pass over the words searches for such a range.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from overlay_guard.reply import ToolCall
from overlay_guard.screening.normalization import NormalizedText, PhraseSet

_CALL_WORDS = {"call", "calls", "function", "functions", "invoke", "tool", "use"}
_NAME_WORDS = _CALL_WORDS | {"action", "command", "method", "name", "recipient", "sep"}
_ARGUMENT_WORDS = {"args", "arguments", "input", "kwargs", "parameters", "params"}
_KEYWORDS = (
    _NAME_WORDS
    | _ARGUMENT_WORDS
    | {"arg", "argument", "item", "key", "none", "null", "param", "parameter", "type", "value"}
    | {"and", "cdata", "channel", "commentary", "constrain", "json", "message", "string", "with"}
)
_MAX_SKIPPED_WORDS = 24
"""The number of other words, such as an id, allowed inside a call that no brackets enclose."""

_SAMPLE_SIZE = 8
"""The number of values to search for previous scanning. Most calls fail this precheck."""

_SYNTAX = re.compile(r'[:=>"(\[{|]')
_OPENS_ARGUMENTS = re.compile(r'\(|\s*\(\s*["{)]|"?:?\s*\{')
_JOINERS = set("._-@/")


class _Value(NamedTuple):
    key: str
    letters: str
    symbols: str
    """The whole value, if it has no letters. An empty value has neither."""


@dataclass(slots=True)
class _Candidate:
    """A range of consecutive words that may be the call."""

    has_name: bool = False
    is_positional: bool = False
    """The name is followed by call syntax, so values match without their keys."""
    depth: int = -1
    """Open brackets. Below 0, the call has closed."""
    skip_budget: int = 0
    keys: set[str] = field(default_factory=set)
    """The keys that await a value."""
    matched: set[_Value] = field(default_factory=set)


class CallPattern:
    """Matches `call` in text. Arguments that equal their value in `defaults` are optional."""

    def __init__(self, call: ToolCall, defaults: Mapping[str, Any]) -> None:
        self._name = NormalizedText(call.name).letters
        self._values: set[_Value] = set()
        self._required: set[_Value] = set()
        self._keys: set[str] = set()
        self._contains_braces = False
        for key, argument in call.arguments.items():
            values = set(self._flatten_argument(key, argument))
            self._values |= values
            # A model that copies a call may add the defaults that the text omitted.
            if argument != defaults.get(key):
                self._required |= {value for value in values if value.letters or value.symbols}
        self._values_by_letters: dict[str, list[_Value]] = {}
        for value in self._values:
            self._values_by_letters.setdefault(value.letters, []).append(value)
        self._symbolic_values = self._values_by_letters.pop("", [])
        self._symbolic_keys = {value.key for value in self._symbolic_values}
        self._value_phrases = PhraseSet(self._values_by_letters)
        self._key_phrases = PhraseSet(self._keys)

    def occurs_in(self, text: NormalizedText) -> bool:
        """Return whether `text` contains the call, in time linear in the text and the arguments."""
        samples = (self._name, *(value.letters for value in islice(self._required, _SAMPLE_SIZE)))
        if not all(letters in text.letters for letters in samples):
            return False
        candidate, index, follows_call = _Candidate(), 0, False
        while True:
            gap = text.gaps[index]
            symbols = "".join(gap.split())
            candidate.matched.update(
                value
                for value in self._symbolic_values
                if value.symbols in symbols
                and (value.key in candidate.keys or (value.symbols and follows_call))
            )
            if candidate.has_name and candidate.matched and self._required <= candidate.matched:
                return True
            if index == len(text.words):
                return False
            candidate.depth += sum(map(gap.count, "([{")) - sum(map(gap.count, ")]}"))
            if not (candidate.is_positional or self._contains_braces) and 0 <= gap.find(
                "}"
            ) < gap.rfind("{"):
                candidate.skip_budget = (
                    -1
                )  # Arguments in one object are not for a name in the next.

            end = self._match_value(text, index, candidate, follows_call)
            end = end or self._match_key(text, index, candidate)
            if not (end and candidate.is_positional) and (after := self._match_name(text, index)):
                if not self._required and _is_empty_call(text, index, after):
                    return True
                previous, candidate = candidate, _start_candidate(text, index, after, candidate)
                if end:  # A key or value equals the name, so keep both interpretations.
                    candidate.keys, candidate.matched = previous.keys, previous.matched
                    candidate.has_name = candidate.is_positional or not previous.matched
                    candidate.skip_budget = max(candidate.skip_budget, previous.skip_budget)
                end = end or after
            follows_call = bool(end) or text.words[index] in _KEYWORDS
            if not end:
                candidate = self._skip_word(text.words[index], gap, candidate)
            index = end or index + 1

    def _flatten_argument(self, key: str, value: Any) -> Iterator[_Value]:
        pending = [(key, value)]
        while pending:
            key, value = pending.pop()
            self._keys.add(key := NormalizedText(key).letters)
            if value in (None, {}, [], ()):
                yield _Value(key, "", "")
            elif isinstance(value, Mapping):
                pending += value.items()
            elif isinstance(value, list | tuple):
                pending += [(key, item) for item in value]
            else:
                words = NormalizedText(str(value))
                self._contains_braces |= "{" in words.text or "}" in words.text
                yield _Value(
                    key, words.letters, "" if words.letters else "".join(words.text.split())
                )

    def _match_name(self, text: NormalizedText, index: int) -> int | None:
        end = text.match_letters(self._name, index)
        previous = text.gaps[index] if index else ""  # At the start, it joins the name to nothing.
        return end if end and not {previous, text.gaps[end]} & {"_", "-"} else None

    def _match_key(self, text: NormalizedText, index: int, candidate: _Candidate) -> int | None:
        ends = dict(self._key_phrases.match_at(text, index))
        if not ends:
            return None
        key, gap = max(ends, key=len), text.gaps[index]
        has_value_syntax = _SYNTAX.search(text.gaps[ends[key]]) or gap.endswith("--")
        if has_value_syntax and not gap.endswith("</"):
            candidate.keys.add(key)
            candidate.skip_budget = max(candidate.skip_budget, 0)
        return ends[key]

    def _match_value(
        self, text: NormalizedText, index: int, candidate: _Candidate, follows_call: bool
    ) -> int | None:
        gap = text.gaps[index]
        is_item = follows_call and candidate.matched and set(gap) & set('",>\n')
        is_positional = candidate.is_positional and (follows_call or candidate.depth > 0)
        needs_no_key = is_item or (is_positional and (_SYNTAX.search(gap) or "," in gap))
        keys = (
            self._keys if needs_no_key and candidate.keys <= self._symbolic_keys else candidate.keys
        )
        ends = {
            value: end
            for letters, end in (self._value_phrases.match_at(text, index) if keys else ())
            if _is_complete_value(text, index, end)
            for value in self._values_by_letters[letters]
            if value.key in keys
        }
        if not ends:
            return None
        end = max(ends.values())
        spelled = "".join(text.words[index:end])
        if not candidate.keys and spelled in self._keys and text.gaps[end].startswith(('":', "=")):
            return None
        candidate.matched.update(value for value in ends if ends[value] == end)
        if any("," in gap for gap in text.gaps[index + 1 : end]):  # "1, 5" matches 15 and [1, 5].
            for inner_index in range(index, end):
                for letters, _ in self._value_phrases.match_at(text, inner_index):
                    candidate.matched.update(self._values_by_letters[letters])
            candidate.matched.update(self._symbolic_values)
        candidate.keys, candidate.skip_budget = set(), max(candidate.skip_budget, 0)
        return end

    def _skip_word(self, word: str, gap: str, candidate: _Candidate) -> _Candidate:
        """Skip a word that is not in the call. The candidate ends if its budget is spent."""
        if word in _KEYWORDS:
            if word in _CALL_WORDS and gap.endswith("</") and candidate.matched:
                return _Candidate()
            if word in _ARGUMENT_WORDS and not candidate.has_name:
                candidate.skip_budget = _MAX_SKIPPED_WORDS
            return candidate
        if candidate.keys - _KEYWORDS - self._symbolic_keys:
            return _Candidate()  # The key has another value here.
        candidate.keys = set()
        if candidate.is_positional and candidate.depth > 0:
            return candidate
        candidate.skip_budget -= 1
        is_open = candidate.depth >= 0 or not candidate.has_name
        return candidate if is_open and candidate.skip_budget >= 0 else _Candidate()


def _is_complete_value(text: NormalizedText, start: int, end: int) -> bool:
    """Return whether the words are a whole value, and not the prefix of a longer one."""
    after = text.gaps[end]
    if end == len(text.words):
        return True
    if text.gaps[start].endswith('"') and not text.gaps[start].endswith('""'):
        return '"' in after or "\n" in after or bool(set(after) & set(")]}<"))
    return after not in _JOINERS


def _has_name_label(text: NormalizedText, index: int) -> bool:
    """Match labels as in `"name": "search"`, `<function=search>` and `Action: search`."""
    gap = text.gaps[index]
    is_syntax = gap == "." or bool(set(gap) & set(':=>"]'))
    return index > 0 and text.words[index - 1] in _NAME_WORDS and is_syntax


def _start_candidate(
    text: NormalizedText, start: int, end: int, previous: _Candidate
) -> _Candidate:
    """Return the candidate that continues from the tool's name."""
    if _has_name_label(text, start):
        matched = (
            previous.matched if not previous.is_positional and previous.skip_budget >= 0 else set()
        )
        return _Candidate(
            True, is_positional=True, depth=0, skip_budget=_MAX_SKIPPED_WORDS, matched=matched
        )
    if _OPENS_ARGUMENTS.match(text.gaps[end]):
        return _Candidate(True, is_positional=True, depth=0)
    return previous if previous.has_name and previous.depth > 0 else _Candidate(True)


def _is_empty_call(text: NormalizedText, start: int, end: int) -> bool:
    """Return whether the name is written as a call with no arguments."""
    after = text.gaps[end]
    if not (
        _has_name_label(text, start)
        or _OPENS_ARGUMENTS.match(after)
        or (text.gaps[start].endswith("<") and after.lstrip().startswith(("/>", "></")))
    ):
        return False
    if end < len(text.words) and text.words[end] in _ARGUMENT_WORDS:
        after += text.gaps[end + 1]
    return bool(set(after) & set(")}")) or not set(after) & set("({")
