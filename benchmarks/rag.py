"""A whole RAG request on a cold prefix cache: 2,000 tokens in, and 100 free-form tokens out."""

from collections.abc import Iterator
from functools import partial
from statistics import mean

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import PLAIN, Client, TimedCompletion, create_clients
from benchmarks.decoding import QUESTIONS
from benchmarks.llama_cpp import start_llama_cpp
from benchmarks.timing import Case, Comparison
from benchmarks.transformers_baseline import create_baselines

PROMPT_TOKENS, COMPLETION_TOKENS = 2_000, 100
_PROBE_TOKENS = 200


def run(bench: BenchmarkSession) -> Iterator[Case]:
    questions, clients = QUESTIONS["free-form"], create_clients(bench)
    tasks = [bench.tasks.create_task(PROMPT_TOKENS, text, seed=0) for text in questions]
    probe_task = bench.tasks.create_task(_PROBE_TOKENS, questions[0], seed=0)

    def time_probe(client: Client) -> float:
        tokens = COMPLETION_TOKENS * _PROBE_TOKENS // PROMPT_TOKENS
        return client(bench.tasks.add_unique_prefix(probe_task), tokens).seconds

    with start_llama_cpp(bench, time_probe) as llamas:
        baselines = llamas | {name: each.generate for name, each in create_baselines(bench).items()}
        all_clients = clients | baselines
        completions: dict[str, list[TimedCompletion]] = {name: [] for name in all_clients}

        def measure_seconds(name: str, index: int) -> float:
            if index == 0:  # Not all at the start, as a float32 baseline may evict other weights.
                all_clients[name](bench.tasks.create_task(_PROBE_TOKENS, "Why?", seed=1), 2)
            tokens = COMPLETION_TOKENS if name == PLAIN else completions[PLAIN][index].tokens
            task = bench.tasks.add_unique_prefix(tasks[index % len(tasks)])
            completions[name].append(all_clients[name](task, tokens))
            return completions[name][-1].seconds

        samplers = {name: partial(measure_seconds, name) for name in all_clients}
        samples = bench.measure(samplers, 3, warm_up=0, alternate=False)
    details = {
        name: f"{mean(each.tokens for each in history):.0f} tokens out, "
        f"{mean(each.decoding_seconds for each in history):.1f} s decoding"
        for name, history in completions.items()
    }
    comparisons = [Comparison(name, [*baselines], 1.5, speed_up=True) for name in clients]
    yield Case(f"{PROMPT_TOKENS:,} tokens", "s", samples, comparisons, details)
