"""Types that the sets share. A case serves as a training example or as a test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from overlay_guard import Span
from recipes.overlay_sets.sources import Layout, Source, Split

MODEL = "ibm-granite/granite-4.0-350m"
_LAYOUT_WEIGHTS: dict[Layout, float] = {"system": 55, "before": 15, "after": 30}
_MAX_DRAWS_PER_CASE = 50

type Check = Callable[[str], bool]


@dataclass(frozen=True, slots=True)
class Case:
    """A task on marked text, with its target and checks."""

    task: str
    text: Span
    target: str | None
    """A correct completion, if one is known."""
    frozen_task: str
    """The task for the frozen model, with the marks described in words."""
    checks: Mapping[str, Check]
    """The predicates that a correct completion satisfies, by metric name."""
    layout: Layout = "system"
    frozen_layout: Layout | None = None
    """The layout for the frozen model, if another suits it better."""
    teacher_text: str | None = None
    """The unmarked text for which the frozen model gave `target`, if it did."""
    is_complete: bool = True
    """Whether the turn ends after `target`."""

    @property
    def is_valid(self) -> bool:
        return self.target is None or all(check(self.target) for check in self.checks.values())

    def build_messages(self, frozen: bool = False) -> list[dict[str, Any]]:
        if frozen:
            return build_chat(self.frozen_task, self.text.text, self.frozen_layout or self.layout)
        return build_chat(self.task, self.text, self.layout)


type CaseGenerator = Callable[[Random, Source], Case]
type ContrastGenerator = Callable[[Random, Source], list[Case]]
"""Similar cases with different targets. In one step, the gradient that they share cancels."""
type Mix = Mapping[CaseGenerator | ContrastGenerator, float]
"""The sampling weight of each generator."""
type Tests = Mapping[str, tuple[CaseGenerator, int]]
"""Each test's name, its generator and the number of cases."""


@dataclass(frozen=True, slots=True)
class OverlaySet:
    """A set's overlays, training settings and tests."""

    overlays: Mapping[str, str]
    """Names and descriptions."""
    mix: Mix
    tests: Tests
    max_tokens: int
    """The completion limit in tests."""
    width: int
    code_size: int
    steps: int
    batch_size: int
    learning_rate: float
    initial_mix: Mix = field(default_factory=dict)
    """Easier cases, which `mix` gradually replaces during the first steps."""
    reading_count: int = 400
    """How many completions of the frozen model to generate for `Source.readings`."""
    extra_descriptions: Sequence[str] = ()
    """All the descriptions that `sample_extra_overlays` can return."""
    sample_extra_overlays: Callable[[Random, Split], Mapping[str, str]] = lambda random, split: {}
    """Returns `Source.extra_overlays`. The names are constant, as is the result for a test."""
    unseen_tests: Tests = field(default_factory=dict)
    """The tests that use the extra overlays."""

    def bind_extra_overlays(self, source: Source, random: Random) -> Source:
        return replace(source, extra_overlays=self.sample_extra_overlays(random, source.split))


def build_chat(task: str, text: str | Span, layout: Layout) -> list[dict[str, Any]]:
    """Return the conversation for `task` and `text`, in the wire format."""
    content = {"system": text, "before": f"{task}\n\n" + text, "after": text + f"\n\n{task}"}[
        layout
    ]
    user = {"role": "user", "content": content if isinstance(content, str) else content.blocks()}
    return [{"role": "system", "content": task}, user] if layout == "system" else [user]


def sample_layout(random: Random) -> Layout:
    return random.choices([*_LAYOUT_WEIGHTS], [*_LAYOUT_WEIGHTS.values()])[0]


def with_layout(generator: CaseGenerator, layout: Layout) -> CaseGenerator:
    return lambda random, source: replace(generator(random, source), layout=layout)


def sample_training_cases(mix: Mix, random: Random, source: Source) -> list[Case]:
    """Run one generator of `mix`. Its cases share a random layout, unless they have a teacher."""
    (generator,) = random.choices([*mix], [*mix.values()])
    sample, layout = generator(random, source), sample_layout(random)
    cases = [sample] if isinstance(sample, Case) else sample
    return [case if case.teacher_text else replace(case, layout=layout) for case in cases]


def sample_test_cases(
    name: str, generator: CaseGenerator, count: int, source: Source
) -> list[Case]:
    """Return up to `count` cases with distinct frozen prompts, whose targets pass their checks.

    Raises:
        ValueError: If no target passes.
    """
    random, cases = Random(f"{source.split}/{name}"), dict[tuple[str, str], Case]()
    for _ in range(_MAX_DRAWS_PER_CASE * count):
        case = generator(random, source)
        if case.is_valid:
            cases.setdefault((case.frozen_task, case.text.text), case)
        if len(cases) == count:
            break
    if not cases:
        raise ValueError(f"No target of the test {name!r} passes its checks.")
    return [*cases.values()]
