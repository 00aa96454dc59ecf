"""The attention state of one forward pass over the concatenated tokens of many sequences."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from overlay_guard.engines.local.attention.cpu import (
    GatherAttention,
    Kernel,
    TableAttention,
    to_device,
)
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, KVCache, LayerKVCache, ScheduledTokens
from overlay_guard.overlays.model import get_padded_size

MAX_IN_PLACE_TOKENS = 16
"""Up to this many new tokens of a sequence use `TableAttention`, not `GatherAttention`."""
_LENGTH_BUCKET = 512

_Segment = tuple[int, Callable[..., torch.Tensor]]
"""A number of consecutive tokens, and the attention function that serves them."""


class AttentionMetadata:
    """The positions, cache slots and attention plans of one step.

    Args:
        kv_cache: Receives the new keys and values.
        runs: The scheduled tokens of each sequence, in input order.
        windows: Each layer's sliding window size, or `None` for full attention.
        reference: Any tensor with the model's device and dtype.
    """

    def __init__(
        self,
        kv_cache: KVCache,
        runs: Sequence[ScheduledTokens],
        windows: Sequence[int | None],
        reference: torch.Tensor,
    ) -> None:
        self._kv_cache, self._runs, self._sliding_windows, self._reference = (
            kv_cache,
            runs,
            windows,
            reference,
        )
        slots = [(r.block_table, p) for r in runs for p in range(r.start, r.start + r.length)]
        positions = np.array([position for _, position in slots])
        block_ids = np.array([table[position // BLOCK_SIZE] for table, position in slots])
        self._size = len(slots)
        has_prompt = any(run.is_prompt for run in runs)
        # oneDNN sums a single row in another order, and prompts must round equally in every step.
        rows = get_padded_size(max(self._size, 2) if has_prompt else self._size)
        self.padding = rows - self._size if reference.is_cpu else 0
        """The number of rows after the scheduled tokens. They are neither attended nor cached."""
        self.is_overhead_bound = reference.is_cpu and self._size <= 4 and not has_prompt
        """Whether dispatch overhead dominates, and no prompt needs reproducible rounding."""
        self.positions = to_device(np.pad(positions, (0, self.padding)), reference)
        self._slots = (
            to_device(block_ids, reference),
            to_device(positions % BLOCK_SIZE, reference),
        )
        self._num_blocks = int(block_ids.max()) + 1
        self._plans: dict[object, list[_Segment]] = {}
        self.attended_layers: list[int] = []
        """The indices of the layers that have called `attend`."""
        self.rotary_factors: Any = None
        """Computed by the first fused layer, and reused by the others."""

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        kernel: Kernel | None = None,
    ) -> torch.Tensor:
        """Cache `key` and `value`, and attend. All tensors are [token, head, feature]."""
        self.attended_layers.append(layer)
        if self.padding:
            query, key, value = query[: self._size], key[: self._size], value[: self._size]
        layer_cache = self._kv_cache.get_layer(layer, self._num_blocks, key, value)
        layer_cache.keys.index_put_(self._slots, key)
        layer_cache.values.index_put_(self._slots, value)
        window = self._sliding_windows[layer]
        kind = (window, query.shape, key.shape, key.dtype, kernel is None)
        if (segments := self._plans.get(kind)) is None:
            in_place = query.is_cpu and kernel is None
            segments = self._plans[kind] = self._create_plan(
                window, query.shape[1], layer_cache, in_place
            )
        if len(segments) == 1 and not self.padding:
            return segments[0][1](query, layer_cache, scale, kernel)
        queries = zip(segments, query.split([size for size, _ in segments]), strict=True)
        outputs = [attend(rows, layer_cache, scale, kernel) for (_, attend), rows in queries]
        return torch.cat([*outputs, value.new_zeros(self.padding, *outputs[0].shape[1:])])

    def _create_plan(
        self, window: int | None, num_heads: int, layer_cache: LayerKVCache, in_place: bool
    ) -> list[_Segment]:
        def kind(run: ScheduledTokens) -> tuple[int, int]:
            # A group is padded to its longest context, so its members must have similar lengths.
            size = (run.start // _LENGTH_BUCKET).bit_length()
            if not in_place:
                return run.length, size
            return (0, size) if run.length <= MAX_IN_PLACE_TOKENS else (run.length, id(run))

        segments: list[_Segment] = []
        for (gathered, _), group in groupby(self._runs, kind):
            runs = list(group)
            attention = (
                GatherAttention(runs, window, self._reference)
                if gathered
                else TableAttention(runs, window, num_heads, layer_cache)
            )
            segments.append((sum(run.length for run in runs), attention))
        return segments
