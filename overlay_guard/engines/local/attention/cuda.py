# Triton has no type information, and reads a kernel's annotations as its own types.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Paged attention on a GPU: a prefill kernel, and split-KV decoding that a CUDA graph can replay.

The kernels read everything that changes between steps from `StepInputs`, the address of each
layer's keys and values included. The KV cache can therefore grow or be replaced under a graph.
"""

import math

import torch
import triton
import triton.language as tl

from overlay_guard.engines.local.cuda_inputs import StepInputs
from overlay_guard.engines.local.cuda_kernels import (
    get_launch_options,
    round_up_to_tile,
    wait_for_inputs,
)
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE
from overlay_guard.engines.local.layer_weights import LayerWeights

_PREFILL_ROWS, _PREFILL_WARPS = 64, 4
"""The queries of one prefill program: consecutive tokens, for all heads that share a key head."""
_KEYS, _STAGES = 64, 3
_DECODE_PROGRAMS, _MAX_SPLITS = 1024, 32
"""Decoding splits each sequence's keys until it has this many programs, to occupy the GPU."""
_NO_WINDOW = 2**30
_LOWEST_SCORE = tl.constexpr(-1e30)
"""Finite, so that a split without keys gets the weight 0 and not NaN."""


@triton.jit
def _get_layer_cache(cache_addresses, layer_index, DTYPE: tl.constexpr):
    return tl.multiple_of(tl.load(cache_addresses + layer_index).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _transform_heads(
    source, destination, gains, cosines, sines, row, epsilon,
    COUNT: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """Copy `COUNT` heads. They are normed if there are `gains`, and rotated if there are angles."""
    half: tl.constexpr = HEAD_SIZE // 2
    heads, features = tl.arange(0, HEADS)[:, None], tl.arange(0, FEATURES // 2)[None, :]
    offsets, is_valid = heads * HEAD_SIZE + features, (heads < COUNT) & (features < half)
    first = tl.load(source + offsets, is_valid, 0.0).to(tl.float32)
    second = tl.load(source + offsets + half, is_valid, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_SIZE + epsilon)[:, None]
        first *= scale * tl.load(gains + features, features < half, 0.0).to(tl.float32)
        second *= scale * tl.load(gains + half + features, features < half, 0.0).to(tl.float32)
    if cosines is not None:
        cos = tl.load(cosines + row * HEAD_SIZE + features, features < half, 0.0).to(tl.float32)
        sin = tl.load(sines + row * HEAD_SIZE + features, features < half, 0.0).to(tl.float32)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(destination + offsets, first, is_valid)
    tl.store(destination + offsets + half, second, is_valid)


@triton.jit(do_not_specialize=["layer_index"])
def _rotate_and_cache_kernel(
    qkv, slots, cache_addresses, query_gains, key_gains, cosines, sines, layer_index, epsilon,
    NUM_HEADS: tl.constexpr, NUM_KEY_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr, HEADS: tl.constexpr, STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    """Rotate one token's queries in place, or cache its rotated keys, or cache its values."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_size: tl.constexpr = NUM_KEY_HEADS * HEAD_SIZE
    queries = qkv + row * (NUM_HEADS * HEAD_SIZE + 2 * key_size)
    keys = queries + NUM_HEADS * HEAD_SIZE
    wait_for_inputs(STARTS_EARLY)
    slot = tl.load(slots + row)
    cached = _get_layer_cache(cache_addresses, layer_index, qkv.dtype.element_ty)
    cached += slot * 2 * key_size
    if slot < 0:  # Padding.
        return
    if part == 0:
        _transform_heads(
            queries, queries, query_gains, cosines, sines, row, epsilon,
            NUM_HEADS, HEADS, HEAD_SIZE, FEATURES,
        )  # fmt: skip
    elif part == 1:
        _transform_heads(
            keys, cached, key_gains, cosines, sines, row, epsilon,
            NUM_KEY_HEADS, HEADS, HEAD_SIZE, FEATURES,
        )  # fmt: skip
    else:
        _transform_heads(
            keys + key_size, cached + key_size, None, None, None, row, epsilon,
            NUM_KEY_HEADS, HEADS, HEAD_SIZE, FEATURES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["layer_index", "window"])
def _attend_kernel(
    qkv, tiles, block_tables, cache_addresses, output, log_sums, layer_index, window, scale,
    NUM_HEADS: tl.constexpr, NUM_KEY_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    """Attend from one tile of queries to one key head, over one split of its keys."""
    group_size: tl.constexpr = NUM_HEADS // NUM_KEY_HEADS
    key_size: tl.constexpr = NUM_KEY_HEADS * HEAD_SIZE
    key_head, split, split_count = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tile = tiles + (tl.num_programs(1) - 1 - tl.program_id(1)) * 4  # The longest start first.
    wait_for_inputs(STARTS_EARLY)
    first_row, token_count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    first_position, block_table = tl.load(tile + 2).to(tl.int32), block_tables + tl.load(tile + 3)
    cache = _get_layer_cache(cache_addresses, layer_index, qkv.dtype.element_ty)

    tokens, features = tl.arange(0, ROWS) // group_size, tl.arange(0, FEATURES)[None, :]
    rows, heads = first_row + tokens, key_head * group_size + tl.arange(0, ROWS) % group_size
    is_query = (tokens < token_count)[:, None] & (features < HEAD_SIZE)
    query_offsets = rows * (NUM_HEADS * HEAD_SIZE + 2 * key_size) + heads * HEAD_SIZE
    query = tl.load(qkv + query_offsets[:, None] + features, is_query, 0.0)

    start, end = tl.maximum(first_position + 1 - window, 0), first_position + token_count
    split_size = tl.cdiv(end - start, split_count * KEYS) * KEYS
    start += split * split_size
    end = tl.minimum(end, start + split_size)
    maximum, total = tl.full((ROWS,), _LOWEST_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, FEATURES), tl.float32)
    for first_key in range(start, end, KEYS):
        positions = first_key + tl.arange(0, KEYS)
        block_ids = tl.load(block_table + positions // BLOCK_SIZE, positions < end, 0)
        slots = block_ids * BLOCK_SIZE + positions % BLOCK_SIZE
        pointers = cache + (slots * 2 * key_size + key_head * HEAD_SIZE)[:, None] + features
        is_key = (positions < end)[:, None] & (features < HEAD_SIZE)
        keys, values = tl.load(pointers, is_key, 0.0), tl.load(pointers + key_size, is_key, 0.0)
        distances = (first_position + tokens)[:, None] - positions[None, :]
        is_visible = (distances >= 0) & (distances < window)
        scores = tl.where(is_visible, tl.dot(query, tl.trans(keys)) * scale, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        total, maximum = total * decay + tl.sum(weights, 1), new_maximum
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
    total = tl.where(total == 0, 1.0, total)
    indices = (rows * NUM_HEADS + heads) * split_count + split
    tl.store(output + indices[:, None] * HEAD_SIZE + features, weighted / total[:, None], is_query)
    if log_sums is not None:
        tl.store(log_sums + indices, maximum + tl.log2(total), tokens < token_count)


@triton.jit(do_not_specialize=["split_count"])
def _merge_splits_kernel(
    partial_outputs, log_sums, output, split_count,
    HEAD_SIZE: tl.constexpr, FEATURES: tl.constexpr, SPLITS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    index, splits = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    indices, features = index * split_count + splits, tl.arange(0, FEATURES)
    is_valid = (splits < split_count) & (features[None, :] < HEAD_SIZE)
    wait_for_inputs(STARTS_EARLY)
    logs = tl.load(log_sums + indices, splits < split_count, -float("inf"))
    parts = tl.load(partial_outputs + indices * HEAD_SIZE + features[None, :], is_valid, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(weights * parts, 0) / tl.sum(weights)
    tl.store(output + index * HEAD_SIZE + features, merged, features < HEAD_SIZE)


class CudaAttention:
    """The attention of one decoder layer.

    Args:
        layer: The layer's description.
        index: The layer's index.
        window: The size of its sliding window, or `None` for full attention.
    """

    def __init__(self, layer: LayerWeights, index: int, window: int | None) -> None:
        self._layer, self._index, self._window = layer, index, window or _NO_WINDOW
        self._feature_sizes = (layer.head_size, round_up_to_tile(layer.head_size))
        self._sizes = (layer.num_heads, layer.num_key_heads, *self._feature_sizes)
        group_size = layer.num_heads // layer.num_key_heads
        self._decode_rows = round_up_to_tile(group_size)
        self._prefill_rows = max(_PREFILL_ROWS, self._decode_rows)
        self.tile_tokens = self._prefill_rows // group_size
        """The most tokens in one tile of `StepInputs`, outside decoding."""
        norms = layer.head_norms
        self._gains = (norms[0].weight, norms[1].weight) if norms else (None, None)
        self._epsilon = norms[0].epsilon if norms else 0.0
        self._options = get_launch_options(layer.output.weight.device)

    def __call__(
        self,
        qkv: torch.Tensor,
        inputs: StepInputs,
        angles: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor:
        """Cache the keys and values in `qkv`, and return the output [tokens, heads * features].

        Args:
            qkv: Each token's concatenated queries, keys and values. The queries are overwritten.
            inputs: The step.
            angles: The contiguous cosines and sines [tokens, features] of the rotary embedding.
        """
        layer, row_count = self._layer, qkv.shape[0]
        _rotate_and_cache_kernel[(row_count, 3)](
            *(qkv, inputs.slots, inputs.cache_addresses, *self._gains),
            *(angles if angles and layer.uses_rope else (None, None)),
            *(self._index, self._epsilon, *self._sizes, round_up_to_tile(layer.num_heads)),
            **self._options,
        )
        output = qkv.new_empty(row_count, layer.num_heads * layer.head_size)
        if not inputs.is_decoding:
            self._launch_attention(qkv, inputs, output, None, self._prefill_rows, _PREFILL_WARPS)
            return output
        split_count = min(max(_DECODE_PROGRAMS // row_count // layer.num_key_heads, 1), _MAX_SPLITS)
        log_sums = qkv.new_empty(row_count * layer.num_heads, split_count, dtype=torch.float32)
        partial_outputs = log_sums.new_empty(*log_sums.shape, layer.head_size)
        self._launch_attention(qkv, inputs, partial_outputs, log_sums, self._decode_rows, 4)
        _merge_splits_kernel[(log_sums.shape[0],)](
            *(partial_outputs, log_sums, output, split_count, *self._feature_sizes, _MAX_SPLITS),
            **self._options,
        )
        return output

    def _launch_attention(
        self,
        qkv: torch.Tensor,
        inputs: StepInputs,
        output: torch.Tensor,
        log_sums: torch.Tensor | None,
        rows: int,
        num_warps: int,
    ) -> None:
        split_count = 1 if log_sums is None else log_sums.shape[1]
        _attend_kernel[(self._layer.num_key_heads, inputs.tiles.shape[0] // 4, split_count)](
            *(qkv, inputs.tiles, inputs.block_tables, inputs.cache_addresses, output, log_sums),
            *(self._index, self._window, self._layer.attention_scale / math.log(2)),
            *(*self._sizes, rows, _KEYS, BLOCK_SIZE),
            num_warps=num_warps,
            num_stages=_STAGES,
            **self._options,
        )
