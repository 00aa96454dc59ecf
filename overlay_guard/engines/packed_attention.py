"""Attention over several sequences in one row, for training and for bulk greedy decoding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

from overlay_guard.overlays.model import copy_to_device

_IMPLEMENTATION = "overlay_guard_packed"
_MODEL_TYPES = {"granite", "granitemoehybrid", "llama", "mistral", "qwen2", "qwen3", "smollm3"}
_ROW_LENGTH_MULTIPLE = 32
"""oneDNN compiles and retains a kernel for each shape, so rows are padded to few lengths."""
_MAX_UNFUSED_KEYS = 512
"""Unfused attention retains heads x queries x keys scores in each layer, for the backward pass."""


class AttentionState(Protocol):
    """What a forward pass under `use_packed_attention` takes as `attention_state=`."""

    def attend(
        self,
        layer: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """Map inputs [batch, heads, tokens, head_dim] to [batch, tokens, heads, head_dim]."""
        ...


def supports_packing(model: PreTrainedModel) -> bool:
    """Return whether the model's tokens interact through full causal softmax attention alone."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    return (
        config.model_type in _MODEL_TYPES
        and layer_types <= {"attention", "full_attention"}
        and not getattr(config, "sliding_window", None)
    )


@contextmanager
def use_packed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Delegate the model's attention to `attention_state=`. No other thread may run the model."""
    AttentionInterface.register(_IMPLEMENTATION, _delegate_attention)
    previous, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
    try:
        with use_fused_norms(model):
            yield
    finally:
        model.config._attn_implementation = previous


@contextmanager
def use_fused_norms(model: PreTrainedModel) -> Iterator[None]:
    """Run RMS norms as one kernel. transformers' own make six passes, most of them in float32."""
    norms = [
        module
        for module in (model.modules() if model.config.model_type in _MODEL_TYPES else ())
        if type(module).__name__.endswith("RMSNorm") and "forward" not in vars(module)
    ]
    for norm in norms:
        vars(norm)["forward"] = partial(_apply_rms_norm, norm)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]


def _apply_rms_norm(norm: Any, states: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


def to_device(values: Sequence[int] | Sequence[float], device: torch.device) -> torch.Tensor:
    """Copy `values` to `device` without waiting for its queued kernels."""
    return copy_to_device(torch.tensor(values), device)


class PackedRow:
    """The division of one row into sequences, each of which may continue a prefix.

    Args:
        lengths: The token count of each sequence.
        device: The model's device.
        prefix_row: A row that has already run with `retained_tokens` covering the prefixes.
        prefix_ranges: For each sequence, the tokens of `prefix_row` that precede it.
        retained_tokens: How many of the row's first tokens keep their keys and values.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        prefix_row: PackedRow | None = None,
        prefix_ranges: Sequence[range] = (),
        retained_tokens: int = 0,
    ) -> None:
        self.keys_and_values: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
        self._prefix_row, self._retained_tokens = prefix_row, retained_tokens
        self._padding = _ROW_LENGTH_MULTIPLE - sum(lengths) % _ROW_LENGTH_MULTIPLE
        prefixes = [*(prefix_ranges or [range(0)] * len(lengths)), range(0)]
        self._query_lengths: list[int] = []
        self._key_lengths: list[int] = []
        positions: list[int] = []
        key_indices: list[int] = []
        offset = prefix_row._retained_tokens if prefix_row else 0
        for length, prefix in zip([*lengths, self._padding], prefixes, strict=True):
            if length:
                self._query_lengths.append(length)
                self._key_lengths.append(len(prefix) + length)
                key_indices += [
                    *prefix,
                    *range(offset + len(positions), offset + len(positions) + length),
                ]
                positions += range(len(prefix), len(prefix) + length)
        self.position_ids = to_device(positions, device)[None]
        self._key_indices = to_device(key_indices, device)
        self._query_offsets, self._key_offsets = (
            to_device([0, *accumulate(counts)], device).int()
            for counts in (self._query_lengths, self._key_lengths)
        )

    def pad(self, values: Sequence[int], fill: int = 0) -> torch.Tensor:
        """Return one value for each token as a CPU tensor [1, padded length]."""
        return torch.tensor([[*values, *[fill] * self._padding]])

    def attend(
        self,
        layer: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """See `AttentionState`."""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        self.keys_and_values[layer] = (
            key[: self._retained_tokens].detach().clone(),
            value[: self._retained_tokens].detach().clone(),
        )
        if self._prefix_row:
            key, value = (
                torch.cat(pair).index_select(0, self._key_indices)
                for pair in zip(self._prefix_row.keys_and_values[layer], (key, value), strict=True)
            )
        if _supports_flash_attention(query):
            # This kernel aligns the causal mask with the last key, as a prefix requires.
            output: torch.Tensor = torch.ops.aten._flash_attention_forward(
                *(query, key, value, self._query_offsets, self._key_offsets),
                *(max(self._query_lengths), max(self._key_lengths), 0.0, True, False),
                scale=scale,
            )[0]
            return output[None]
        sequences = zip(
            query.split(self._query_lengths),
            key.split(self._key_lengths),
            value.split(self._key_lengths),
            strict=True,
        )
        return torch.cat([_attend_causally(*sequence, scale) for sequence in sequences])[None]


def _supports_flash_attention(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[-1] % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _attend_causally(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    """The queries are the last of the keys. Torch's fused kernel has a slow CPU backward pass."""
    (length, head_count, head_dim), (key_length, group_count, _) = query.shape, key.shape
    if key_length > _MAX_UNFUSED_KEYS:
        # Zero queries for the prefix make the mask square, so that none is built or retained.
        # The keys are repeated because some fused kernels do not accept grouped ones.
        padded = functional.pad(query, (0, 0, 0, 0, key_length - length, 0))
        key, value = (x.repeat_interleave(head_count // group_count, 1) for x in (key, value))
        query, key, value = (x.transpose(0, 1)[None] for x in (padded, key, value))
        fused = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale
        )
        return fused[0].transpose(0, 1)[-length:]
    future = query.new_full((length, key_length), -torch.inf).triu(key_length - length + 1)
    grouped = query.transpose(0, 1).reshape(group_count, -1, head_dim)
    bias = future.repeat(head_count // group_count, 1)
    scores = torch.baddbmm(bias, grouped, key.permute(1, 2, 0), alpha=scale)
    output = scores.softmax(-1) @ value.transpose(0, 1)
    return output.view(head_count, length, head_dim).transpose(0, 1)


def _delegate_attention(
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    attention_state: AttentionState,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return attention_state.attend(layer, query, key, value, scaling), None
