"""Compares a batcher with the plain model on prefill, a cached prefix, drafts and decoding."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from random import Random
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from overlay_guard.engines.loading import has_emulated_dtype
from overlay_guard.engines.local.interfaces import Batcher
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE
from overlay_guard.engines.local.sequence import Event, SequenceState
from overlay_guard.errors import ModelError
from overlay_guard.generation.state import GenerationState
from overlay_guard.overlays import OverlaidModel
from overlay_guard.rendering import Rendered
from overlay_guard.request import Options

_COMPLETION_TOKENS = 8
_MAX_STEPS = 64
_CONVERTED_ROWS = 1024


class _Float32LinearMode(TorchFunctionMode):
    """Computes linear layers in float32, which is several times faster than emulated bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_float32_linear if func is functional.linear else func)(*args, **kwargs or {})


def _apply_float32_linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Convert `_CONVERTED_ROWS` rows of `weight` at a time, so that there is no whole copy."""
    states = input.float()
    output = torch.cat([states @ rows.float().T for rows in weight.split(_CONVERTED_ROWS)], -1)
    return (output if bias is None else output + bias).to(input.dtype)


class _ScriptedGeneration(GenerationState):
    """Generates fixed `token_ids`, and records the logits that it receives."""

    def __init__(self, prompt: Rendered, token_ids: Sequence[int]) -> None:
        parser: Any = None  # Only `append_token` uses it.
        super().__init__(prompt, Options(), len(token_ids), (), parser, None, {}, None)
        self.logits: dict[int, torch.Tensor] = {}

        def force_token(position: int, logits: torch.Tensor) -> torch.Tensor:
            self.logits[position] = logits.to("cpu", copy=True)
            return torch.arange(len(logits), device=logits.device).eq(token_ids[position]).float()

        self.logits_processor = force_token

    def append_token(self, token_id: int, logprobs: Mapping[int, float] | None = None) -> None:
        self._num_tokens += 1
        if self._num_tokens == self.max_tokens:
            self.finish_reason = "length"


@torch.inference_mode()
def run_self_test(batcher: Batcher, overlaid: OverlaidModel, context_window: int) -> None:
    """Validate that the logits of `batcher` equal those of `overlaid`, to within rounding.

    Raises:
        ModelError: If they differ, or a prefix is reused under different marks.
    """
    length = min(BLOCK_SIZE + BLOCK_SIZE // 2, context_window - _COMPLETION_TOKENS)
    prompt = Random(0).choices(range(40, 200), k=length)
    # The completion starts by quoting the prompt, so one draft is accepted and one is rejected.
    completion = [*prompt[: _COMPLETION_TOKENS // 2], *prompt[-_COMPLETION_TOKENS // 2 :]]
    first, unmarked, repeated = (
        _ScriptedGeneration(Rendered("", prompt, [0] + [mark] * (length - 1), [], ()), completion)
        for mark in (1, 0, 1)
    )
    try:
        _run_to_completion(batcher, [first])
        _run_to_completion(batcher, [unmarked, repeated])
    finally:
        batcher.clear()
    if unmarked.cached_tokens:
        raise ModelError("a cached prefix was reused under other marks")
    for generations in ([first, repeated], [unmarked]):
        marks = torch.tensor([generations[0].prompt.marks + [0] * len(completion)])
        with _Float32LinearMode() if has_emulated_dtype(overlaid.model) else nullcontext():
            logits = overlaid(torch.tensor([prompt + completion]), marks, use_cache=False)
        expected = logits[0, length - 1 : -1]
        for generation in generations:
            actual = torch.stack([*generation.logits.values()])
            validate_logits(actual, expected, overlaid.model.dtype)


def validate_logits(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """Raise `ModelError` if the logits, [row, token id], differ by more than `dtype` rounds."""
    # In bfloat16, rounding alone gives the default model 0.07, and a fault gives about 1.
    tolerance = 0.01 if dtype == torch.float32 else 0.25
    actual, expected = actual.to("cpu", torch.float32), expected.to("cpu", torch.float32)
    # A constant offset in a row does not affect sampling, so compare deviations.
    error = ((actual - expected).std(1) / expected.std(1)).mean()
    if not error < tolerance:
        raise ModelError(f"its logits are off by {error:.0%}")


def _run_to_completion(batcher: Batcher, generations: Sequence[GenerationState]) -> None:
    events: list[Event] = []
    for generation in generations:
        batcher.add(SequenceState(generation, b"", events.append, is_streaming=False))
    for _ in range(_MAX_STEPS):
        batcher.step()
        for event in events:
            if isinstance(event, BaseException):
                raise event
        if len(events) == len(generations):
            return
    raise ModelError("a request never finished")
