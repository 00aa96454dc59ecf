"""bfloat16 matrices stored losslessly in 12 bits per weight, and their products.

Decoding is bound by memory bandwidth, so reading a quarter less makes it faster. A code covers the
16 highest exponents of its output column. About one weight in 10,000 is smaller: such an *outlier*
has code 0 in its panel, and its value in a sparse list.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from overlay_guard.engines.local.cpu_kernels.parallel import (
    allocate_aligned,
    compile_parallel,
    create_record,
    create_record_dtype,
    kernel,
    split_range,
)
from overlay_guard.engines.local.cpu_kernels.simd import (
    LANES,
    convert_bfloat16,
    define_pointer_cast,
    get_floats,
    get_integers,
    get_words,
    load,
    store,
)
from overlay_guard.engines.local.cpu_kernels.tasks import claim_tasks
from overlay_guard.engines.local.cpu_kernels.tiles import (
    DENSE_ROWS,
    GROUP_DEPTH,
    GROUP_WORDS,
    NARROW_ROWS,
    define_packed_product,
    multiply_floats,
    pack_group,
    unpack_panel,
)

MATRIX = create_record_dtype(
    "panels panel_count panel_stride depth input_stride output_stride outlier_starts outliers bias"
)
"""`outlier_starts` has each column's first index into `outliers`. `bias` may be 0."""
ROW_PADDING = DENSE_ROWS
"""A product may read and write this many rows after the last."""
_OUTLIER = np.dtype([("column", "i4"), ("index", "i4"), ("value", "f4"), ("decoded", "f4")])
_PACKING = create_record_dtype("sources", matrix=MATRIX)
_MAX_OUTLIER_SHARE = 1 / 64
_MAX_STREAMED_ROWS = 16
"""Up to this many rows are multiplied as the weights arrive. More share an unpacked copy."""
_MAX_CLAIMED_PANELS = 64
_BLOCK_DEPTH, _BLOCK_PANELS = 1024, 4
MATRIX_SCRATCH_FLOATS = _BLOCK_DEPTH * _BLOCK_PANELS * LANES
"""The size of that copy, which stays in a core's L2 cache."""

_get_outlier = define_pointer_cast(numba.from_dtype(_OUTLIER))
_multiply_one_row, _multiply_two_rows = define_packed_product(1, 2), define_packed_product(2, 2)
_multiply_narrow_rows = define_packed_product(NARROW_ROWS, 1)


class SparseMatrixError(ValueError):
    """A matrix has too many outliers to pack, as a pruned one does."""


def get_row_stride(size: int) -> int:
    """Return the stride of rows of `size` floats. A power of two would alias in the L1 cache."""
    return size + LANES


class PackedMatrix:
    """The concatenated rows of bfloat16 `weights` [outputs, inputs], as packed panels.

    Attributes:
        record: The `MATRIX` that kernels read. It is valid while this object exists.

    Raises:
        SparseMatrixError: If more than one weight in 64 is an outlier.
    """

    def __init__(self, weights: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> None:
        weights, depth = [weight.contiguous() for weight in weights], weights[0].shape[1]
        assert all(w.dtype == torch.bfloat16 and w.shape[1] == depth for w in weights)
        assert depth % LANES == 0
        rows = np.concatenate([w.data_ptr() + 2 * depth * np.arange(len(w)) for w in weights])
        padding = (0, -len(rows) % (2 * LANES))
        sources = np.pad(rows, padding, "edge")
        panel_stride = LANES + depth // GROUP_DEPTH * GROUP_WORDS
        self._panels = allocate_aligned(len(sources) // LANES * panel_stride, np.uint16)
        self._outlier_starts = np.zeros(len(sources) + 1, np.int64)
        self._bias = None if bias is None else np.pad(bias.float().numpy(force=True), padding)
        self.record = create_record(
            MATRIX,
            panels=self._panels.ctypes.data,
            panel_count=len(sources) // LANES,
            panel_stride=panel_stride,
            depth=depth,
            input_stride=get_row_stride(depth),
            output_stride=get_row_stride(len(sources)),
            outlier_starts=self._outlier_starts.ctypes.data,
            bias=0 if self._bias is None else self._bias.ctypes.data,
        )
        self._run_packing_pass(sources)
        outlier_count = np.cumsum(self._outlier_starts, out=self._outlier_starts)[-1]
        if outlier_count > _MAX_OUTLIER_SHARE * len(sources) * depth:
            raise SparseMatrixError(f"{outlier_count} of {len(sources) * depth} weights are tiny.")
        self._outliers = np.empty(outlier_count + 1, _OUTLIER)
        self.record["outliers"] = self._outliers.ctypes.data
        self._run_packing_pass(sources)

    def _run_packing_pass(self, sources: NDArray[np.int64]) -> None:
        record = create_record(_PACKING, sources=sources.ctypes.data, matrix=self.record)
        _compile_packing()(record, torch.get_num_threads())


@cache
def _compile_packing() -> Callable[[NDArray[np.void], int], None]:
    def pack_matrix(packing: Any) -> None:
        """Encode and count the outliers if `outliers` is 0, and otherwise list them."""
        matrix, sources = packing.matrix, get_integers(packing.sources, 0)
        first, end = split_range(matrix.panel_count)
        for column in range(first * LANES, end * LANES):
            lane = column % (LANES // 2) * 2 + column % LANES // (LANES // 2)
            header = matrix.panels + 2 * (column // LANES * matrix.panel_stride + lane)
            source, starts = (
                get_words(sources[column], 0),
                get_integers(matrix.outlier_starts, column),
            )
            if not matrix.outliers:
                starts[1] = _encode_column(source, matrix.depth, header)
            elif starts[1] > starts[0]:
                base, count = get_words(header, 0)[0], starts[0]
                for index in range(matrix.depth):
                    if source[index] & 0x7FFF < base:
                        outlier = _get_outlier(matrix.outliers, count)
                        outlier.column, outlier.index = column, index
                        outlier.value = convert_bfloat16(source[index])
                        outlier.decoded = convert_bfloat16(base)
                        count += 1

    return compile_parallel(pack_matrix, _PACKING)


@kernel
def _encode_column(source: Any, depth: int, header: int) -> int:
    """Fill the lane whose base is at the address `header`, and return its number of outliers."""
    largest, outlier_count = np.int16(0), np.int32(0)
    for index in range(depth):
        largest = max(largest, np.int16(source[index] & 0x7FFF))
    base = max((int(largest) >> 7) - 15, 0) << 7
    get_words(header, 0)[0] = base
    for index in range(depth):
        outlier_count = np.int32(
            outlier_count + (np.int16(source[index] & 0x7FFF) < np.int16(base))
        )
    for group in range(depth // GROUP_DEPTH):
        index = group * GROUP_DEPTH
        pack_group(
            get_words(header, LANES + group * GROUP_WORDS),
            _encode_weight(source[index], base),
            _encode_weight(source[index + 1], base),
            _encode_weight(source[index + 2], base),
            _encode_weight(source[index + 3], base),
        )
    return int(outlier_count)


@kernel
def _encode_weight(bits: int, base: int) -> int:
    return 0 if bits & 0x7FFF < base else bits - base


@kernel
def read_column(matrix: Any, column: int, target: Any, scratch: int) -> None:
    """Write the exact weights of one output `column` to `target`."""
    panel = get_words(matrix.panels, column // LANES * matrix.panel_stride)
    for start in range(0, matrix.depth, _BLOCK_DEPTH):
        depth = min(_BLOCK_DEPTH, matrix.depth - start)
        unpack_panel(panel, start, depth, get_floats(scratch, 0))
        for index in range(depth):
            target[start + index] = get_floats(scratch, index * LANES)[column % LANES]
    starts = get_integers(matrix.outlier_starts, column)
    for index in range(starts[0], starts[1]):
        outlier = _get_outlier(matrix.outliers, index)
        target[outlier.index] = outlier.value


@kernel
def multiply_matrix(matrix: Any, inputs: int, outputs: int, row_count: int, worker: Any) -> None:
    """Compute `row_count` rows of `outputs`, as one operation of `claim_tasks`."""
    if row_count > _MAX_STREAMED_ROWS:
        while claim_tasks(worker, (matrix.panel_count + _BLOCK_PANELS - 1) // _BLOCK_PANELS, 1):
            first = worker.first * _BLOCK_PANELS
            end = min(first + _BLOCK_PANELS, matrix.panel_count)
            _multiply_block(matrix, inputs, outputs, row_count, first, end, worker.scratch)
            _finish_columns(matrix, inputs, outputs, row_count, first, end)
        return
    # A task is a panel from each half: two distant streams keep more memory requests in flight.
    half = matrix.panel_count // 2
    while claim_tasks(worker, half, _MAX_CLAIMED_PANELS):
        if row_count <= 2:
            for panel in range(worker.first, worker.end):
                _multiply_panel_pair(matrix, inputs, outputs, row_count, panel, half)
        for start in (0, half):
            first, end = start + worker.first, start + worker.end
            if row_count > 2:
                _multiply_panels(matrix, inputs, outputs, row_count, first, end)
            _finish_columns(matrix, inputs, outputs, row_count, first, end)


@kernel
def _multiply_panel_pair(
    matrix: Any, inputs: int, outputs: int, row_count: int, panel: int, distance: int
) -> None:
    arguments = (
        get_floats(inputs, 0),
        matrix.input_stride,
        get_words(matrix.panels, panel * matrix.panel_stride),
        distance * matrix.panel_stride,
        matrix.depth,
        get_floats(outputs, panel * LANES),
        matrix.output_stride,
        distance * LANES,
    )
    if row_count == 1:
        _multiply_one_row(*arguments)
    else:
        _multiply_two_rows(*arguments)


@kernel
def _multiply_panels(
    matrix: Any, inputs: int, outputs: int, row_count: int, first: int, end: int
) -> None:
    for panel in range(first, end):
        for row in range(0, row_count, NARROW_ROWS):
            _multiply_narrow_rows(
                get_floats(inputs, row * matrix.input_stride),
                matrix.input_stride,
                get_words(matrix.panels, panel * matrix.panel_stride),
                0,
                matrix.depth,
                get_floats(outputs, row * matrix.output_stride + panel * LANES),
                matrix.output_stride,
                0,
            )


@kernel
def _multiply_block(
    matrix: Any, inputs: int, outputs: int, row_count: int, first: int, end: int, scratch: int
) -> None:
    for start in range(0, matrix.depth, _BLOCK_DEPTH):
        depth = min(_BLOCK_DEPTH, matrix.depth - start)
        for panel in range(first, end):
            unpacked = get_floats(scratch, (panel - first) * depth * LANES)
            unpack_panel(
                get_words(matrix.panels, panel * matrix.panel_stride), start, depth, unpacked
            )
        for row in range(0, row_count, DENSE_ROWS):
            for panel in range(first, end):
                multiply_floats(
                    get_floats(scratch, (panel - first) * depth * LANES),
                    depth,
                    get_floats(inputs, row * matrix.input_stride + start),
                    matrix.input_stride,
                    get_floats(outputs, row * matrix.output_stride + panel * LANES),
                    matrix.output_stride,
                    start > 0,
                )


@kernel
def _finish_columns(
    matrix: Any, inputs: int, outputs: int, row_count: int, first: int, end: int
) -> None:
    """Add the corrections for outliers and the bias, in the panels from `first` to `end`."""
    starts = get_integers(matrix.outlier_starts, 0)
    for row in range(row_count):
        source = get_floats(inputs, row * matrix.input_stride)
        target = get_floats(outputs, row * matrix.output_stride)
        for index in range(starts[first * LANES], starts[end * LANES]):
            outlier = _get_outlier(matrix.outliers, index)
            target[outlier.column] += source[outlier.index] * (outlier.value - outlier.decoded)
        if matrix.bias:
            for column in range(first * LANES, end * LANES, LANES):
                store(
                    target, column, load(target, column) + load(get_floats(matrix.bias, 0), column)
                )
