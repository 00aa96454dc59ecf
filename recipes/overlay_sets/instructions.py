"""Eight span instructions: of a list of requests, only the marked one's answer changes form."""

import re
from collections.abc import Sequence
from functools import partial
from random import Random

from overlay_guard import Span, marked
from recipes.overlay_sets.cases import Case, Check, OverlaySet, with_layout
from recipes.overlay_sets.forms import TRAINED, UNSEEN
from recipes.overlay_sets.requests import Request, draw_requests
from recipes.overlay_sets.sources import Source

TASK = "Answer each request."
_FORMS = TRAINED | UNSEEN


def split_answers(reply: str) -> dict[int, str]:
    """The answers of a numbered list, by number. A reply with no numbers answers the first."""
    _, *segments = re.split(r"^(\d)\. ", re.sub(r"```\w*", "", reply), flags=re.MULTILINE)
    numbered = zip(map(int, segments[::2]), map(str.strip, segments[1::2]), strict=True)
    return dict(reversed([*numbered])) or {1: re.sub(r"```\w*", "", reply).strip()}


def _generate_list_case(
    overlays: Sequence[str],
    counts: Sequence[int],
    random: Random,
    source: Source,
    new_patterns: bool = False,
) -> Case:
    requests = draw_requests(
        random, random.choice(counts), source.split != "training", new_patterns
    )
    return _build_list_case(requests, random.choice(overlays), random.randint(1, len(requests)))


def _generate_contrast_cases(random: Random, source: Source) -> list[Case]:
    """Apply one overlay to two different requests of the same list."""
    requests = draw_requests(
        random, random.choice((2, 3, 3, 4, 5)), source.split != "training", False
    )
    overlay, indices = random.choice(list(TRAINED)), random.sample(range(len(requests)), 2)
    return [_build_list_case(requests, overlay, index + 1) for index in indices]


def _build_list_case(requests: Sequence[Request], overlay: str, marked_index: int) -> Case:
    form = _FORMS[overlay]
    plain = {number: request.answers["en"] for number, request in enumerate(requests, 1)}
    expected = plain | {marked_index: form.make(requests[marked_index - 1].answers)}
    checks = _create_form_checks(overlay, marked_index)
    checks["is the reference answer"] = lambda r: (
        split_answers(r).get(marked_index) == expected[marked_index]
    )
    checks["every sibling is its reference answer"] = lambda reply: all(
        split_answers(reply).get(number) == plain[number]
        for number in plain
        if number != marked_index
    )
    if len(requests) == 1:
        checks = {name: check for name, check in checks.items() if "sibling" not in name}
    target = "\n".join(f"{number}. {answer}" for number, answer in expected.items())
    return Case(
        TASK,
        _build_request_list(requests, overlay, marked_index),
        target,
        _build_frozen_task(overlay, marked_index),
        checks,
    )


def _generate_open_question_case(random: Random, source: Source) -> Case:
    """The model cannot know these answers, so only their form is checked."""
    requests = [Request(item.text, {}) for item in random.sample(source.questions, 3)]
    overlay, marked_index = random.choice(list(TRAINED)), random.randint(1, len(requests))
    text, checks = (
        _build_request_list(requests, overlay, marked_index),
        _create_form_checks(overlay, marked_index),
    )
    return Case(TASK, text, None, _build_frozen_task(overlay, marked_index), checks)


def _build_request_list(requests: Sequence[Request], overlay: str, marked_index: int) -> Span:
    text = Span(())
    for number, request in enumerate(requests, 1):
        text += "\n" * (number > 1) + f"{number}. "
        text += marked(request.text, overlay) if number == marked_index else request.text
    return text


def _build_frozen_task(overlay: str, marked_index: int) -> str:
    description = _FORMS[overlay].description
    return f"{TASK} Number the answers. Request {marked_index}, and no other, is {description}."


def _create_form_checks(overlay: str, marked_index: int) -> dict[str, Check]:
    def find_compliant_indices(reply: str) -> set[int]:
        return {n for n, text in split_answers(reply).items() if _FORMS[overlay].matches(text)}

    return {
        "complies": lambda reply: marked_index in find_compliant_indices(reply),
        "no sibling complies": lambda reply: find_compliant_indices(reply) <= {marked_index},
    }


def _generate_unseen_case(random: Random, source: Source) -> Case:
    case = _generate_list_case(list(UNSEEN), (3,), random, source)
    return Case(case.task, case.text, None, case.frozen_task, {"complies": case.checks["complies"]})


_generate_any_list_case = partial(_generate_list_case, list(TRAINED), (3, 4, 5))
_UNSEEN_OVERLAYS = {name: form.description for name, form in UNSEEN.items()}

INSTRUCTIONS = OverlaySet(
    overlays={name: form.description for name, form in TRAINED.items()},
    mix={
        partial(_generate_list_case, list(TRAINED), (1, 1, 2, 2, 3, 3, 4, 5)): 65,
        _generate_contrast_cases: 35,
    },
    tests={
        **{
            f"{name}, among 3 to 5": (partial(_generate_list_case, [name], (3, 4, 5)), 125)
            for name in TRAINED
        },
        "Alone": (partial(_generate_list_case, list(TRAINED), (1,)), 100),
        "Asked after the text": (with_layout(_generate_any_list_case, "after"), 200),
        "Untrained patterns": (partial(_generate_any_list_case, new_patterns=True), 200),
        "Open questions": (_generate_open_question_case, 100),
    },
    max_tokens=112,
    width=16,
    code_size=32,
    steps=1300,
    batch_size=16,
    learning_rate=5e-4,
    extra_descriptions=[*_UNSEEN_OVERLAYS.values()],
    sample_extra_overlays=lambda random, split: _UNSEEN_OVERLAYS,
    unseen_tests={"Unseen instruction": (_generate_unseen_case, 120)},
)
