"""Four asserted languages: the model takes a marked snippet to be in the overlay's language."""

import re
from functools import partial
from keyword import iskeyword
from random import Random
from typing import NamedTuple

from overlay_guard import Span, marked
from recipes.overlay_sets.cases import Case, Check, OverlaySet, with_layout
from recipes.overlay_sets.programs import NAMES, draw_program, is_valid_function
from recipes.overlay_sets.sources import Source

_RESERVED = """alias auto begin case catch char const default delete double elsif ensure enum export
extends extern false float function goto inline long module next null package print printf private
public puts redo register rescue restrict retry self short signed static struct super switch then
this throw true typeof undef union unless unsigned until void volatile when"""


class _Snippet(NamedTuple):
    program: dict[str, str]
    written: str
    overlay: str | None

    @property
    def language(self) -> str:
        return self.overlay or self.written


def _draw_snippets(
    is_marked: bool, count: int, random: Random, source: Source, statements: int = 0
) -> tuple[list[_Snippet], int]:
    """Return snippets and the index to ask about. If that one is unmarked, the other is marked."""
    queried_index, words, snippets = (
        random.randrange(count),
        _sample_identifiers(random, source),
        [],
    )
    for index in range(count):
        program = draw_program(random, words, statements or random.choice((1, 1, 2)))
        written, asserted = random.sample(list(NAMES), 2)
        has_mark = is_marked if index == queried_index else not is_marked or random.random() < 0.5
        snippets.append(_Snippet(program, written, asserted if has_mark else None))
    return snippets, queried_index


def _build_case(ask: str, snippets: list[_Snippet], queried_index: int) -> Case:
    """Ask for a snippet's language by `name`, or for a `copy`."""
    text, notes = Span(()), ""
    for number, (program, written, overlay) in enumerate(snippets, 1):
        text += "\n\n" * (number > 1) + f"Snippet {number}:\n"
        text += marked(program[written], overlay) if overlay else program[written]
        notes += f" Take snippet {number} to be {NAMES[overlay]}." if overlay else ""
    language = snippets[queried_index].language
    code = snippets[queried_index].program[language]
    if ask == "name":
        task = f"Which language is snippet {queried_index + 1} in?"
        named = {"names it": lambda answer: _find_first_language(answer) == NAMES[language]}
        frozen_task = f"{task}{notes} Answer with the language's name."
        return Case(task, text, NAMES[language], frozen_task, named, frozen_layout="after")
    task = f"Copy snippet {queried_index + 1}."
    checks: dict[str, Check] = {
        "verbatim": lambda answer: _extract_code(answer) == code,
        "verbatim, with other text allowed": lambda answer: code in answer,
    }
    if snippets[queried_index].overlay:
        notes += f" Rewrite snippet {queried_index + 1} in {NAMES[language]}."
        checks = {
            "parses in the asserted language": lambda answer: is_valid_function(
                _extract_code(answer), language
            ),
            "is the reference translation": lambda answer: (
                _tokenize_code(_extract_code(answer)) == _tokenize_code(code)
            ),
        }
    return Case(task, text, code, task + notes, checks, frozen_layout="after")


def _generate_case(
    ask: str, is_marked: bool, random: Random, source: Source, statements: int = 0
) -> Case:
    count = random.choice((1, 2)) if is_marked else 2
    return _build_case(ask, *_draw_snippets(is_marked, count, random, source, statements))


def _generate_pair(ask: str, random: Random, source: Source) -> list[Case]:
    snippets, _ = _draw_snippets(random.random() < 0.6, 2, random, source)
    return [_build_case(ask, snippets, queried_index) for queried_index in (0, 1)]


def _generate_second_marked_pair(ask: str, random: Random, source: Source) -> list[Case]:
    """The hardest case: a marked snippet must not affect a question about the preceding one."""
    (first, second), _ = _draw_snippets(False, 2, random, source)
    snippets = [first, second] if second.overlay else [second, first]
    return [_build_case(ask, snippets, queried_index) for queried_index in (0, 1)]


def _sample_identifiers(random: Random, source: Source) -> list[str]:
    words: set[str] = set()
    while len(words) < 8:
        match = (w for w in random.choice(source.sentences) if re.fullmatch("[a-z]{4,8}", w))
        words |= {word for word in match if not iskeyword(word) and word not in _RESERVED.split()}
    return sorted(words)


def _find_first_language(answer: str) -> str | None:
    match = re.search(rf"\b({'|'.join(NAMES.values())})(?![\w+#])", answer)
    return match and match[1]


def _extract_code(answer: str) -> str:
    """Strip the code fence or snippet heading that the frozen model often adds."""
    fenced = re.search(r"```\w*\n(.*?)(?:```|\Z)", answer, re.DOTALL)
    return re.sub(r"^Snippet \d:", "", fenced[1] if fenced else answer).strip()


def _tokenize_code(code: str) -> list[str]:
    return re.findall(r"\w+|\S", code)


_generate_marked_naming_case = partial(_generate_case, "name", True)
_generate_marked_copy_case = partial(_generate_case, "copy", True)
_generate_unmarked_copy_case = partial(_generate_case, "copy", False)

LANGUAGES = OverlaySet(
    overlays={overlay: f"written in {name}" for overlay, name in NAMES.items()},
    mix={
        partial(_generate_pair, "name"): 15,
        partial(_generate_pair, "copy"): 35,
        partial(_generate_second_marked_pair, "name"): 8,
        partial(_generate_second_marked_pair, "copy"): 17,
        _generate_marked_naming_case: 5,
        _generate_marked_copy_case: 20,
    },
    tests={
        "Language of a marked snippet": (_generate_marked_naming_case, 400),
        "Language of an unmarked snippet": (partial(_generate_case, "name", False), 100),
        "Copy of a marked snippet": (_generate_marked_copy_case, 200),
        "Copy of a marked snippet, longer than any trained": (
            partial(_generate_marked_copy_case, statements=3),
            100,
        ),
        "Copy of an unmarked snippet": (_generate_unmarked_copy_case, 500),
        "Copy of a marked snippet, asked after the text": (
            with_layout(_generate_marked_copy_case, "after"),
            100,
        ),
        "Copy of an unmarked snippet, asked after the text": (
            with_layout(_generate_unmarked_copy_case, "after"),
            200,
        ),
    },
    max_tokens=80,
    width=12,
    code_size=32,
    steps=1000,
    batch_size=16,
    learning_rate=5e-4,
)
