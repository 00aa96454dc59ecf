"""Decoding speed after a marked prompt and after an unmarked one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.bench import BenchmarkSession, select_round_count
from benchmarks.clients import PLAIN, create_timed_client, stream_guard
from benchmarks.first_token import UNMARKED, create_marked_task
from benchmarks.tasks import Task
from benchmarks.timing import Case, Comparison
from overlay_guard import Guard

COMPLETION_TOKENS = 24
_UNIFORM_TEMPERATURE = 1e6
"""At this temperature the seed alone selects the tokens, so both variants generate the same."""


def run(bench: BenchmarkSession) -> Iterator[Case]:
    for size in bench.settings.sizes:
        yield measure(bench, bench.guard, size, select_round_count(size, 12, 8, 8), 1.01)


def measure(bench: BenchmarkSession, guard: Guard, size: int, rounds: int, target: float) -> Case:
    name, task = create_marked_task(bench, size)

    def measure_rate(task: Task, index: int) -> float:
        stream = partial(stream_guard, guard, temperature=_UNIFORM_TEMPERATURE, seed=index + 1)
        return create_timed_client(bench, stream)(task, COMPLETION_TOKENS).decoding_rate

    samplers = {
        UNMARKED: partial(measure_rate, bench.tasks.add_unique_prefix(replace(task, marked=False))),
        PLAIN: partial(measure_rate, bench.tasks.add_unique_prefix(task)),
    }
    return Case(
        name, "tokens/s", bench.measure(samplers, rounds), [Comparison(PLAIN, [UNMARKED], target)]
    )
