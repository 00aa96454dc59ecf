"""Attention over KV blocks. Each class computes its indices once per step, for all layers.

No slot outside a sequence's own tokens contributes to a result, because it may contain NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, LayerKVCache, ScheduledTokens
from overlay_guard.engines.local.linear import onednn_linear
from overlay_guard.overlays.model import get_padded_size

TILE_SIZE = 128


def should_use_tiles(reference: torch.Tensor, end: int) -> bool:
    """Return whether `attend_in_tiles` is faster for tokens that end at position `end`.

    Without AMX, torch's fused kernel multiplies at a third of oneDNN's speed.
    """
    capabilities = torch.cpu.get_capabilities()
    return (
        reference.is_cpu
        and reference.dtype == torch.bfloat16
        and end > 1.5 * TILE_SIZE
        and bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))
        and torch.backends.mkldnn.is_available()
    )


def get_padded_key_count(count: int) -> int:
    """Round `count` up to one of a few multiples of `TILE_SIZE`."""
    return TILE_SIZE * get_padded_size(-(-count // TILE_SIZE))


def attend_in_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    start: int,
    scale: float,
) -> torch.Tensor:
    """Compute causal attention as plain matrix products over tiles of queries.

    Tensors are [token, head, feature], with keys and values padded to `get_padded_key_count`. The
    first query is at position `start`. Scores are in float32, like the fused kernel's.
    """
    length, key_heads = len(query), key.shape[1]
    padding = -length % (TILE_SIZE // 2)
    query = functional.pad(query.float() * scale, (0, 0, 0, 0, 0, padding))
    query = query.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()
    key, value = key.transpose(0, 1).contiguous().float(), value.transpose(0, 1).contiguous()
    output = value.new_empty(*query.shape[:3], value.shape[2])
    for first in range(0, length, TILE_SIZE):
        last = min(first + TILE_SIZE, length)
        key_positions, rows = get_padded_key_count(start + last), slice(first, first + TILE_SIZE)
        diagonal_mask = mask[first:last, None, start + first : key_positions].float()
        for head in range(key_heads):
            scores = onednn_linear(query[head, rows], key[head, :key_positions], None)
            scores[: last - first, :, start + first :].add_(diagonal_mask)
            weights = torch.softmax(scores, -1, out=scores).to(value.dtype)
            torch.matmul(weights, value[head, :key_positions], out=output[head, rows])
    return output.transpose(0, 1)[:length].flatten(1, 2)


Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps query, key, value [batch, head, token, feature] and mask to [batch, token, head, ...]."""


class GatherAttention:
    """Gathers the keys and values of equally long `runs`, and applies a dense kernel."""

    def __init__(
        self, runs: Sequence[ScheduledTokens], window: int | None, reference: torch.Tensor
    ) -> None:
        self._length, starts = runs[0].length, np.array([[run.start] for run in runs])
        window_starts = _get_window_starts(starts, window)
        ends = starts + self._length
        width, self._start = int((ends - window_starts).max()), runs[0].start
        self._is_tiled = len(runs) == 1 and window is None and should_use_tiles(reference, width)
        key_positions = window_starts + np.arange(
            get_padded_key_count(width) if self._is_tiled else width
        )
        read_positions = np.minimum(key_positions, ends - 1)
        block_ids = np.take_along_axis(
            _stack_block_tables(runs), read_positions // BLOCK_SIZE, axis=1
        )
        self._slots = (
            to_device(block_ids, reference),
            to_device(read_positions % BLOCK_SIZE, reference),
        )
        query_positions = (starts + np.arange(self._length))[:, None, :, None]
        keys = to_device(key_positions[:, None, None], reference)
        is_masked = keys > to_device(query_positions, reference)
        if window:
            is_masked |= keys < to_device(_get_window_starts(query_positions, window), reference)
        self._mask = reference.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
        self._is_causal = not starts.any() and (window is None or window >= self._length)

    def __call__(
        self, query: torch.Tensor, layer_cache: LayerKVCache, scale: float, kernel: Kernel | None
    ) -> torch.Tensor:
        key, value = layer_cache.keys[self._slots], layer_cache.values[self._slots]
        if self._is_tiled and not kernel:
            return attend_in_tiles(query, key[0], value[0], self._mask[0, 0], self._start, scale)
        query = query.unflatten(0, (-1, self._length))
        query, key, value = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
        if kernel:
            return kernel(query, key, value, self._mask).flatten(0, 1)
        if self._length == 1:  # Treat the heads of a group as tokens of its key head.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
            output = functional.scaled_dot_product_attention(
                grouped, key, value, self._mask, scale=scale
            )
            return output.flatten(1, 2)
        if not (key.is_cpu or self._is_causal):  # CUDA has no efficient masked GQA kernel.
            groups = query.shape[1] // key.shape[1]
            key, value = (x.repeat_interleave(groups, dim=1) for x in (key, value))
        mask = None if self._is_causal else self._mask
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=self._is_causal, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).flatten(0, 1)


class TableAttention:
    """Attends in place on a CPU, for a few tokens from each of any number of sequences.

    Both products of attention are weighted sums of rows of a table, which is what `embedding_bag`
    computes. A block's scores are the sum of its transposed keys' rows, weighted by the query; the
    result is the sum of the values, weighted by the softmax.
    """

    def __init__(
        self,
        runs: Sequence[ScheduledTokens],
        window: int | None,
        num_heads: int,
        layer_cache: LayerKVCache,
    ) -> None:
        key_heads, size = layer_cache.keys.shape[2:]
        table = np.repeat(_stack_block_tables(runs), [run.length for run in runs], axis=0)
        query_positions = np.concatenate([np.arange(r.start, r.start + r.length) for r in runs])[
            :, None
        ]
        window_starts = _get_window_starts(query_positions, window)
        block_indices = window_starts // BLOCK_SIZE + np.arange(
            (query_positions // BLOCK_SIZE - window_starts // BLOCK_SIZE).max() + 1
        )
        table = np.take_along_axis(
            table, np.minimum(block_indices, query_positions // BLOCK_SIZE), axis=1
        )
        key_positions = block_indices[..., None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        is_later = key_positions > query_positions[..., None]
        is_masked = (is_later | (key_positions < window_starts[..., None]))[:, None].repeat(
            num_heads, axis=1
        )
        self._masked_indices = torch.from_numpy(np.flatnonzero(is_masked))

        # All layers reuse these buffers: creating a tensor or view costs as much as filling it.
        scores = torch.empty(is_masked.shape, dtype=torch.float32)
        self._scores, self._all_scores = scores.flatten(2), scores.flatten()
        self._scores_by_block = scores.transpose(1, 2)
        self._weights = layer_cache.values.new_empty(self._scores_by_block.shape)

        # One bag per token, block and head, in that order, so that memory is read sequentially.
        # Those beyond the end of a shorter sequence stay empty.
        is_used = block_indices <= query_positions // BLOCK_SIZE
        self._used_indices = None if is_used.all() else torch.from_numpy(np.flatnonzero(is_used))
        self._query_indices = torch.from_numpy(is_used.nonzero()[0])
        key_head = np.arange(num_heads) // (num_heads // key_heads)
        head_indices = (table[is_used][:, None] * key_heads + key_head).astype(np.int32)[..., None]
        # An unwritten slot is replaced by its block's first slot, with a weight of zero.
        slots = np.where(is_later[is_used], 0, np.arange(BLOCK_SIZE)).astype(np.int32)[:, None]
        self._key_rows = torch.from_numpy(
            (head_indices * size + np.arange(size, dtype=np.int32)).ravel()
        )
        self._value_rows = torch.from_numpy((head_indices * BLOCK_SIZE + slots).ravel())
        ends = torch.from_numpy(np.append(0, is_used.repeat(num_heads).cumsum())).int()
        self._key_bags, self._value_bags = ends * size, ends * BLOCK_SIZE

    def __call__(
        self, query: torch.Tensor, layer_cache: LayerKVCache, scale: float, kernel: None
    ) -> torch.Tensor:
        query = (query if scale == 1 else query.float() * scale).to(layer_cache.keys.dtype)
        query = query.index_select(0, self._query_indices)
        scores = _compute_weighted_sums(layer_cache.key_rows, self._key_rows, self._key_bags, query)
        self._scores_by_block.copy_(scores.view_as(self._weights))
        self._all_scores.index_fill_(0, self._masked_indices, -torch.inf)
        torch.softmax(self._scores, 2, out=self._scores)
        weights = self._weights.copy_(self._scores_by_block)
        if self._used_indices is not None:
            weights = weights.flatten(0, 1).index_select(0, self._used_indices)
        output = _compute_weighted_sums(
            layer_cache.value_rows, self._value_rows, self._value_bags, weights
        )
        return output.view(*self._weights.shape[:3], -1).sum(1)


def to_device(array: NDArray[np.generic], reference: torch.Tensor) -> torch.Tensor:
    """Copy `array` to the device of `reference` without blocking."""
    return torch.from_numpy(array).to(reference.device, non_blocking=True)


def _compute_weighted_sums(
    table: torch.Tensor, rows: torch.Tensor, bags: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return torch.embedding_bag(table, rows, bags, False, 0, False, weights.view(-1), True)[0]


def _get_window_starts(positions: NDArray[np.int64], window: int | None) -> NDArray[np.int64]:
    return np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)


def _stack_block_tables(runs: Sequence[ScheduledTokens]) -> NDArray[np.int64]:
    table = np.zeros((len(runs), max(len(run.block_table) for run in runs)), dtype=np.int64)
    for row, run in zip(table, runs, strict=True):
        row[: len(run.block_table)] = run.block_table
    return table
