# Triton has no type information, and reads a kernel's annotations as its own types.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Triton kernels for a Llama-style decoder layer, and for the `code_free` residual delta.

A kernel is specialised on a model's dimensions but never on a token count, so each compiles once.
Offsets that grow with the token count or with a matrix's size are computed in 64 bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from overlay_guard.engines.local.layer_weights import NormWeights
from overlay_guard.overlays.layers import NORM_EPSILON, GatedMLP

USES_DEPENDENT_LAUNCH = False
"""Off until it has run on a GPU: a self-test could miss a race between overlapping kernels."""
MAX_DELTA_WIDTH = 64
"""The widest adapter whose tiles fit in the shared memory of every supported GPU."""
_VECTOR_ROWS, _VECTOR_COLUMNS = 8, 1024
"""The weights that one program of `multiply_vector` loads at a time."""
_DELTA_ROWS, _DELTA_COLUMNS, _DELTA_SPLITS = 64, 64, 4
_GATE_COLUMNS = 2048


class Projection(NamedTuple):
    """A contiguous matrix [outputs, inputs] and its optional bias."""

    weight: torch.Tensor
    bias: torch.Tensor | None


def get_launch_options(device: torch.device) -> dict[str, Any]:
    """Return the options for programmatic dependent launch, which needs compute capability 9.

    With it, a kernel starts while its predecessor still runs. It must then call
    `wait_for_inputs` before it accesses any memory but the model's weights.
    """
    is_enabled = USES_DEPENDENT_LAUNCH and device.type == "cuda"
    if is_enabled and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"STARTS_EARLY": True, "launch_pdl": True}
    return {"STARTS_EARLY": False}


@triton.jit
def wait_for_inputs(STARTS_EARLY: tl.constexpr):
    """Allow the next kernel to start, and wait until the previous one has finished."""
    if STARTS_EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _apply_gate(gate, value):
    return gate * tl.sigmoid(gate) * value


@triton.jit
def _normalize_kernel(
    states, gains, output, epsilon,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr, STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    offsets, is_valid = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    wait_for_inputs(STARTS_EARLY)
    x = tl.load(states + offsets, is_valid, 0.0).to(tl.float32)
    gain = tl.load(gains + columns, is_valid, 0.0).to(tl.float32)
    tl.store(output + offsets, x * tl.rsqrt(tl.sum(x * x) / SIZE + epsilon) * gain, is_valid)


def normalize(states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
    """Return the RMS norm of contiguous `states` [tokens, hidden]."""
    (row_count, size), output = states.shape, torch.empty_like(states)
    _normalize_kernel[(row_count,)](
        *(states, norm.weight, output, norm.epsilon, size, round_up_to_tile(size)),
        num_warps=8,
        **get_launch_options(states.device),
    )
    return output


@triton.jit
def _gate_kernel(
    projected, output, SIZE: tl.constexpr, COLUMNS: tl.constexpr, STARTS_EARLY: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates, is_valid = projected + row * 2 * SIZE + columns, columns < SIZE
    wait_for_inputs(STARTS_EARLY)
    gate = tl.load(gates, is_valid, 0.0).to(tl.float32)
    value = tl.load(gates + SIZE, is_valid, 0.0).to(tl.float32)
    tl.store(output + row * SIZE + columns, _apply_gate(gate, value), is_valid)


def apply_gate(projected: torch.Tensor) -> torch.Tensor:
    """Return `SiLU(gate) * value`, where each row of `projected` is a gate and then a value."""
    row_count, size = projected.shape[0], projected.shape[1] // 2
    output = projected.new_empty(row_count, size)
    _gate_kernel[(row_count, divide_up(size, _GATE_COLUMNS))](
        projected, output, size, _GATE_COLUMNS, **get_launch_options(projected.device)
    )
    return output


@triton.jit
def _sum_in_thread(x):
    """Sum each 8 adjacent columns. One thread loads them, so this needs no communication."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def _multiply_vector_kernel(
    vector, matrix, biases, gains, output, epsilon, multiplier,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, IS_GATED: tl.constexpr, ACCUMULATES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    if IS_GATED:  # Even rows are gates, and odd rows their values.
        outputs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        pairs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS) // 2
        rows = tl.minimum(pairs, OUTPUTS - 1) + tl.arange(0, ROWS) % 2 * OUTPUTS
    else:
        outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        rows = tl.minimum(outputs, OUTPUTS - 1)
    columns = tl.arange(0, COLUMNS)[None, :]
    pointers = matrix + rows.to(tl.int64)[:, None] * INPUTS + columns
    weights = tl.load(pointers, columns < INPUTS, 0.0, eviction_policy="evict_first")
    wait_for_inputs(STARTS_EARLY)
    sums = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    squares = tl.zeros((1, COLUMNS // 8), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        x = tl.load(vector + start + columns, start + columns < INPUTS, 0.0).to(tl.float32)
        if gains is not None:
            gain = tl.load(gains + start + columns, start + columns < INPUTS, 0.0)
        end = start + COLUMNS
        next_weights = tl.load(
            pointers + end, end + columns < INPUTS, 0.0, eviction_policy="evict_first"
        )
        if gains is not None:
            squares += _sum_in_thread(x * x)
            x *= gain.to(tl.float32)
        sums += _sum_in_thread(weights.to(tl.float32) * x)
        weights = next_weights
    result = tl.sum(sums, 1)
    if gains is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + epsilon)
    if biases is not None:
        result += tl.load(biases + rows).to(tl.float32)
    if IS_GATED:
        gate, value = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = _apply_gate(gate, value)
    if ACCUMULATES:
        result = tl.load(output + outputs, outputs < OUTPUTS).to(tl.float32) + multiplier * result
    tl.store(output + outputs, result, outputs < OUTPUTS)


def multiply_vector(
    vector: torch.Tensor,
    projection: Projection,
    norm: NormWeights | None = None,
    is_gated: bool = False,
    residual: torch.Tensor | None = None,
    multiplier: float = 1.0,
) -> torch.Tensor:
    """Project one token's `vector` [1, inputs], in one kernel with the adjacent operations.

    Args:
        vector: The input.
        projection: The matrix and its bias.
        norm: Applied to `vector` first.
        is_gated: Whether to return `apply_gate` of the product.
        residual: If given, the product times `multiplier` is added to it in place.
        multiplier: The factor of the product in `residual`.
    """
    row_count, input_size = projection.weight.shape
    output_size = row_count // 2 if is_gated else row_count
    output = vector.new_empty(1, output_size) if residual is None else residual
    gains, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0.0)
    _multiply_vector_kernel[(divide_up(row_count, _VECTOR_ROWS),)](
        *(vector, *projection, gains, output, epsilon, multiplier),
        *(input_size, output_size, is_gated, residual is not None, _VECTOR_ROWS, _VECTOR_COLUMNS),
        num_warps=_VECTOR_COLUMNS // 256,
        num_stages=1,
        **get_launch_options(vector.device),
    )
    return output


@triton.jit
def _multiply_tiles(left, right, total, DTYPE: tl.constexpr):
    """Residual streams have outliers near 1e4, whose products overflow float16."""
    if DTYPE.is_bf16():
        return tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    else:  # noqa: RET505 (Triton compiles the statements after a `return`.)
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total)


@triton.jit(do_not_specialize=["row_count"])
def _project_delta_kernel(
    states, marks, gate_weights, value_weights, partial_sums, partial_squares, row_count,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    """Sum the gates, values and squared lengths of `ROWS` tokens over one range of columns."""
    rows, split = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    units = tl.arange(0, UNITS)[None, :]
    dtype: tl.constexpr = states.dtype.element_ty
    wait_for_inputs(STARTS_EARLY)
    is_marked = tl.load(marks + rows, rows < row_count, 0) != 0
    gate, value = tl.zeros((ROWS, UNITS), tl.float32), tl.zeros((ROWS, UNITS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPLIT_SIZE, COLUMNS):
        columns = split * SPLIT_SIZE + start + tl.arange(0, COLUMNS)
        is_read = is_marked[:, None] & (columns[None, :] < SIZE)
        x = tl.load(states + rows[:, None] * SIZE + columns[None, :], is_read, 0.0)
        offsets = units * SIZE + columns[:, None]
        is_valid = (units < WIDTH) & (columns[:, None] < SIZE)
        gate = _multiply_tiles(x, tl.load(gate_weights + offsets, is_valid, 0.0), gate, dtype)
        value = _multiply_tiles(x, tl.load(value_weights + offsets, is_valid, 0.0), value, dtype)
        squares += x.to(tl.float32) * x.to(tl.float32)
    indices = rows * tl.num_programs(1) + split
    pointers = partial_sums + indices[:, None] * 2 * WIDTH + units
    tl.store(pointers, gate, is_marked[:, None] & (units < WIDTH))
    tl.store(pointers + WIDTH, value, is_marked[:, None] & (units < WIDTH))
    tl.store(partial_squares + indices, tl.sum(squares, 1), is_marked)


@triton.jit(do_not_specialize=["row_count"])
def _add_delta_kernel(
    states, marks, output_weights, partial_sums, partial_squares, activations, row_count, epsilon,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STARTS_EARLY: tl.constexpr,
):  # fmt: skip
    """Gate the sums, and add their projection to one range of columns of the marked tokens."""
    rows, split = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    units = tl.arange(0, UNITS)
    dtype: tl.constexpr = states.dtype.element_ty
    wait_for_inputs(STARTS_EARLY)
    is_marked = tl.load(marks + rows, rows < row_count, 0) != 0
    is_summed = is_marked[:, None] & (units[None, :] < WIDTH)
    gate, value = tl.zeros((ROWS, UNITS), tl.float32), tl.zeros((ROWS, UNITS), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    for index in tl.static_range(SPLITS):
        sums = partial_sums + (rows[:, None] * SPLITS + index) * 2 * WIDTH + units[None, :]
        gate += tl.load(sums, is_summed, 0.0)
        value += tl.load(sums + WIDTH, is_summed, 0.0)
        squares += tl.load(partial_squares + rows * SPLITS + index, is_marked, 0.0)
    scale = tl.rsqrt(squares / SIZE + epsilon)[:, None]
    gated = _apply_gate(gate * scale, value * scale)
    if split == 0:
        is_stored = (rows[:, None] < row_count) & (units[None, :] < WIDTH)
        tl.store(activations + rows[:, None] * WIDTH + units[None, :], gated, is_stored)
    for start in tl.range(0, SPLIT_SIZE, COLUMNS, num_stages=3):
        columns = (split * SPLIT_SIZE + start + tl.arange(0, COLUMNS))[None, :]
        is_valid = (units[:, None] < WIDTH) & (columns < SIZE)
        weights = tl.load(output_weights + columns * WIDTH + units[:, None], is_valid, 0.0)
        pointers = states + rows[:, None] * SIZE + columns
        is_updated = is_marked[:, None] & (columns < SIZE)
        x = tl.load(pointers, is_updated, 0.0).to(tl.float32)
        tl.store(pointers, _multiply_tiles(gated, weights, x, dtype), is_updated)


class FusedDelta:
    """Adds `GatedMLP` deltas in two kernels a layer, which read the adapter's current weights.

    Args:
        states: The residual stream [tokens, hidden], which `add` updates in place.
        marks: The overlay bits [tokens]. Rows whose mark is 0 are not written.
        width: The adapter's width, at most `MAX_DELTA_WIDTH`.
    """

    def __init__(self, states: torch.Tensor, marks: torch.Tensor, width: int) -> None:
        row_count, size = states.shape
        self._states, self._marks, self._shape = states, marks, (row_count, width)
        self._partial_sums = tuple(
            states.new_empty(row_count, _DELTA_SPLITS, count, dtype=torch.float32)
            for count in (2 * width, 1)
        )
        split_size = divide_up(size, _DELTA_SPLITS * _DELTA_COLUMNS) * _DELTA_COLUMNS
        self._sizes = (
            size,
            width,
            round_up_to_tile(width),
            split_size,
            _DELTA_ROWS,
            _DELTA_COLUMNS,
        )
        self._grid = (divide_up(row_count, _DELTA_ROWS), _DELTA_SPLITS)
        self._options = get_launch_options(states.device)

    def add(self, mlp: GatedMLP) -> torch.Tensor:
        """Add the delta of `mlp`, and return its float32 activations [tokens, width]."""
        states, marks, row_count = self._states, self._marks, self._shape[0]
        activations = states.new_empty(self._shape, dtype=torch.float32)
        _project_delta_kernel[self._grid](
            *(states, marks, mlp.w_gate.weight.contiguous(), mlp.w_in.weight.contiguous()),
            *(*self._partial_sums, row_count, *self._sizes),
            **self._options,
        )
        _add_delta_kernel[self._grid](
            *(states, marks, mlp.w_out.weight.contiguous(), *self._partial_sums, activations),
            *(row_count, NORM_EPSILON, _DELTA_SPLITS, *self._sizes),
            **self._options,
        )
        return activations


def divide_up(count: int, divisor: int) -> int:
    """Return the ceiling of `count / divisor`."""
    return -(-count // divisor)


def round_up_to_tile(size: int) -> int:
    """Return the smallest power of two that is at least `size` and at least `tl.dot`'s minimum."""
    return max(1 << (size - 1).bit_length(), 16)
