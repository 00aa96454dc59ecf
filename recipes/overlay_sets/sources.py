"""Source text, from the files that `select_public_data.py` writes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from overlay_guard.datasets.readers import read_rows

type Split = Literal["training", "development", "test"]
type Layout = Literal["system", "before", "after"]
"""Where the task is: in the system turn, or in the user turn before or after the text."""

_SENTENCE_END = re.compile(r"(?<=[a-z)][.?!]) +")
_MAX_QUESTION_SENTENCE_WORDS = 30
_DEVELOPMENT_INTERVAL = 8
"""One in this many articles of `documents.jsonl` is in the development split."""


class Question(NamedTuple):
    text: str
    sentence: list[str]
    answer: str


class Reading(NamedTuple):
    """A task on a sentence, and the frozen model's completion."""

    task: str
    sentence: list[str]
    layout: Layout
    completion: str = ""
    is_complete: bool = False


@dataclass(frozen=True, slots=True)
class Source:
    """All that a generator of cases samples from."""

    split: Split
    sentences: list[list[str]]
    """Each as its words."""
    questions: list[Question]
    """Those that one sentence answers."""
    readings: Sequence[Reading] = ()
    extra_overlays: Mapping[str, str] = field(default_factory=dict)
    """The current names and descriptions of the overlays that the saved adapter does not have."""


def read_source(data_directory: Path, split: Split) -> Source:
    """Read the rows that have a `context` and SQuAD's `qas`. No article is in two splits."""
    path = data_directory / ("held_out.jsonl" if split == "test" else "documents.jsonl")
    rows = [dict(row.fields) for row in read_rows(path) if "qas" in row.fields]
    if split != "test":
        development = set(sorted({row["title"] for row in rows})[::_DEVELOPMENT_INTERVAL])
        rows = [row for row in rows if (row["title"] in development) == (split == "development")]
    sentences = [words for row in rows for words in _split_sentences(row)]
    return Source(split, sentences, [item for row in rows for item in _extract_questions(row)])


def _split_sentences(row: dict[str, Any]) -> list[list[str]]:
    sentences = (text.split() for text in _SENTENCE_END.split(row["context"]) if text.isascii())
    return [words for words in sentences if len(words) >= 8]


def _extract_questions(row: dict[str, Any]) -> Iterator[Question]:
    sentences = [(words, " ".join(words)) for words in _split_sentences(row)]
    for question in row["qas"]:
        for answer in question["answers"][:1]:
            containing = [words for words, text in sentences if answer["text"] in text]
            if len(containing) == 1 and len(containing[0]) <= _MAX_QUESTION_SENTENCE_WORDS:
                yield Question(question["question"].strip(), containing[0], answer["text"])
