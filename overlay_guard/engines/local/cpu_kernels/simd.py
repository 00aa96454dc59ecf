"""Pointers and a vector of 16 float32 lanes for Numba, which LLVM maps to SIMD registers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_HALF_VECTOR = ir.VectorType(ir.HalfType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("overlay_guard_float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


_VECTOR = _VectorType()


def define_intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)`, which emits LLVM IR, into a function for kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = zip(
                cgutils.unpack_tuple(builder, arguments[0]),
                signature.args[0],
                parameters,
                strict=True,
            )
            value = emit(builder, *(context.cast(builder, *each) for each in values))
            return context.get_dummy_value() if result is types.void else value

        def resolve(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(resolve)

    return decorate


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def emit_load(builder: Any, pointer: Any, value_type: Any) -> Any:
    """Emit an unaligned load of `value_type`."""
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1, typ=value_type)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    """Emit an unaligned store of `value`."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_load_halves(builder: Any, pointer: Any) -> Any:
    """Emit a load of `LANES` float16 values, as float32."""
    return builder.fpext(emit_load(builder, pointer, _HALF_VECTOR), FLOAT_VECTOR)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    """Emit a selection of `indices` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector with the float32 `value` in every lane."""
    vector = builder.insert_element(FLOAT_VECTOR(None), value, _INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def emit_multiply_add(builder: Any, *operands: Any) -> Any:
    """Emit `a * b + c` with one rounding."""
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOAT_VECTOR, *operands)


def emit_prefetch(builder: Any, pointer: Any, distance: Any) -> None:
    """Emit a prefetch of the address `distance` bytes after `pointer`. It cannot fault."""
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [distance])
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_INT32, (0, 3, 1)))


def define_pointer_cast(element: Any) -> Any:
    """Return a function of an address and an index, which returns a pointer to that `element`.

    For a record type it returns the record, which Numba handles by reference.
    """
    pointer_type = element if isinstance(element, types.Record) else types.CPointer(element)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        size = context.get_abi_sizeof(context.get_data_type(element))
        address = builder.add(arguments[0], builder.mul(arguments[1], arguments[1].type(size)))
        return builder.inttoptr(address, context.get_value_type(pointer_type))

    def resolve(_: Any, address: Any, index: Any) -> Any:
        return pointer_type(types.int64, types.int64), generate

    return intrinsic(resolve)


FLOATS, WORDS = types.CPointer(types.float32), types.CPointer(types.uint16)
get_floats = define_pointer_cast(types.float32)
get_words = define_pointer_cast(types.uint16)
get_integers = define_pointer_cast(types.int64)

load = define_intrinsic(_VECTOR, FLOATS, types.int64)(
    lambda builder, pointer, index: emit_load(builder, builder.gep(pointer, [index]), FLOAT_VECTOR)
)
store = define_intrinsic(types.void, FLOATS, types.int64, _VECTOR)(
    lambda builder, pointer, index, value: emit_store(builder, builder.gep(pointer, [index]), value)
)
load_halves = define_intrinsic(_VECTOR, WORDS)(emit_load_halves)
store_half = define_intrinsic(types.void, WORDS, types.float32)(
    lambda builder, pointer, x: emit_store(builder, pointer, builder.fptrunc(x, ir.HalfType()))
)
convert_bfloat16 = define_intrinsic(types.float32, types.uint32)(
    lambda builder, bits: builder.bitcast(builder.shl(bits, _INT32(16)), ir.FloatType())
)
prefetch = define_intrinsic(types.void, WORDS, types.int64)(emit_prefetch)
broadcast = define_intrinsic(_VECTOR, types.float32)(emit_broadcast)
multiply_add = define_intrinsic(_VECTOR, *[_VECTOR] * 3)(emit_multiply_add)
select_less = define_intrinsic(_VECTOR, *[_VECTOR] * 4)(
    lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered("<", a, b), *choices)
)
"""`select_less(a, b, x, y)` is `x` in the lanes where `a < b`, and otherwise `y`."""


def _define_operator(function: Any, instruction: str) -> None:
    apply = define_intrinsic(_VECTOR, _VECTOR, _VECTOR)(
        lambda builder, a, b: getattr(builder, instruction)(a, b)
    )
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            halves = ([*range(half)], [*range(half, 2 * half)])
            vector = combine(builder, *(emit_shuffle(builder, vector, vector, h) for h in halves))
        return builder.extract_element(vector, _INT32(0))

    return define_intrinsic(types.float32, _VECTOR)(emit)


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)
)

_ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this to a small float32 rounds it to an integer, which lands in the low mantissa bits."""
_EXP_LIMIT = 60.0
_LN2_HIGH = 355 / 512
"""Its product with a small integer is exact."""
_EXP_COEFFICIENTS = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


@define_intrinsic(_VECTOR, _VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """Return `e ** min(x, 60)` to about 2e-7, or 0 below -60, so that no product is subnormal."""

    def repeat(value: float, vector_type: Any = FLOAT_VECTOR) -> Any:
        return vector_type([value] * LANES)

    x = builder.select(builder.fcmp_ordered(">", x, repeat(_EXP_LIMIT)), repeat(_EXP_LIMIT), x)
    shifted = emit_multiply_add(builder, x, repeat(1 / np.log(2)), repeat(_ROUNDING_OFFSET))
    power, remainder = builder.fsub(shifted, repeat(_ROUNDING_OFFSET)), x
    for part in (_LN2_HIGH, np.log(2) - _LN2_HIGH):
        remainder = emit_multiply_add(builder, power, repeat(-part), remainder)
    series = repeat(_EXP_COEFFICIENTS[0])
    for coefficient in _EXP_COEFFICIENTS[1:]:
        series = emit_multiply_add(builder, series, remainder, repeat(coefficient))
    integers = ir.VectorType(_INT32, LANES)
    exponent = builder.add(builder.bitcast(shifted, integers), repeat(127, integers))
    scale = builder.bitcast(builder.shl(exponent, repeat(23, integers)), FLOAT_VECTOR)
    is_tiny = builder.fcmp_ordered("<", x, repeat(-_EXP_LIMIT))
    return builder.select(is_tiny, repeat(0.0), builder.fmul(series, scale))
