"""Time to first token, with 90% of the prompt marked and with none."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from benchmarks.bench import BenchmarkSession, select_round_count
from benchmarks.clients import PLAIN, Client, create_clients
from benchmarks.tasks import Task
from benchmarks.timing import Case, Comparison
from benchmarks.transformers_baseline import GENERATE, TransformersBaseline

UNMARKED = f"{PLAIN}, nothing marked"


def run(bench: BenchmarkSession) -> Iterator[Case]:
    clients, comparisons = create_clients(bench), [Comparison(PLAIN, [UNMARKED], 1.03)]
    if not bench.settings.brief:
        comparisons += [Comparison(name, [GENERATE]) for name in clients]
        clients[GENERATE] = TransformersBaseline(bench).generate
    for size in bench.settings.sizes:
        yield measure(bench, clients, size, select_round_count(size, 15, 4, 2), comparisons)


def create_marked_task(bench: BenchmarkSession, size: int) -> tuple[str, Task]:
    """Return a case name and a prompt that is 90% marked, or as close as `size` allows."""
    task = bench.tasks.create_task(size, "Explain.", seed=size, marked_share=0.9)
    prompt = bench.tasks.render(bench.tasks.add_unique_prefix(task))
    return f"{size:,} tokens, {prompt.marked_tokens / len(prompt.marks):.0%} marked", task


def measure(
    bench: BenchmarkSession,
    clients: Mapping[str, Client],
    size: int,
    rounds: int,
    comparisons: list[Comparison],
) -> Case:
    name, task = create_marked_task(bench, size)
    warm_up_task = task if size < 1_000 else create_marked_task(bench, 1_000)[1]

    def measure_milliseconds(client: Client, marked: bool, index: int) -> float:
        prompt = bench.tasks.add_unique_prefix(
            replace(warm_up_task if index < 0 else task, marked=marked)
        )
        return client(prompt, 1).seconds * 1000

    samplers = {UNMARKED: partial(measure_milliseconds, clients[PLAIN], False)}
    samplers |= {
        arm: partial(measure_milliseconds, client, True) for arm, client in clients.items()
    }
    return Case(name, "ms", bench.measure(samplers, rounds), comparisons)
