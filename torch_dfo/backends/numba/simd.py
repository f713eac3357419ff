"""Explicit vectors for numba. A vector holds one value for each row of a tile of data.

LLVM's auto-vectorizer neither vectorizes exp and log nor keeps a block of a matrix product
in registers. LLVM lowers a vector to whatever registers the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from .compilation import intrinsic

# Five accumulators must fit the registers: 32 of 64 bytes with AVX-512, else 512 bytes in all.
# The features are numba's target's, not the host's: cached kernels are keyed by the former.
_, _, _TARGET_FEATURES = cpu_target.target_context.codegen().magic_tuple()
VECTOR_BYTES = 256 if "+avx512f" in _TARGET_FEATURES.split(",") else 64
BLOCK_SIZE = 8  # of the square that `transpose_block` copies
_I32 = ir.IntType(32)


class SimdVector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lane_count = dtype, VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


class SimdMask(types.Type):
    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"SimdMask({lane_count})")


class Pointer(types.CPointer):
    """A pointer that supports `+`."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


register_model(Pointer)(models.PointerModel)


@register_model(SimdVector)
@register_model(SimdMask)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        is_mask = isinstance(value_type, SimdMask)
        element = ir.IntType(1) if is_mask else manager[value_type.dtype].get_value_type()
        super().__init__(manager, value_type, ir.VectorType(element, value_type.lane_count))


def _find_vector_type(*value_types: Any) -> SimdVector | None:
    return next((t for t in value_types if isinstance(t, SimdVector)), None)


def _shuffle_lanes(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_I32, len(indices)), indices)
    )


def _convert_to_vector(
    context: Any, builder: Any, value: Any, value_type: Any, vector: SimdVector
) -> Any:
    """Broadcasts a number, and returns any other value unchanged."""
    if not isinstance(value_type, types.Number):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    one = builder.insert_element(
        empty, context.cast(builder, value, value_type, vector.dtype), _I32(0)
    )
    return _shuffle_lanes(builder, one, empty, [0] * vector.lane_count)


def _create_lowering(build: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _find_vector_type(*signature.args)
        assert vector is not None
        pairs = zip(values, signature.args, strict=True)
        return build(
            builder, *(_convert_to_vector(context, builder, *pair, vector) for pair in pairs)
        )

    return lower


def _call_llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    function_type = ir.FunctionType(vector, [vector] * len(values))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"),
        values,
    )


_OPERAND_TYPES = (SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)


def _define_operator(
    functions: tuple[Any, ...], build: Callable[..., Any], is_comparison: bool = False
) -> None:
    def infer_type(first: Any, second: Any) -> Any:
        vector = _find_vector_type(first, second)
        return SimdMask(vector.lane_count) if vector and is_comparison else vector

    for function in functions:
        type_callable(function)(lambda context: infer_type)
        for operands in _OPERAND_TYPES:
            lower_builtin(function, *operands)(_create_lowering(build))


_define_operator((operator.add, operator.iadd), ir.IRBuilder.fadd)
_define_operator((operator.sub, operator.isub), ir.IRBuilder.fsub)
_define_operator((operator.mul, operator.imul), ir.IRBuilder.fmul)
_define_operator((operator.truediv,), ir.IRBuilder.fdiv)
_define_operator((operator.lt,), lambda builder, a, b: builder.fcmp_ordered("<", a, b), True)
_define_operator((operator.gt,), lambda builder, a, b: builder.fcmp_ordered(">", a, b), True)
_define_operator((operator.eq,), lambda builder, a, b: builder.fcmp_ordered("==", a, b), True)

_UNARY: dict[Any, Any] = {
    operator.neg: ir.IRBuilder.fneg,
    abs: lambda builder, x: _call_llvm(builder, "fabs", x),
}
for _function, _build in _UNARY.items():
    type_callable(_function)(lambda context: lambda x: _find_vector_type(x))
    lower_builtin(_function, SimdVector)(_create_lowering(_build))


@type_callable(operator.add)
def _type_pointer_addition(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _lower_pointer_addition(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`. Nothing else is fused, so the same formula always rounds the same."""
    build = _create_lowering(lambda builder, *values: _call_llvm(builder, "fmuladd", *values))
    return _find_vector_type(a, b, c)(a, b, c), build  # type: ignore[misc]


@intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    return _find_vector_type(a, b)(mask, a, b), _create_lowering(ir.IRBuilder.select)  # type: ignore[misc]


@intrinsic
def sqrt(context: Any, vector: Any) -> Any:
    return vector(vector), _create_lowering(lambda builder, x: _call_llvm(builder, "sqrt", x))


@intrinsic
def is_any_set(context: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.lane_count)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], bits), bits(0))

    return types.boolean(mask), lower


@intrinsic
def sum_lanes(context: Any, vector: Any) -> Any:
    """The sum of the elements, in double precision."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane_count = vector.lane_count
        sums = builder.fpext(values[0], ir.VectorType(ir.DoubleType(), lane_count))
        while lane_count := lane_count // 2:
            halves = ([*range(start, start + lane_count)] for start in (0, lane_count))
            sums = builder.fadd(*(_shuffle_lanes(builder, sums, sums, half) for half in halves))
        return builder.extract_element(sums, _I32(0))

    return types.float64(vector), lower


def define_bit_operation(build: Callable[..., Any]) -> Any:
    """A function of a vector's bits: `build(builder, bits, constant, mantissa_width)`."""

    @intrinsic
    def apply_operation(context: Any, vector: Any) -> Any:
        integers = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lane_count)
        width = 23 if vector.dtype == types.float32 else 52

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            bits = builder.bitcast(values[0], integers)
            result = build(
                builder, bits, lambda value: integers([value] * vector.lane_count), width
            )
            return builder.bitcast(result, values[0].type)

        return vector(vector), lower

    return apply_operation


def define_constant(single: Any, double: Any) -> Any:
    """A function of a vector that gives one of two constants, to suit the vector's precision."""

    @intrinsic
    def get_constant(context: Any, vector: Any) -> Any:
        value = single if vector.dtype == types.float32 else double
        value_type = context.resolve_value_type(value)
        return value_type(vector), lambda context, builder, *_: context.get_constant_generic(
            builder, value_type, value
        )

    return get_constant


def define_polynomial(single: list[Any], double: list[Any]) -> Any:
    """A function of a vector, from its coefficients for each precision, lowest power first."""

    @intrinsic
    def evaluate(context: Any, vector: Any) -> Any:
        def apply_horner(builder: Any, x: Any) -> Any:
            coefficients = single if vector.dtype == types.float32 else double
            result, *lower = (
                x.type([value] * vector.lane_count) for value in reversed(coefficients)
            )
            for coefficient in lower:
                result = _call_llvm(builder, "fmuladd", result, x, coefficient)
            return result

        return vector(vector), _create_lowering(apply_horner)

    return evaluate


@intrinsic
def make_pointer(context: Any, address: Any, dtype_token: Any) -> Any:
    """A pointer to numbers of the same type as `dtype_token`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return Pointer(dtype_token)(address, dtype_token), lower


@intrinsic
def get_lane_count(context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: ir.IntType(64)(SimdVector(pointer.dtype).lane_count)


@intrinsic
def broadcast_scalar(context: Any, pointer: Any, value: Any) -> Any:
    """A vector of `pointer`'s dtype, with `value` in every lane."""
    vector = SimdVector(pointer.dtype)
    return vector(pointer, value), lambda c, builder, _, values: _convert_to_vector(
        c, builder, values[1], value, vector
    )


def _cast_to_vector_pointer(builder: Any, pointer: Any, lane_count: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lane_count).as_pointer())


@intrinsic
def load(context: Any, pointer: Any) -> Any:
    vector = SimdVector(pointer.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_cast_to_vector_pointer(builder, values[0], vector.lane_count), align=1)

    return vector(pointer), lower


@intrinsic
def store(context: Any, pointer: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(
            values[1], _cast_to_vector_pointer(builder, values[0], vector.lane_count), align=1
        )

    return types.void(pointer, vector), lower


@intrinsic
def transpose_block(
    context: Any, source: Any, source_stride: Any, target: Any, target_stride: Any
) -> Any:
    """Copies the transpose of a `BLOCK_SIZE` by `BLOCK_SIZE` matrix."""
    half = BLOCK_SIZE // 2

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def get_row(pointer: Any, stride: Any, index: int) -> Any:
            start = builder.gep(pointer, [builder.mul(stride, stride.type(index))])
            return _cast_to_vector_pointer(builder, start, BLOCK_SIZE)

        rows = [
            builder.load(get_row(values[0], values[1], index), align=1)
            for index in range(BLOCK_SIZE)
        ]
        for _ in range(BLOCK_SIZE.bit_length() - 1):  # perfect shuffles
            rows = [
                _shuffle_lanes(
                    builder, a, b, [s + i // 2 + i % 2 * BLOCK_SIZE for i in range(BLOCK_SIZE)]
                )
                for a, b in zip(rows[:half], rows[half:], strict=True)
                for s in (0, half)
            ]
        for index, vector in enumerate(rows):
            builder.store(vector, get_row(values[2], values[3], index), align=1)

    return types.void(source, types.int64, target, types.int64), lower
