"""Causal attention over float16 KV blocks, with an online softmax in float32.

A block holds, for each layer and key head, keys [feature, BLOCK_SIZE] and then values
[BLOCK_SIZE, feature]. No slot after a sequence's last token contributes to a result.
"""

from typing import Any

import numpy as np

from overlay_guard.engines.local.cpu_kernels.parallel import create_record_dtype, kernel
from overlay_guard.engines.local.cpu_kernels.simd import (
    LANES,
    broadcast,
    exp,
    get_floats,
    get_integers,
    get_words,
    load,
    load_halves,
    prefetch,
    reduce_max,
    reduce_sum,
    select_less,
    store,
)
from overlay_guard.engines.local.cpu_kernels.tiles import (
    DENSE_ROWS,
    NARROW_ROWS,
    multiply_floats,
    multiply_halves,
)
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE

ATTENTION = create_record_dtype("head_size key_head_count group_size window cache_offset")
"""`group_size` query heads share a key head. `cache_offset` is the layer's offset in a block."""
_MAX_TILE_QUERIES = 96
_MAX_IN_PLACE_QUERIES = 2 * NARROW_ROWS
"""Up to this many queries read the blocks directly. More share a float32 copy."""
_CHUNK_SIZE = 4 * BLOCK_SIZE
"""Keys per softmax update. Chunks start at multiples of this, whatever the tile is."""
_LOWEST = float(np.finfo(np.float32).min)


def get_max_tile_tokens(group_size: int) -> int:
    """Return the most tokens that `attend_tile` takes at once."""
    return max(_MAX_TILE_QUERIES // group_size, 1)


def get_attention_scratch_floats(head_size: int, group_size: int) -> int:
    """Return the size of the `scratch` of `attend_tile`."""
    query_count = get_max_tile_tokens(group_size) * group_size + DENSE_ROWS
    return (2 * head_size + DENSE_ROWS) * _CHUNK_SIZE + query_count * (head_size + 2 * LANES)


@kernel
def get_key_offset(attention: Any, key_head: int) -> int:
    """Return the index of a head's keys in a block. Its values follow them."""
    offset: int = attention.cache_offset + key_head * 2 * BLOCK_SIZE * attention.head_size
    return offset


@kernel
def attend_tile(
    attention: Any,
    key_head: int,
    block_table: int,
    position: int,
    token_count: int,
    queries: int,
    outputs: int,
    output_stride: int,
    scratch: int,
) -> None:
    """Attend for consecutive tokens of one sequence, in the query heads of one key head.

    Args:
        attention: An `ATTENTION` record.
        key_head: The key head's index.
        block_table: The address of the addresses of the sequence's blocks.
        position: The first token's position.
        token_count: At most `get_max_tile_tokens`.
        queries: The address of scaled queries [token, head of the group, feature].
        outputs: The address of the first token's result [head, feature].
        output_stride: The distance between two tokens' results.
        scratch: The address of the calling thread's scratch memory.
    """
    size, group_size, window = attention.head_size, attention.group_size, attention.window
    query_count, end = token_count * group_size, position + token_count
    is_in_place = query_count <= _MAX_IN_PLACE_QUERIES
    step = NARROW_ROWS if is_in_place else DENSE_ROWS
    values = scratch + 4 * _CHUNK_SIZE * size
    scores = values + 4 * _CHUNK_SIZE * size
    # A query's state is its weighted sum of values, then its sums of weights, then its top score.
    states, state_size = scores + 4 * _CHUNK_SIZE * DENSE_ROWS, size + 2 * LANES
    for query in range(query_count + step):
        for index in range(0, size + LANES, LANES):
            store(get_floats(states, query * state_size), index, broadcast(0))
        get_floats(states, query * state_size)[size + LANES] = _LOWEST
    offset = get_key_offset(attention, key_head)
    for start in range(
        max(position - window + 1, 0) // _CHUNK_SIZE * _CHUNK_SIZE, end, _CHUNK_SIZE
    ):
        if not is_in_place:
            _copy_chunk(block_table, offset, size, start, end, scratch, values)
        for first in range(0, query_count, step):
            last = min(first + step, query_count) - 1
            key_count = min(position + last // group_size + 1 - start, _CHUNK_SIZE)
            if key_count <= 0:
                continue
            tile = (get_floats(queries, first * size), size)
            for key in range(0, key_count, LANES):
                targets = (get_floats(scores, key), _CHUNK_SIZE, False)
                if is_in_place:
                    block, distance = _locate_block(block_table, start + key, end)
                    halves = get_words(block, offset + key % BLOCK_SIZE)
                    multiply_halves(halves, BLOCK_SIZE, size, distance, *(tile + targets))
                else:
                    multiply_floats(get_floats(scratch, key * size), size, *(tile + targets))
            for query in range(first, last + 1):
                visible_end = position + query // group_size + 1 - start
                _update_softmax(
                    get_floats(scores, (query - first) * _CHUNK_SIZE),
                    key_count,
                    visible_end - window,
                    visible_end,
                    get_floats(states, query * state_size),
                    size,
                )
            for key in range(0, key_count, BLOCK_SIZE if is_in_place else _CHUNK_SIZE):
                tile = (get_floats(scores, key), _CHUNK_SIZE)
                block, distance = _locate_block(block_table, start + key, end)
                for index in range(0, size, LANES):
                    targets = (get_floats(states, first * state_size + index), state_size, True)
                    if is_in_place:
                        halves = get_words(block, offset + BLOCK_SIZE * size + index)
                        depth = min(key_count - key, BLOCK_SIZE)
                        multiply_halves(halves, size, depth, distance, *(tile + targets))
                    else:
                        panel = get_floats(values, index * _CHUNK_SIZE)
                        multiply_floats(panel, key_count, *(tile + targets))
    for query in range(query_count):
        state = get_floats(states, query * state_size)
        head = key_head * group_size + query % group_size
        target = get_floats(outputs, query // group_size * output_stride + head * size)
        scale = broadcast(1 / reduce_sum(load(state, size)))
        for index in range(0, size, LANES):
            store(target, index, load(state, index) * scale)


@kernel
def _locate_block(block_table: int, position: int, end: int) -> tuple[int, int]:
    """Return the address of the block of `position`, and the distance to the next before `end`."""
    blocks = get_integers(block_table, 0)
    block = blocks[position // BLOCK_SIZE]
    return block, blocks[min(position + BLOCK_SIZE, end - 1) // BLOCK_SIZE] - block


@kernel
def _copy_chunk(
    block_table: int, offset: int, size: int, start: int, end: int, keys: int, values: int
) -> None:
    """Convert the chunk at position `start` to float32 panels of keys and of values."""
    for first in range(0, min(end - start, _CHUNK_SIZE), LANES):
        block, distance = _locate_block(block_table, start + first, end)
        slot = first % BLOCK_SIZE
        for index in range(size):
            source = get_words(block, offset + index * BLOCK_SIZE + slot)
            prefetch(source, distance)
            store(get_floats(keys, first * size), index * LANES, load_halves(source))
        for key in range(LANES):
            for index in range(0, size, LANES):
                source = get_words(block, offset + (BLOCK_SIZE + slot + key) * size + index)
                prefetch(source, distance)
                target = get_floats(values, index * _CHUNK_SIZE)
                store(target, (first + key) * LANES, load_halves(source))


@kernel
def _update_softmax(
    scores: Any, key_count: int, visible_start: int, visible_end: int, state: Any, size: int
) -> None:
    """Turn one query's `scores` into weights, and rescale its `state` to the new top score."""
    for key in range(min(visible_start, key_count)):
        scores[key] = -np.inf
    for key in range(max(visible_end, 0), (key_count + LANES - 1) & -LANES):
        scores[key] = -np.inf
    previous = state[size + LANES]
    highest = broadcast(previous)
    for key in range(0, key_count, LANES):
        highest = select_less(highest, load(scores, key), load(scores, key), highest)
    top = reduce_max(highest)
    if top > previous:
        state[size + LANES] = top
        scale = exp(broadcast(previous - top))
        for index in range(0, size + LANES, LANES):
            store(state, index, load(state, index) * scale)
    total = load(state, size)
    for key in range(0, key_count, LANES):
        weights = exp(load(scores, key) - broadcast(top))
        store(scores, key, weights)
        total = total + weights
    store(state, size, total)
