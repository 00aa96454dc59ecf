"""The baseline: unmodified transformers, on its own copy of the model."""

import time
from functools import cached_property
from typing import Any

import torch
from transformers import Cache, CompileConfig, DynamicCache, StaticCache
from transformers.generation.streamers import BaseStreamer

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import TimedCompletion
from benchmarks.tasks import Task

GENERATE = "transformers"
_LOOKUP_TOKENS = 10


class _TimingStreamer(BaseStreamer):
    """Records the time and size of each chunk. The first chunk is the prompt."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.steps.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        pass


class TransformersBaseline:
    """Times `model.generate` on the token ids that the engine would get."""

    def __init__(self, bench: BenchmarkSession, dtype: str | None = None) -> None:
        self.bench, self._dtype = bench, dtype

    @cached_property
    def model(self) -> Any:
        return self.bench.load_model(self._dtype)

    def generate(self, task: Task, tokens: int, **options: Any) -> TimedCompletion:
        device = self.model.device  # Loads the model before the clock starts.
        start, clock = time.perf_counter(), _TimingStreamer()
        ids = torch.tensor([self.bench.tasks.render(task).token_ids], device=device)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=clock,
            **build_generation_options(tokens),
            **options,
        )[0, ids.shape[1] :]
        text = str(self.bench.engine.tokenizer.decode(output))
        end, (first, first_chunk_tokens) = time.perf_counter(), clock.steps[1]
        return TimedCompletion(text, len(output), end - start, end - first, first_chunk_tokens)


def create_baselines(bench: BenchmarkSession) -> dict[str, TransformersBaseline]:
    """Return a named baseline for each of `bench.baseline_dtypes`."""
    return {f"{GENERATE} in {d}": TransformersBaseline(bench, d) for d in bench.baseline_dtypes}


def build_generation_options(tokens: int) -> dict[str, Any]:
    """Return the options for a greedy completion of exactly `tokens` tokens."""
    return {"do_sample": False, "max_new_tokens": tokens, "min_new_tokens": tokens}


class PrefilledBaseline:
    """Three decoding modes after a prefix that is computed once, since only decoding is timed."""

    def __init__(self, baseline: TransformersBaseline, prefix: list[int], capacity: int) -> None:
        self._baseline, self._config = baseline, baseline.model.config
        self._prefix = DynamicCache(config=self._config)
        self._run_static_batch = StaticCache(config=self._config, max_cache_len=capacity)
        with torch.no_grad():
            ids = torch.tensor([prefix], device=baseline.model.device)
            baseline.model(ids, cache=self._prefix, logits_to_keep=1)

    def generate_plain(self, task: Task, tokens: int, **options: Any) -> TimedCompletion:
        cache = self._copy_prefix(DynamicCache(config=self._config))
        return self._baseline.generate(task, tokens, cache=cache, **options)

    def generate_with_lookup(self, task: Task, tokens: int) -> TimedCompletion:
        return self.generate_plain(task, tokens, prompt_lookup_num_tokens=_LOOKUP_TOKENS)

    def generate_compiled(self, task: Task, tokens: int) -> TimedCompletion:
        config = CompileConfig(backend=self._baseline.bench.settings.compile_backend)
        vars(config)["_compile_all_devices"] = True  # Or `generate` compiles nothing on a CPU.
        self._run_static_batch.reset()
        cache = self._copy_prefix(self._run_static_batch)
        return self._baseline.generate(task, tokens, cache=cache, compile_config=config)

    def _copy_prefix(self, cache: Cache) -> Cache:
        for index, (keys, values, *_) in enumerate(self._prefix):
            cache.update(keys, values, index)
        return cache
