"""The inner loops of matrix products: a few rows times panels of `LANES` columns, in registers.

A *packed panel* holds bfloat16 weights in 12 bits each. It starts with one base exponent for each
column. Then each three vectors of 16-bit words hold four vectors of codes, `s....eeeemmmmmmm`,
where `eeee` is relative to the base. The fourth vector is spread over the others' unused bits.
Column `i` is in lane `2 * i`, and column `8 + i` in lane `2 * i + 1`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from overlay_guard.engines.local.cpu_kernels.parallel import kernel
from overlay_guard.engines.local.cpu_kernels.simd import (
    FLOAT_VECTOR,
    FLOATS,
    LANES,
    WORDS,
    define_intrinsic,
    emit_broadcast,
    emit_load,
    emit_load_halves,
    emit_multiply_add,
    emit_prefetch,
    emit_shuffle,
    emit_store,
)

_CODE_MASK, _SPARE_MASK = 0x87FF, 0x7800
GROUP_DEPTH, GROUP_WORDS = 4, 3 * LANES
"""Four rows of a packed panel take this many words."""
DENSE_ROWS, NARROW_ROWS = 6, 4
"""The rows whose sums fit in AVX2's 16 registers, beside plain or converted weights."""
_PREFETCH_BYTES = 1024
_INDEX = ir.IntType(64)
_WORD_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_PAIR_VECTOR = ir.VectorType(ir.IntType(32), LANES // 2)


def _offset_pointer(builder: Any, pointer: Any, index: Any, stride: Any) -> Any:
    index, stride = (_INDEX(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.gep(pointer, [builder.mul(index, stride)])


class _Accumulators:
    """Emits the running sums of `rows` of inputs with one panel."""

    def __init__(
        self, builder: Any, rows: Sequence[Any], outputs: Sequence[Any], accumulate: Any = None
    ) -> None:
        self._builder, self._rows, self._outputs = builder, rows, outputs
        self._sums = [cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in rows]
        if accumulate is not None:
            with builder.if_then(accumulate):
                for total, output in zip(self._sums, outputs, strict=True):
                    builder.store(emit_load(builder, output, FLOAT_VECTOR), total)

    def add_products(self, index: Any, weights: Any) -> None:
        builder = self._builder
        for row, total in zip(self._rows, self._sums, strict=True):
            value = emit_broadcast(builder, builder.load(builder.gep(row, [index])))
            builder.store(emit_multiply_add(builder, value, weights, builder.load(total)), total)

    def store_sums(self) -> None:
        for total, output in zip(self._sums, self._outputs, strict=True):
            emit_store(self._builder, output, self._builder.load(total))


def _emit_unpack(builder: Any, group: Any, bases: Any) -> Iterator[Any]:
    """Emit the conversion of a packed `group` to four float32 vectors, each when it is needed."""

    def repeat(value: int, vector_type: Any = _WORD_VECTOR) -> Any:
        return vector_type([value] * vector_type.count)

    for distance in (_PREFETCH_BYTES, _PREFETCH_BYTES + 64):
        emit_prefetch(builder, group, _INDEX(distance))
    words = [
        emit_load(builder, _offset_pointer(builder, group, i, LANES), _WORD_VECTOR)
        for i in range(3)
    ]
    last = builder.xor(builder.shl(words[0], repeat(1)), builder.lshr(words[1], repeat(3)))
    last = builder.ashr(builder.xor(last, builder.lshr(words[2], repeat(7))), repeat(4))
    for code in (*words, last):
        bits = builder.add(builder.and_(code, repeat(_CODE_MASK)), bases)
        pairs = builder.bitcast(bits, _PAIR_VECTOR)
        low = builder.shl(pairs, repeat(16, _PAIR_VECTOR))
        high = builder.and_(pairs, repeat(0xFFFF0000, _PAIR_VECTOR))
        joined = emit_shuffle(builder, low, high, [*range(LANES)])
        yield builder.bitcast(joined, FLOAT_VECTOR)


@kernel
def pack_group(group: Any, first: int, second: int, third: int, last: int) -> None:
    """Store four codes in one lane of a `group`. `_emit_unpack` is the inverse."""
    spread = ((last & 0x8000) | (last & 0x7FF) << 4) ^ first << 1 ^ second >> 3 ^ third >> 7
    group[0] = first | (spread >> 1) & _SPARE_MASK
    group[LANES] = second | (spread << 3) & _SPARE_MASK
    group[2 * LANES] = third | (spread << 7) & _SPARE_MASK


@define_intrinsic(types.void, WORDS, types.int64, types.int64, FLOATS)
def unpack_panel(builder: Any, panel: Any, start: Any, depth: Any, target: Any) -> None:
    """Write `depth` rows of a packed `panel`, from row `start` on, as floats [depth, LANES]."""
    bases = emit_load(builder, panel, _WORD_VECTOR)
    groups = _offset_pointer(builder, panel, 1, LANES)
    groups = _offset_pointer(builder, groups, start, GROUP_WORDS // GROUP_DEPTH)
    with cgutils.for_range(builder, builder.udiv(depth, _INDEX(GROUP_DEPTH))) as loop:
        rows = _offset_pointer(builder, target, loop.index, GROUP_DEPTH * LANES)
        group = _offset_pointer(builder, groups, loop.index, GROUP_WORDS)
        for index, row in enumerate(_emit_unpack(builder, group, bases)):
            emit_store(builder, _offset_pointer(builder, rows, index, LANES), row)


def define_packed_product(row_count: int, panel_count: int) -> Any:
    """Return a function that multiplies `row_count` rows by `panel_count` packed panels.

    Its arguments are the inputs and their row stride, the first panel and the panel stride, the
    depth, and the outputs with their row stride and panel stride. Strides count elements.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        inputs, input_stride, first_panel, panel_stride, depth, outputs, *strides = arguments
        rows = [_offset_pointer(builder, inputs, row, input_stride) for row in range(row_count)]
        panels = []
        for index in range(panel_count):
            panel = _offset_pointer(builder, first_panel, index, panel_stride)
            column = _offset_pointer(builder, outputs, index, strides[1])
            targets = [
                _offset_pointer(builder, column, row, strides[0]) for row in range(row_count)
            ]
            bases = emit_load(builder, panel, _WORD_VECTOR)
            groups = _offset_pointer(builder, panel, 1, LANES)
            panels.append((groups, bases, _Accumulators(builder, rows, targets)))
        with cgutils.for_range(builder, builder.udiv(depth, _INDEX(GROUP_DEPTH))) as loop:
            start = builder.mul(loop.index, _INDEX(GROUP_DEPTH))
            indices = [builder.add(start, _INDEX(index)) for index in range(GROUP_DEPTH)]
            for groups, bases, sums in panels:
                group = _offset_pointer(builder, groups, loop.index, GROUP_WORDS)
                for index, weights in zip(
                    indices, _emit_unpack(builder, group, bases), strict=True
                ):
                    sums.add_products(index, weights)
        for *_, sums in panels:
            sums.store_sums()

    size = types.int64
    return define_intrinsic(types.void, FLOATS, size, WORDS, size, size, FLOATS, size, size)(emit)


def _create_accumulators(builder: Any, row_count: int, arguments: Sequence[Any]) -> _Accumulators:
    inputs, input_stride, outputs, output_stride, accumulate = arguments
    rows = [_offset_pointer(builder, inputs, row, input_stride) for row in range(row_count)]
    targets = [_offset_pointer(builder, outputs, row, output_stride) for row in range(row_count)]
    return _Accumulators(builder, rows, targets, accumulate)


_TILE_PARAMETERS = (FLOATS, types.int64, FLOATS, types.int64, types.boolean)
"""The inputs and their row stride, the outputs and theirs, and whether to add to the outputs."""


@define_intrinsic(types.void, FLOATS, types.int64, *_TILE_PARAMETERS)
def multiply_floats(builder: Any, panel: Any, depth: Any, *tile: Any) -> None:
    """Multiply `DENSE_ROWS` rows by a float32 `panel` [depth, LANES]."""
    sums = _create_accumulators(builder, DENSE_ROWS, tile)
    unrolled_depth = builder.and_(depth, _INDEX(-GROUP_DEPTH))
    for start, end, step in ((_INDEX(0), unrolled_depth, GROUP_DEPTH), (unrolled_depth, depth, 1)):
        with cgutils.for_range_slice(builder, start, end, _INDEX(step)) as (first, _):
            for index in (builder.add(first, _INDEX(offset)) for offset in range(step)):
                row = _offset_pointer(builder, panel, index, LANES)
                sums.add_products(index, emit_load(builder, row, FLOAT_VECTOR))
    sums.store_sums()


@define_intrinsic(types.void, WORDS, types.int64, types.int64, types.int64, *_TILE_PARAMETERS)
def multiply_halves(
    builder: Any, panel: Any, stride: Any, depth: Any, prefetch_bytes: Any, *tile: Any
) -> None:
    """Multiply `NARROW_ROWS` rows by a float16 `panel`, whose rows are `stride` apart."""
    sums = _create_accumulators(builder, NARROW_ROWS, tile)
    with cgutils.for_range(builder, depth) as loop:
        row = _offset_pointer(builder, panel, loop.index, stride)
        emit_prefetch(builder, row, prefetch_bytes)
        sums.add_products(loop.index, emit_load_halves(builder, row))
    sums.store_sums()
