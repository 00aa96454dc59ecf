"""A whole forward pass as one parallel region."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from overlay_guard.engines.local.cpu_kernels.attention import (
    ATTENTION,
    attend_tile,
    get_key_offset,
)
from overlay_guard.engines.local.cpu_kernels.matrix import MATRIX, multiply_matrix, read_column
from overlay_guard.engines.local.cpu_kernels.parallel import (
    compile_parallel,
    create_record_dtype,
    get_thread_index,
    kernel,
)
from overlay_guard.engines.local.cpu_kernels.simd import (
    LANES,
    broadcast,
    define_pointer_cast,
    exp,
    get_floats,
    get_integers,
    get_words,
    load,
    multiply_add,
    reduce_sum,
    store,
    store_half,
)
from overlay_guard.engines.local.cpu_kernels.tasks import claim_tasks, create_worker
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE

NORM = create_record_dtype("weight", "epsilon")
"""`weight` is the address of float32 gains, or 0 if the layer has no such norm."""
LAYER = create_record_dtype(
    "uses_rope activation_offset",
    "attention_scale residual_multiplier",
    attention=ATTENTION,
    **dict.fromkeys(("input_norm", "query_norm", "key_norm", "post_attention_norm"), NORM),
    **dict.fromkeys(("qkv", "output", "gate_up", "down", "delta_in", "delta_out"), MATRIX),
)
"""`delta_in` and `delta_out` are a `code_free` adapter's matrices, or have no panels."""
ROW = create_record_dtype("token_id mark position block_table")
"""One token. `block_table` is the address of the addresses of its sequence's blocks."""
STEP = create_record_dtype(
    "counters layers layer_count first_stage end_stage rows row_count output_count tile_starts "
    "tile_count output_tile_count cos sin hidden inputs outputs queries query_stride logits "
    "scratch scratch_stride applies_delta activations activation_stride",
    "embedding_multiplier",
    embedding=MATRIX,
    delta_norm=NORM,
    final_norm=NORM,
    head=MATRIX,
)
"""Stage 0 is the embedding, and stage `i + 1` is layer `i`; the last layer includes the head.

The first `output_count` rows, in the first `output_tile_count` tiles, need logits. For the others,
the last layer only caches keys and values. `activations` receives the detection head's input,
unless it is 0.
"""

_MAX_CLAIMED_ROWS = 64

_get_layer = define_pointer_cast(numba.from_dtype(LAYER))
_get_row = define_pointer_cast(numba.from_dtype(ROW))


@cache
def compile_decoder() -> Callable[[NDArray[np.void], int], None]:
    """Return a function of a `STEP` and a thread count, which runs the step's stages."""

    def run_stages(step: Any) -> None:
        scratch = step.scratch + get_thread_index() * step.scratch_stride
        worker = create_worker(step.counters, scratch)
        for stage in range(step.first_stage, step.end_stage):
            if stage == 0:
                _embed_tokens(step, worker)
            else:
                _run_layer(
                    step, _get_layer(step.layers, stage - 1), stage == step.layer_count, worker
                )

    return compile_parallel(run_stages, STEP)


@kernel
def _embed_tokens(step: Any, worker: Any) -> None:
    while claim_tasks(worker, step.row_count, _MAX_CLAIMED_ROWS):
        for row in range(worker.first, worker.end):
            hidden = get_floats(step.hidden, row * step.embedding.depth)
            read_column(step.embedding, _get_row(step.rows, row).token_id, hidden, worker.scratch)
            for index in range(0, step.embedding.depth, LANES):
                store(hidden, index, load(hidden, index) * broadcast(step.embedding_multiplier))


@kernel
def _run_layer(step: Any, layer: Any, is_last: bool, worker: Any) -> None:
    if step.applies_delta and layer.delta_in.panels:
        _apply_delta(step, layer, worker)
    _normalize_rows(step, layer.input_norm, step.row_count, worker)
    multiply_matrix(layer.qkv, step.inputs, step.outputs, step.row_count, worker)
    _store_heads(step, layer, worker)
    row_count = step.output_count if is_last else step.row_count
    if row_count == 0:
        return
    _compute_attention(step, layer, step.output_tile_count if is_last else step.tile_count, worker)
    multiply_matrix(layer.output, step.inputs, step.outputs, row_count, worker)
    _add_residual(step, layer.output, layer.residual_multiplier, row_count, worker)
    _normalize_rows(step, layer.post_attention_norm, row_count, worker)
    multiply_matrix(layer.gate_up, step.inputs, step.outputs, row_count, worker)
    _apply_gate(step, layer.gate_up, layer.down, row_count, worker)
    multiply_matrix(layer.down, step.inputs, step.outputs, row_count, worker)
    _add_residual(step, layer.down, layer.residual_multiplier, row_count, worker)
    if is_last:
        _normalize_rows(step, step.final_norm, row_count, worker)
        multiply_matrix(step.head, step.inputs, step.logits, row_count, worker)


@kernel
def _apply_delta(step: Any, layer: Any, worker: Any) -> None:
    """Add `GatedMLP`'s residual delta to the marked rows, and exactly 0 to the others."""
    _normalize_rows(step, step.delta_norm, step.row_count, worker)
    multiply_matrix(layer.delta_in, step.inputs, step.outputs, step.row_count, worker)
    _apply_gate(step, layer.delta_in, layer.delta_out, step.row_count, worker)
    while claim_tasks(worker, step.row_count, _MAX_CLAIMED_ROWS):
        for row in range(worker.first, worker.end):
            gated = get_floats(step.inputs, row * layer.delta_out.input_stride)
            copy = get_floats(
                step.activations, row * step.activation_stride + layer.activation_offset
            )
            for index in range(0, layer.delta_out.depth, LANES):
                if not _get_row(step.rows, row).mark:
                    store(gated, index, broadcast(0))
                if step.activations:
                    store(copy, index, load(gated, index))
    multiply_matrix(layer.delta_out, step.inputs, step.outputs, step.row_count, worker)
    _add_residual(step, layer.delta_out, 1.0, step.row_count, worker)


@kernel
def _normalize_vector(source: Any, target: Any, size: int, norm: Any) -> None:
    squares = broadcast(0)
    for index in range(0, size, LANES):
        squares = multiply_add(load(source, index), load(source, index), squares)
    scale = broadcast(1 / np.sqrt(reduce_sum(squares) / size + norm.epsilon))
    for index in range(0, size, LANES):
        store(target, index, load(source, index) * scale * load(get_floats(norm.weight, 0), index))


@kernel
def _normalize_rows(step: Any, norm: Any, row_count: int, worker: Any) -> None:
    size = step.head.depth
    while claim_tasks(worker, row_count, _MAX_CLAIMED_ROWS):
        for row in range(worker.first, worker.end):
            target = get_floats(step.inputs, row * step.head.input_stride)
            _normalize_vector(get_floats(step.hidden, row * size), target, size, norm)


@kernel
def _add_residual(step: Any, matrix: Any, multiplier: float, row_count: int, worker: Any) -> None:
    while claim_tasks(worker, row_count, _MAX_CLAIMED_ROWS):
        for row in range(worker.first, worker.end):
            hidden = get_floats(step.hidden, row * step.head.depth)
            update = get_floats(step.outputs, row * matrix.output_stride)
            for index in range(0, step.head.depth, LANES):
                total = multiply_add(
                    load(update, index), broadcast(multiplier), load(hidden, index)
                )
                store(hidden, index, total)


@kernel
def _apply_gate(step: Any, gate_up: Any, down: Any, row_count: int, worker: Any) -> None:
    size = down.depth
    while claim_tasks(worker, row_count, _MAX_CLAIMED_ROWS):
        for row in range(worker.first, worker.end):
            source = get_floats(step.outputs, row * gate_up.output_stride)
            target = get_floats(step.inputs, row * down.input_stride)
            for index in range(0, size, LANES):
                gate = load(source, index)
                activation = gate / (broadcast(1) + exp(broadcast(0) - gate))
                store(target, index, activation * load(source, size + index))


@kernel
def _store_heads(step: Any, layer: Any, worker: Any) -> None:
    """Normalize and rotate the heads in `outputs`, and move them to `queries` and the KV cache."""
    attention = layer.attention
    size, key_head_count, group_size = (
        attention.head_size,
        attention.key_head_count,
        attention.group_size,
    )
    head_count = key_head_count * group_size
    while claim_tasks(worker, step.row_count * key_head_count, _MAX_CLAIMED_ROWS):
        for task in range(worker.first, worker.end):
            row, key_head = divmod(task, key_head_count)
            heads = step.outputs + 4 * row * layer.qkv.output_stride
            for member in range(group_size):
                query = get_floats(heads, (key_head * group_size + member) * size)
                _transform_head(step, layer, layer.query_norm, query, row)
                offset = key_head * step.query_stride + (row * group_size + member) * size
                for index in range(0, size, LANES):
                    scaled = load(query, index) * broadcast(layer.attention_scale)
                    store(get_floats(step.queries, offset), index, scaled)
            key = get_floats(heads, (head_count + key_head) * size)
            value = get_floats(heads, (head_count + key_head_count + key_head) * size)
            _transform_head(step, layer, layer.key_norm, key, row)
            token = _get_row(step.rows, row)
            block = get_integers(token.block_table, token.position // BLOCK_SIZE)[0]
            offset, slot = get_key_offset(attention, key_head), token.position % BLOCK_SIZE
            for index in range(size):
                store_half(get_words(block, offset + index * BLOCK_SIZE + slot), key[index])
                store_half(
                    get_words(block, offset + (BLOCK_SIZE + slot) * size + index), value[index]
                )


@kernel
def _transform_head(step: Any, layer: Any, norm: Any, head: Any, row: int) -> None:
    size = layer.attention.head_size
    if norm.weight:
        _normalize_vector(head, head, size, norm)
    if layer.uses_rope:
        cos, sin = get_floats(step.cos, row * size), get_floats(step.sin, row * size)
        for low in range(0, size // 2, LANES):
            high = low + size // 2
            first, second = load(head, low), load(head, high)
            store(head, low, first * load(cos, low) - second * load(sin, low))
            store(head, high, second * load(cos, high) + first * load(sin, high))


@kernel
def _compute_attention(step: Any, layer: Any, tile_count: int, worker: Any) -> None:
    attention, stride = layer.attention, layer.output.input_stride
    while claim_tasks(worker, tile_count * attention.key_head_count, 1):
        key_head, tile = divmod(worker.first, tile_count)
        starts = get_integers(step.tile_starts, tile)
        row, token = starts[0], _get_row(step.rows, starts[0])
        offset = key_head * step.query_stride + row * attention.group_size * attention.head_size
        attend_tile(
            attention,
            key_head,
            token.block_table,
            token.position,
            starts[1] - row,
            step.queries + 4 * offset,
            step.inputs + 4 * row * stride,
            stride,
            worker.scratch,
        )
