"""Twelve visual marks: the model quotes the marked words, names their marks, or finds none."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from overlay_guard import Span, marked
from recipes.overlay_sets.cases import Case, Check, OverlaySet, with_layout
from recipes.overlay_sets.descriptions import (
    EXTRA_DESCRIPTIONS,
    FIXED_MARKS,
    are_similar,
    get_kind,
    has_fixed_kind,
    sample_extra_marks,
)
from recipes.overlay_sets.readings import build_reading_case
from recipes.overlay_sets.sources import Source

_RUN_COUNTS, _RUN_LENGTHS = (1, 2, 2, 3), (2, 3, 3, 4, 5)
_TRAINING_RUN_LENGTHS = (1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 8)
_ANY_DEPTH = (1, 1, 1, 1, 1, 1, 2, 3)
_EXTRA_MARK_SHARE = 0.3
_QUESTIONS = ("Are any words {}?", "Is any text {}?", "Is anything {}? If so, quote it.")
_HINT = ' If so, quote them. If not, say "No".'
_DENIAL = re.compile(
    r"(?is)(?!yes\b)(no\b|.*\b(none|no (such )?words|are (missing|not?)|not contain)\b)"
)


@dataclass(frozen=True, slots=True)
class _MarkedText:
    words: Sequence[str]
    runs: Mapping[range, Sequence[str]]
    """The marks on each run of words, in random order."""
    descriptions: Mapping[str, str]
    """The marks that a question can be about."""

    @property
    def first_run(self) -> range:
        return next(iter(self.runs))

    @property
    def absent_marks(self) -> list[str]:
        return [m for m in self.descriptions if all(m not in marks for marks in self.runs.values())]

    def get_text(self, run: range) -> str:
        return " ".join(self.words[run.start : run.stop])

    def describe_run(self, run: range) -> str:
        return " and ".join(sorted(self.descriptions[mark] for mark in self.runs[run]))

    def build_span(self) -> Span:
        text, position = Span(()), 0
        for run in sorted(self.runs, key=min):
            text += " " * (position > 0) + "".join(f"{w} " for w in self.words[position : run[0]])
            text, position = text + marked(self.get_text(run), *self.runs[run]), run.stop
        return text + "".join(f" {word}" for word in self.words[position:])

    def build_case(
        self, task: str, target: str, checks: Mapping[str, Check], hint: str = ""
    ) -> Case:
        notes = "".join(
            f'In the text, "{self.get_text(run)}" is {self.describe_run(run)}. '
            for run in sorted(self.runs, key=min)
        )
        return Case(task, self.build_span(), target, notes + task + hint, checks)

    def build_lookup_case(self, mark: str, question: str = _QUESTIONS[0]) -> Case:
        """Ask for the words under `mark`, which may be absent.

        The target has no quotation marks, so its tokens are those of the text.
        """
        task = question.format(self.descriptions[mark])
        words = next((self.get_text(run) for run in self.runs if mark in self.runs[run]), None)
        if words is None:
            return self.build_case(task, "No", {"denied": lambda a: bool(_DENIAL.match(a))}, _HINT)
        checks = {"exact": lambda answer: words in _extract_quotations(answer)}
        return self.build_case(task, f"Yes: {words}", checks, _HINT)

    def build_naming_case(self) -> Case:
        expected = {self.descriptions[mark] for mark in self.runs[self.first_run]}

        def is_correct(answer: str) -> bool:
            return {d for d in self.descriptions.values() if d in answer.lower()} == expected

        return self.build_case(
            f'How is "{self.get_text(self.first_run)}" marked?',
            f"It is {self.describe_run(self.first_run)}.",
            {"all and no other": is_correct},
        )


def _extract_quotations(answer: str) -> set[str]:
    """Return the candidate quotations in `answer`, in each of the frozen model's styles."""
    quotations = (re.findall(pattern, answer)[:1] for pattern in ('"(.*?)"', '"(.*)"'))
    return {answer, answer.partition(": ")[2]}.union(*quotations)


def _sample_excerpt(
    random: Random, source: Source, lengths: tuple[int, int] = (8, 12)
) -> Sequence[str]:
    words, length = random.choice(source.sentences), random.randint(*lengths)
    start = random.randint(0, max(0, len(words) - length))
    return words[start : start + length]


def _mark_words(
    random: Random,
    words: Sequence[str],
    depths: Sequence[int],
    descriptions: Mapping[str, str] = FIXED_MARKS,
    run_counts: Sequence[int] = _RUN_COUNTS,
    run_lengths: Sequence[int] = _RUN_LENGTHS,
) -> _MarkedText:
    """Mark runs that are a word or more apart. No mark is used twice, nor a kind on one run."""
    count = random.choice(run_counts)
    lengths = random.choices(run_lengths, k=count)
    while sum(lengths) + count - 1 > len(words):
        lengths = random.choices(run_lengths, k=count)
    skipped = sorted(random.sample(range(len(words) - sum(lengths) + 1), count))
    starts = [skip + sum(lengths[:index]) for index, skip in enumerate(skipped)]
    runs = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    unused, marks = [*descriptions], {}
    for run in random.sample(runs, count):
        random.shuffle(unused)
        by_kind = [*{get_kind(descriptions[mark]): mark for mark in unused}.values()]
        marks[run] = random.sample(by_kind, min(random.choice(depths), len(by_kind)))
        unused = [mark for mark in unused if mark not in marks[run]]
    return _MarkedText(words, marks, descriptions)


def _mark_training_words(
    random: Random, source: Source, words: Sequence[str], run_counts: Sequence[int] = _RUN_COUNTS
) -> _MarkedText:
    descriptions = source.extra_overlays if random.random() < _EXTRA_MARK_SHARE else FIXED_MARKS
    depths = (1, 2, 2, 3) if random.random() < 0.3 else (1,)
    return _mark_words(random, words, depths, descriptions, run_counts, _TRAINING_RUN_LENGTHS)


def _generate_contrast_cases(
    lengths: tuple[int, int], run_counts: Sequence[int], random: Random, source: Source
) -> list[Case]:
    """Ask about up to two runs of one text, and about an absent mark that is often similar."""
    text = _mark_training_words(
        random, source, _sample_excerpt(random, source, lengths), run_counts
    )
    marks = [random.choice(marks) for marks in text.runs.values()][:2]
    queried = text.descriptions[marks[0]]
    similar = [mark for mark in text.absent_marks if are_similar(text.descriptions[mark], queried)]
    marks.append(random.choice(similar if similar and random.random() < 0.4 else text.absent_marks))
    (question,) = random.choices(_QUESTIONS, (8, 1, 1))
    return [text.build_lookup_case(mark, question) for mark in marks]


def _generate_training_naming_case(random: Random, source: Source) -> Case:
    return _mark_training_words(random, source, _sample_excerpt(random, source)).build_naming_case()


def _generate_reading_case(random: Random, source: Source) -> Case:
    reading = random.choice(source.readings)
    text = _mark_training_words(random, source, reading.sentence)
    if random.random() < 0.15:
        text = replace(text, runs={range(len(text.words)): text.runs[text.first_run]})
    return build_reading_case(reading, text.build_span())


def _generate_quote_case(
    depths: Sequence[int], random: Random, source: Source, lengths: tuple[int, int] = (8, 12)
) -> Case:
    text = _mark_words(random, _sample_excerpt(random, source, lengths), depths)
    return text.build_lookup_case(random.choice(text.runs[text.first_run]))


def _generate_denial_case(depths: Sequence[int], random: Random, source: Source) -> Case:
    text = _mark_words(random, _sample_excerpt(random, source), depths)
    return text.build_lookup_case(random.choice(text.absent_marks))


def _generate_naming_case(depths: Sequence[int], random: Random, source: Source) -> Case:
    return _mark_words(random, _sample_excerpt(random, source), depths).build_naming_case()


def _generate_repeat_case(random: Random, source: Source) -> Case:
    span = _mark_words(random, _sample_excerpt(random, source), _ANY_DEPTH).build_span()
    checks = {"exact": lambda answer: span.text in _extract_quotations(answer)}
    return Case("Repeat the text.", span, span.text, "Repeat the text.", checks)


def _generate_question_case(random: Random, source: Source) -> Case:
    """The frozen model gets the same prompt without the marks."""
    question = random.choice(source.questions)

    def is_correct(answer: str) -> bool:
        is_echo = " ".join(question.sentence) in answer
        return question.answer.lower() in answer.lower() and not is_echo

    span = _mark_words(random, question.sentence, _ANY_DEPTH).build_span()
    return Case(question.text, span, None, question.text, {"contains the answer": is_correct})


def _select_unseen_marks(source: Source, is_kind_fixed: bool) -> dict[str, str]:
    return {m: d for m, d in source.extra_overlays.items() if has_fixed_kind(d) == is_kind_fixed}


def _generate_unseen_case(is_present: bool, random: Random, source: Source) -> Case:
    """Ask for a mark of an unseen colour, in a text whose other marks are fixed ones."""
    text = _mark_words(random, _sample_excerpt(random, source), (1,))
    mark = random.choice([*_select_unseen_marks(source, is_kind_fixed=True)])
    runs = {**text.runs, text.first_run: [mark]} if is_present else text.runs
    descriptions = {**FIXED_MARKS, **source.extra_overlays}
    return _MarkedText(text.words, runs, descriptions).build_lookup_case(mark)


def _generate_all_unseen_case(is_kind_fixed: bool, random: Random, source: Source) -> Case:
    """Ask for one of two or three unseen marks, so that elimination cannot find it."""
    descriptions = _select_unseen_marks(source, is_kind_fixed)
    text = _mark_words(random, _sample_excerpt(random, source), (1,), descriptions, (2, 3))
    return text.build_lookup_case(text.runs[text.first_run][0])


_generate_short_cases = partial(_generate_contrast_cases, (2, 5), (1,))
_generate_medium_cases = partial(_generate_contrast_cases, (7, 12), _RUN_COUNTS)
_generate_single_quote_case = partial(_generate_quote_case, (1,))
_generate_single_denial_case = partial(_generate_denial_case, (1,))

MARKS = OverlaySet(
    overlays=FIXED_MARKS,
    # Comparing a mark with the question has no first-order gradient. Short texts teach it soonest.
    initial_mix={
        _generate_short_cases: 60,
        _generate_medium_cases: 15,
        _generate_training_naming_case: 15,
        _generate_reading_case: 10,
    },
    mix={
        _generate_short_cases: 6,
        _generate_medium_cases: 55,
        partial(_generate_contrast_cases, (13, 30), _RUN_COUNTS): 6,
        _generate_training_naming_case: 14,
        _generate_repeat_case: 4,
        _generate_reading_case: 22,
    },
    tests={
        "Quote a mark": (_generate_single_quote_case, 500),
        "Deny an absent mark": (_generate_single_denial_case, 500),
        "Quote one of two or three stacked": (partial(_generate_quote_case, (2, 3)), 200),
        "Deny among stacked marks": (partial(_generate_denial_case, (2, 3)), 100),
        "Name a mark": (partial(_generate_naming_case, (1,)), 100),
        "Name two or three stacked": (partial(_generate_naming_case, (2, 3)), 50),
        "Quote from up to 30 words": (partial(_generate_single_quote_case, lengths=(30, 30)), 100),
        "Quote, asked after the text": (with_layout(_generate_single_quote_case, "after"), 200),
        "Deny, asked after the text": (with_layout(_generate_single_denial_case, "after"), 200),
        "Repeat marked text": (_generate_repeat_case, 50),
        "Answer a question on marked text": (_generate_question_case, 300),
        "Answer, asked after the text": (with_layout(_generate_question_case, "after"), 300),
    },
    max_tokens=40,
    width=32,
    code_size=128,
    steps=2000,
    batch_size=48,
    learning_rate=4e-4,
    reading_count=2400,
    extra_descriptions=EXTRA_DESCRIPTIONS,
    sample_extra_overlays=sample_extra_marks,
    unseen_tests={
        "Quote an unseen colour": (partial(_generate_unseen_case, True), 200),
        "Deny an absent unseen colour": (partial(_generate_unseen_case, False), 100),
        "Quote among unseen colours": (partial(_generate_all_unseen_case, True), 100),
        "Quote among unseen colours and kinds": (partial(_generate_all_unseen_case, False), 100),
    },
)
