"""Completion tokens per second, prefill included, for 16 concurrent requests of mixed length."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import PLAIN, Client, create_clients
from benchmarks.tasks import Task
from benchmarks.timing import Case, Comparison
from benchmarks.transformers_baseline import (
    GENERATE,
    TransformersBaseline,
    build_generation_options,
)
from overlay_guard.engines.local.worker import release_compute_threads

PROMPT_TOKENS = [round(100 * 6 ** (index / 15)) for index in range(16)]
COMPLETION_TOKENS = 32
QUESTIONS = [
    "Summarise the documents.",
    "What does the first paragraph say?",
    "Explain the main rule, with an example.",
    "Which mistakes should a programmer avoid here?",
]
_BLOCK_TOKENS = 64
_STEP_TOKENS = 512

type Batcher = Callable[[Sequence[Task], Sequence[int]], list[int]]
"""Takes tasks and their token limits, and returns the length of each completion."""


def run(bench: BenchmarkSession) -> Iterator[Case]:
    baseline, clients = TransformersBaseline(bench), create_clients(bench)
    baselines: dict[str, Batcher] = {
        f"{GENERATE}, static batch": partial(_run_static_batch, baseline),
        f"{GENERATE}, continuous batching": partial(_run_continuous_batch, baseline),
    }
    batchers: dict[str, Batcher] = {name: partial(_run_threads, c) for name, c in clients.items()}
    batchers |= {PLAIN: partial(_run_guard_batch, bench), **baselines}
    lengths: dict[int, list[int]] = {}

    def measure_rate(name: str, index: int) -> float:
        sizes = random.Random(index).sample(PROMPT_TOKENS, 16) if index >= 0 else PROMPT_TOKENS[:2]
        tasks = [
            bench.tasks.add_unique_prefix(
                bench.tasks.create_task(size, QUESTIONS[i % 4], seed=16 * index + i)
            )
            for i, size in enumerate(sizes)
        ]
        limits = lengths.get(index) or [COMPLETION_TOKENS if index >= 0 else 4] * len(tasks)
        release_compute_threads()  # Idle OpenMP threads would slow a variant in another thread.
        start = time.perf_counter()
        token_counts = batchers[name](tasks, limits)
        seconds = time.perf_counter() - start
        lengths.setdefault(index, token_counts)
        return sum(token_counts) / seconds

    samples = bench.measure(
        {name: partial(measure_rate, name) for name in batchers}, 2, alternate=False
    )
    yield Case(
        f"{PROMPT_TOKENS[0]} to {PROMPT_TOKENS[-1]} tokens in, up to {COMPLETION_TOKENS} out",
        "tokens/s",
        samples,
        [Comparison(name, list(baselines), 1.5, speed_up=True) for name in clients],
    )


def _run_guard_batch(
    bench: BenchmarkSession, tasks: Sequence[Task], limits: Sequence[int]
) -> list[int]:
    replies = bench.guard.batch([task.messages() for task in tasks], max_tokens=max(limits))
    return [reply.usage.completion_tokens for reply in replies]


def _run_threads(client: Client, tasks: Sequence[Task], limits: Sequence[int]) -> list[int]:
    with ThreadPoolExecutor(len(tasks)) as pool:
        return [completion.tokens for completion in pool.map(client, tasks, limits)]


def _run_static_batch(
    baseline: TransformersBaseline, tasks: Sequence[Task], limits: Sequence[int]
) -> list[int]:
    rows = [torch.tensor(baseline.bench.tasks.render(task).token_ids) for task in tasks]
    ids, mask = (
        pad_sequence(part, batch_first=True, padding_side="left").to(baseline.model.device)
        for part in (rows, [torch.ones_like(row) for row in rows])
    )
    output = baseline.model.generate(
        ids, attention_mask=mask, **build_generation_options(max(limits))
    ).cpu()
    return [min(limit, output.shape[1] - ids.shape[1]) for limit in limits]


def _run_continuous_batch(
    baseline: TransformersBaseline, tasks: Sequence[Task], limits: Sequence[int]
) -> list[int]:
    prompts = [baseline.bench.tasks.render(task).token_ids for task in tasks]
    # By default it would take most of the machine's memory for its cache.
    block_count = 2 * sum(
        (len(prompt) + COMPLETION_TOKENS) // _BLOCK_TOKENS + 1 for prompt in prompts
    )
    with baseline.model.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(
            page_size=_BLOCK_TOKENS, num_blocks=block_count, max_batch_tokens=_STEP_TOKENS
        ),
    ) as manager:
        for prompt, limit in zip(prompts, limits, strict=True):
            manager.add_request(prompt, max_new_tokens=limit)
        results = [manager.get_result(timeout=600) for _ in prompts]
    if any(result is None or result.error for result in results):
        raise RuntimeError("transformers' continuous batching failed; its log says why.")
    return [len(result.generated_tokens) for result in results]
