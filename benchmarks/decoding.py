"""Single-stream tokens per second, for copying and for free-form completions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from statistics import mean

from benchmarks.bench import BenchmarkSession, select_round_count
from benchmarks.clients import PLAIN, Client, TimedCompletion, create_clients
from benchmarks.llama_cpp import LLAMA_CPP, start_llama_cpp
from benchmarks.tasks import Task
from benchmarks.timing import Case, Comparison
from benchmarks.transformers_baseline import (
    PrefilledBaseline,
    TransformersBaseline,
    create_baselines,
)

COMPLETION_TOKENS = 40
QUESTIONS = {
    "copying": [
        "Repeat the first paragraph of the documents word for word.",
        "Copy out the documents exactly, from the beginning.",
        "Quote a long passage from the documents, changing nothing.",
    ],
    "free-form": [
        "Write a long story about a child who learns this subject.",
        "Write a long letter telling a friend why this is worth learning.",
        "Compare this subject to cooking, at length and in your own words.",
    ],
}
_NGRAM_SIZE = 4


def run(bench: BenchmarkSession) -> Iterator[Case]:
    baselines, clients = create_baselines(bench), create_clients(bench)
    questions = [question for kind in QUESTIONS.values() for question in kind]
    tasks = {
        size: bench.tasks.add_unique_prefix(bench.tasks.create_task(size, questions[0], seed=size))
        for size in bench.settings.sizes
    }
    probe_task = tasks[min(tasks)]
    with start_llama_cpp(bench, lambda client: client(probe_task, 32).decoding_seconds) as llamas:
        for size, task in tasks.items():
            plain, tuned = _create_baseline_clients(
                bench, baselines, [replace(task, question=q) for q in questions]
            )
            comparisons = [Comparison(name, [*plain], 2.5, speed_up=True) for name in clients]
            comparisons += [Comparison(PLAIN, [*tuned], speed_up=True)] if tuned else []
            comparisons += [
                Comparison(PLAIN, [name], 1.2 if name == LLAMA_CPP else None, speed_up=True)
                for name in llamas
            ]
            all_clients: dict[str, Client] = {**clients, **plain, **tuned, **llamas}
            for client in all_clients.values():  # Reads the documents, and compiles.
                client(task, 4)
            for kind, kind_questions in QUESTIONS.items():
                variants = [replace(task, question=question) for question in kind_questions]
                samples, details = _measure_decoding(
                    bench, all_clients, variants, select_round_count(size, 3, 2, 2)
                )
                yield Case(f"{size:,} tokens, {kind}", "tokens/s", samples, comparisons, details)


def _create_baseline_clients(
    bench: BenchmarkSession, baselines: Mapping[str, TransformersBaseline], tasks: Sequence[Task]
) -> tuple[dict[str, Client], dict[str, Client]]:
    """Return clients for plain `generate` in each dtype, and for tuned ones in the first."""
    prompts = [bench.tasks.render(task).token_ids for task in tasks]
    prefix, capacity = _find_shared_prefix(prompts), max(map(len, prompts)) + COMPLETION_TOKENS
    prefilled = {name: PrefilledBaseline(x, prefix, capacity) for name, x in baselines.items()}
    first_name, first = next(iter(prefilled.items()))
    tuned: dict[str, Client] = {}
    if not bench.settings.brief:
        tuned[f"{first_name}, prompt lookup"] = first.generate_with_lookup
        if not bench.settings.no_compile:
            tuned[f"{first_name}, compiled, static cache"] = first.generate_compiled
    return {name: each.generate_plain for name, each in prefilled.items()}, tuned


def _measure_decoding(
    bench: BenchmarkSession, clients: Mapping[str, Client], tasks: Sequence[Task], rounds: int
) -> tuple[dict[str, list[float]], dict[str, str]]:
    completions: dict[str, list[TimedCompletion]] = {name: [] for name in clients}

    def measure_rate(name: str, index: int) -> float:
        tokens = COMPLETION_TOKENS if name == PLAIN else completions[PLAIN][index].tokens
        completions[name].append(clients[name](tasks[index % len(tasks)], tokens))
        return completions[name][-1].decoding_rate

    samplers = {name: partial(measure_rate, name) for name in clients}
    samples = bench.measure(samplers, rounds, warm_up=0, alternate=False)
    details = {
        name: f"{mean(a.tokens for a in history):.0f} tokens, "
        f"{mean(compute_quoted_share(a.text, tasks[0].documents) for a in history):.0%} quoted"
        for name, history in completions.items()
    }
    return samples, details


def _find_shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    columns = map(set, zip(*prompts, strict=False))
    return [tokens.pop() for tokens in takewhile(lambda tokens: len(tokens) == 1, columns)]


def compute_quoted_share(completion: str, documents: str) -> float:
    """Return the share of the completion's four-word n-grams that occur in `documents`."""
    words, source = completion.split(), " ".join(documents.split())
    runs = [" ".join(words[i : i + _NGRAM_SIZE]) for i in range(len(words) - _NGRAM_SIZE + 1)]
    return sum(run in source for run in runs) / max(len(runs), 1)
