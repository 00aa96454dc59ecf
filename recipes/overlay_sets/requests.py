"""Requests whose answers are known in four languages."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

_GRAMMAR = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_LANGUAGES = ("en", "es", "de", "fr")


class Request(NamedTuple):
    text: str
    answers: dict[str, str]
    """By language code."""


def draw_requests(
    random: Random, count: int, new_values: bool, new_patterns: bool
) -> list[Request]:
    patterns = _select_split(_GRAMMAR["patterns"], new_patterns)
    return [
        _fill_pattern(pattern, random, new_values) for pattern in random.sample(patterns, count)
    ]


def _fill_pattern(pattern: list[str], random: Random, new_values: bool) -> Request:
    values: list[dict[str, str]] = [{} for _ in _LANGUAGES]
    for slots, entries in _GRAMMAR["slots"].items():
        entry = random.choice(_select_split(entries, new_values))
        for index, item in enumerate(values):
            words = entry if isinstance(entry, str) else entry[index]
            item.update(zip(slots.split("/"), words.split("/"), strict=True))
    answers = (answer.format(**item) for answer, item in zip(pattern[1:], values, strict=True))
    capitalised = [answer[0].upper() + answer[1:] for answer in answers]
    return Request(pattern[0].format(**values[0]), dict(zip(_LANGUAGES, capitalised, strict=True)))


def _select_split[Entry](entries: Sequence[Entry], held_out: bool) -> Sequence[Entry]:
    cut = len(entries) * 4 // 5
    return entries[cut:] if held_out else entries[:cut]
