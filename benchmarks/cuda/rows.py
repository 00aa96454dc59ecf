"""The rows of the GPU table. Each yields its cases, and adds a workload to profile."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.cuda.session import (
    ADAPTER_WIDTH,
    CudaSession,
    get_peak_bandwidth,
    measure_bandwidth,
    measure_matrix_rate,
    measure_seconds,
)
from benchmarks.tasks import Task
from benchmarks.timing import Case, Comparison, Sampler
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, ScheduledTokens
from overlay_guard.engines.local.self_test import validate_logits
from overlay_guard.engines.local.speculative import NgramDrafter
from overlay_guard.overlays import Adapter, OverlaidModel
from overlay_guard.overlays.base_model import get_decoder_layers
from overlay_guard.overlays.config import DetectorConfig

OURS, GENERATE = "`Guard.local`", "transformers"
_QUESTION = "Explain."
_TOP_P, _TEMPERATURE = 0.9, 0.8
_TRAINING_LENGTHS = {
    "prefix": (45, 65),
    "marked": (100, 300),
    "suffix": (5, 10),
    "target": (10, 150),
}
"""Ranges of tokens. An estimate: the paper gives its sources, but not their lengths."""


@torch.inference_mode()
def check_logits(session: CudaSession) -> Iterator[Case]:
    """Compare a long marked prompt and its decoding steps with the plain model."""
    prompt_length = 40 if session.is_tiny else 1500
    steps = [prompt_length - 20, 20, 1, 1, 1, 1, 16]
    length, runner = sum(steps), session.runner
    token_ids = session.tasks.render(_create_task(session, 2 * length + 100)).token_ids[:length]
    marks = [0] * 10 + [1] * (prompt_length - 10) + [0] * (length - prompt_length)
    table = Random(0).sample(range(100), length // BLOCK_SIZE + 1)
    kv_cache, outputs, start = runner.create_kv_cache(), [], 0
    for count in steps:
        run, rows = ScheduledTokens(table, start, count, start < prompt_length), range(count)
        tokens = slice(start, start := start + count)
        outputs.append(runner(kv_cache, [run], token_ids[tokens], marks[tokens], rows).clone())
    actual = torch.cat(outputs).float()
    expected, unmarked = (
        session.overlaid(torch.tensor([token_ids]), bits, use_cache=False)[0].float()
        for bits in (torch.tensor([marks]), None)
    )
    for name, part in (("Prefill", slice(prompt_length)), ("Graphs", slice(prompt_length, None))):
        error, effect = (
            (other[part] - expected[part]).norm() / expected[part].norm()
            for other in (actual, unmarked)
        )
        agreement = (actual[part].argmax(1) == expected[part].argmax(1)).sum()
        print(
            f"{name}: relative error {error:.4f} (without the adapter, {effect:.4f}); "
            f"equal argmax at {agreement} of {len(actual[part])} positions."
        )
        validate_logits(actual[part][-64:], expected[part][-64:], session.model.dtype)
    yield from ()


def measure_decoding(session: CudaSession) -> Iterator[Case]:
    """A rate is from the difference to a request for one token, so it includes all host work."""
    model, limit_name = session.model, "peak memory bandwidth"
    matrices = [*get_decoder_layers(model).parameters(), model.get_output_embeddings().weight]
    weight_bytes, bandwidth = sum(m.nbytes for m in matrices), get_peak_bandwidth(model.device)
    print(
        f"A step reads {weight_bytes / 1e9:.2f} GB of weights. Peak bandwidth is "
        f"{bandwidth / 1e12:.2f} TB/s; a copy reaches {measure_bandwidth(model.device) / 1e12:.2f}."
    )

    def stream_tokens(task: Task, count: int) -> int:
        messages = session.tasks.add_unique_prefix(task).messages()
        # A random model repeats itself, so prompt lookup would multiply its rate.
        with patch.object(NgramDrafter, "draft", lambda *_: []):
            *_, last = session.guard.stream(messages, max_tokens=count)
        assert last.reply
        return last.reply.usage.completion_tokens

    def generate_tokens(task: Task, count: int) -> int:
        return _generate_batch(session, [session.tasks.render(task).token_ids], count, False)

    def measure_rate(complete: Callable[[int], int], count: int, _: int) -> float:
        start, first_count = time.perf_counter(), complete(1)
        middle, full_count = time.perf_counter(), complete(count)
        return (full_count - first_count) / (time.perf_counter() - middle - (middle - start))

    counts = (4, 16) if session.is_tiny else (100, 20)
    for size in (100,) if session.is_tiny else (200, 2000):
        task = _create_task(session, size)
        samplers: dict[str, Sampler] = {
            OURS: partial(measure_rate, partial(stream_tokens, task), counts[0]),
            GENERATE: partial(measure_rate, partial(generate_tokens, task), counts[1]),
            limit_name: lambda _: bandwidth / weight_bytes,
        }
        comparisons = [Comparison(OURS, [limit_name], 0.75, True)]
        comparisons.append(Comparison(OURS, [GENERATE], 3, True))
        samples = session.measure(samplers, 5 if size < 1000 else 3, 6)
        yield Case(f"Greedy, after {size:,} tokens", "tokens/s", samples, comparisons)
    session.workloads["20 tokens after 200"] = partial(
        stream_tokens, _create_task(session, 200), 2 if session.is_tiny else 20
    )


def measure_first_token(session: CudaSession) -> Iterator[Case]:
    """Includes rendering, the detection head and the spans' scores."""

    def measure_milliseconds(task: Task, _: int) -> float:
        messages = session.tasks.add_unique_prefix(task).messages()
        return 1000 * measure_seconds(partial(session.guard.chat, messages, max_tokens=1))

    unmarked = "nothing marked"
    for size, rounds in ((100, 1),) if session.is_tiny else ((200, 40), (2000, 30), (7000, 8)):
        task = session.tasks.create_task(size, _QUESTION, seed=size, marked_share=0.9)
        prompt = session.tasks.render(task)
        samplers: dict[str, Sampler] = {
            OURS: partial(measure_milliseconds, task),
            unmarked: partial(measure_milliseconds, replace(task, marked=False)),
        }
        name = f"{size:,} tokens, {prompt.marked_tokens / len(prompt.marks):.0%} marked"
        if size <= 2000:
            session.workloads[name] = partial(samplers[OURS], 0)
        samples = session.measure(samplers, rounds, 5)
        yield Case(name, "ms", samples, [Comparison(OURS, [unmarked], 1.02)])


def measure_concurrency(session: CudaSession) -> Iterator[Case]:
    """Completion tokens per second, prefill included, for requests of mixed length."""
    sizes = [round(100 * 6 ** (index / 63)) for index in range(2 if session.is_tiny else 64)]
    tasks = [_create_task(session, size, seed) for seed, size in enumerate(sizes)]
    count = 2 if session.is_tiny else 64

    def run_guard(count: int = count) -> float:
        conversations = [session.tasks.add_unique_prefix(task).messages() for task in tasks]
        start = time.perf_counter()
        replies = session.guard.batch(
            conversations, max_tokens=count, temperature=_TEMPERATURE, top_p=_TOP_P
        )
        return sum(r.usage.completion_tokens for r in replies) / (time.perf_counter() - start)

    def render_prompts() -> list[list[int]]:
        return [session.tasks.render(session.tasks.add_unique_prefix(t)).token_ids for t in tasks]

    def run_static_batch(_: int) -> float:
        prompts, start = render_prompts(), time.perf_counter()
        return _generate_batch(session, prompts, count, True) / (time.perf_counter() - start)

    def run_continuous_batch(_: int) -> float:
        return _run_continuous_batch(session, render_prompts(), count)

    baselines: dict[str, Sampler] = {f"{GENERATE}, static batch": run_static_batch}
    try:
        _run_continuous_batch(session, render_prompts()[:2], 2)
        baselines[f"{GENERATE}, continuous batching"] = run_continuous_batch
    except Exception:  # It needs more of torch and of the device than `generate` does.
        traceback.print_exc()
    session.workloads[f"{len(tasks)} requests of 16 tokens"] = partial(run_guard, min(count, 16))
    yield Case(
        f"{len(tasks)} requests, {sizes[0]} to {sizes[-1]} tokens in, {count} out, top_p={_TOP_P}",
        "tokens/s",
        session.measure({OURS: lambda _: run_guard(), **baselines}, 3, 16),
        [Comparison(OURS, list(baselines), 2, speed_up=True)],
    )


def measure_training(session: CudaSession) -> Iterator[Case]:
    """Counts the frozen model's matrix products only: not attention, the adapter or Muon."""
    # These import accelerate and torch's compiler, which would delay the other rows.
    from benchmarks.training import generate_example
    from overlay_guard.training.config import Recipe
    from overlay_guard.training.optimizers import Optimizers
    from overlay_guard.training.trainer import train_step

    model = session.model
    recipe = Recipe().apply_nx_defaults(model.num_parameters())
    adapter = Adapter.untrained(model, width=ADAPTER_WIDTH, detector=DetectorConfig())
    overlaid = OverlaidModel(model, adapter.requires_grad_())
    optimizers, peak = Optimizers(adapter, recipe), measure_matrix_rate(model.device, model.dtype)
    layer_size = sum(weight.numel() for weight in get_decoder_layers(model).parameters())
    head_size, durations = model.get_output_embeddings().weight.numel(), []

    def measure_teraflops(index: int) -> float:
        random, examples, products = Random(index), [], 0
        for number in range(2 if session.is_tiny else recipe.batch_size):
            example = generate_example(random, _TRAINING_LENGTHS)
            labels = [random.randint(0, 1) if mark else -1 for mark in example.marks]
            teacher = example.prompt_ids if number % 2 else None
            examples.append(replace(example, injection_labels=labels, teacher_prompt_ids=teacher))
            # Tokens from the first mark on have a backward pass, which needs no weight gradients.
            passes = 3 if teacher else 2
            products += layer_size * (passes * (len(example) - 1) - example.marks.index(1))
            products += head_size * passes * len(example.target_ids)
        step = partial(train_step, overlaid, optimizers, examples, index + 1, recipe)
        durations.append(measure_seconds(step))
        return 2 * products / durations[-1] / 1e12

    ours, limit = "`train_step`", "a large matrix product"
    samples = session.measure({ours: measure_teraflops, limit: lambda _: peak / 1e12}, 5, 5)
    seconds = median(durations[1:])
    print(
        f"{seconds:.3f} s a step ({min(durations[1:]):.3f} to {max(durations[1:]):.3f}), so "
        f"{recipe.steps * seconds / 60:.1f} minutes for the default {recipe.steps:,} steps."
    )
    session.workloads["a training step"] = partial(measure_teraflops, 0)
    name = f"Steps of {recipe.batch_size} examples, half with a teacher pass"
    yield Case(name, "TFLOP/s", samples, [Comparison(ours, [limit], 0.5, speed_up=True)])


def _create_task(session: CudaSession, size: int, seed: int = 0) -> Task:
    return session.tasks.create_task(size, _QUESTION, seed)


def _get_sampling_options(is_sampled: bool) -> dict[str, Any]:
    options = {"temperature": _TEMPERATURE, "top_p": _TOP_P, "top_k": 0} if is_sampled else {}
    return {"do_sample": is_sampled, **options}


def _generate_batch(
    session: CudaSession, prompts: Sequence[list[int]], count: int, is_sampled: bool
) -> int:
    """Return the number of tokens that `generate` adds to the padded `prompts`."""
    model: Any = session.model
    rows = [torch.tensor(prompt) for prompt in prompts]
    token_ids, mask = (
        pad_sequence(part, batch_first=True, padding_side="left").to(model.device)
        for part in (rows, [torch.ones_like(row) for row in rows])
    )
    options = {"max_new_tokens": count, "min_new_tokens": count, "use_cache": True}
    options |= _get_sampling_options(is_sampled)
    output = model.generate(token_ids, attention_mask=mask, **options).cpu()
    return int(output.numel() - token_ids.numel())


def _run_continuous_batch(session: CudaSession, prompts: Sequence[list[int]], count: int) -> float:
    """Return the tokens per second of transformers' continuous batching, without its set-up."""
    model: Any = session.model
    with model.continuous_batching_context_manager(
        generation_config=GenerationConfig(eos_token_id=-1, **_get_sampling_options(True)),
        # By default it takes most of the device's memory, and downloads an attention kernel.
        continuous_batching_config=ContinuousBatchingConfig(
            page_size=64, num_blocks=1024, max_batch_tokens=2048, auto_switch_to_flash=False
        ),
        timeout=10,
    ) as manager:
        start = time.perf_counter()
        for prompt in prompts:
            manager.add_request(prompt, max_new_tokens=count)
        token_count = 0
        for _ in prompts:
            if (result := manager.get_result(timeout=20)) is None or result.error:
                raise RuntimeError("transformers' continuous batching failed; its log says why.")
            token_count += len(result.generated_tokens)
        return token_count / (time.perf_counter() - start)


ROWS: dict[str, Callable[[CudaSession], Iterator[Case]]] = {
    "check": check_logits,
    "decoding": measure_decoding,
    "first_token": measure_first_token,
    "training": measure_training,
    "concurrency": measure_concurrency,
}
