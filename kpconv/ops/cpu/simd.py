"""Short vectors for numba kernels.

numba's own vectoriser gives up on loops as short as a kernel's 15 points or a layer's 16
channels. These are LLVM vectors, which it lowers to AVX-512, AVX2 or NEON as the host allows.
Arrays must be contiguous and are addressed by a flat offset, with no bounds check.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
HALF = LANES // 2
# Those that numba compiles for, which its settings can make fewer than the host's, or none.
_CHOSEN = numba.config.CPU_FEATURES
FEATURES = set((codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))

_ELEMENTS = {
    types.float32: ir.FloatType(),
    types.int32: ir.IntType(32),
    types.boolean: ir.IntType(1),
}
_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.llvm = ir.VectorType(_ELEMENTS[dtype], lanes)
        self.suffix = f"v{lanes}{'f' if dtype == types.float32 else 'i'}32"
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def call_llvm(builder: Any, name: str, result: ir.Type, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **flags)


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), vector.llvm.as_pointer())


def as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(vector.llvm(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.lanes)(None))


def _lanewise(context: Any, builder: Any, kinds: Any, values: Any, vector: Vector) -> list:
    return [as_vector(context, builder, *pair, vector) for pair in zip(values, kinds, strict=True)]


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, vector), align=4)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector), align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic
def add_to(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, vector)
        builder.store(builder.fadd(builder.load(address, align=4), values[2]), address, align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    vector = Vector(types.float32, lanes.literal_value)
    return vector(lanes), lambda *_: vector.llvm(None)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A number in all 16 lanes, as float32 or int32."""
    vector = Vector(types.float32 if isinstance(value, types.Float) else types.int32, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return as_vector(context, builder, values[0], value, vector)

    return vector(value), emit


@intrinsic
def count_from(_: Any, first: Any) -> Any:
    """first, first + 1, ..., first + 15."""
    vector = Vector(types.int32, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = as_vector(context, builder, values[0], first, vector)
        return builder.add(start, vector.llvm(list(range(LANES))))

    return vector(first), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c; b and c may be numbers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _lanewise(context, builder, signature.args, values, a)
        return call_llvm(builder, f"llvm.fmuladd.{a.suffix}", a.llvm, *operands)

    return a(a, b, c), emit


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.{vector.suffix}", vector.llvm, *values)

    return vector(vector), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` may be a number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _lanewise(context, builder, signature.args, values, otherwise)
        return builder.select(*operands)

    return otherwise(mask, chosen, otherwise), emit


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(lanes))(lanes))


def _marked_first(builder: Any, bits: Any) -> Any:
    """For a mask of 8 bits, the lanes that it marks and then the others, from a table."""
    orders = bytearray(
        lane
        for mask in range(2**HALF)
        for lane in sorted(range(HALF), key=lambda lane: not mask >> lane & 1)
    )
    constant = ir.ArrayType(ir.IntType(8), len(orders))(orders)
    table = builder.module.globals.get("marked_first") or cgutils.global_constant(
        builder.module, "marked_first", constant
    )
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), HALF).as_pointer())
    return builder.zext(builder.load(builder.gep(rows, [bits]), align=1), ir.VectorType(_INT, HALF))


@intrinsic
def store_marked(_: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Store the lanes that `mask` marks, side by side. The rest of 16 places are overwritten."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if "+avx512f" in FEATURES or "+avx2" not in FEATURES:
            name = f"llvm.experimental.vector.compress.{vector.suffix}"
            packed = call_llvm(builder, name, vector.llvm, *values[2:], vector.llvm(ir.Undefined))
            builder.store(packed, _address(context, builder, signature, values, vector), align=4)
            return
        # AVX2 has no such instruction, and LLVM would move the lanes one by one.
        half, place = Vector(types.int32, HALF), values[1]
        for lanes in ([*range(HALF)], [*range(HALF, LANES)]):
            bits = builder.bitcast(_pick(builder, values[3], lanes), ir.IntType(HALF))
            bits = builder.zext(bits, place.type)
            words = builder.bitcast(_pick(builder, values[2], lanes), half.llvm)
            order = _marked_first(builder, bits)
            packed = call_llvm(builder, "llvm.x86.avx2.permd", half.llvm, words, order)
            address = _address(context, builder, signature, [values[0], place], half)
            builder.store(packed, address, align=4)
            place = builder.add(place, builder.ctpop(bits))

    return types.none(array, types.intp, vector, mask), emit


@intrinsic
def repeat_lanes(_: Any, quad: Any) -> Any:
    """a b c d becomes a a a a b b b b c c c c d d d d."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _pick(builder, values[0], [lane // 4 for lane in range(LANES)])

    return Vector(quad.dtype, LANES)(quad), emit


@intrinsic
def sum_quads(_: Any, vector: Any) -> Any:
    """The sums of each four consecutive lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        for lanes in (LANES, HALF):
            sums = builder.fadd(*(_pick(builder, sums, [*range(i, lanes, 2)]) for i in (0, 1)))
        return sums

    return Vector(vector.dtype, 4)(vector), emit


@intrinsic
def count_true(_: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.lanes))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.intp)))

    return types.intp(mask), emit


@intrinsic
def smallest(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fmin.{vector.suffix}"
        return call_llvm(builder, name, ir.FloatType(), values[0])

    return types.float32(vector), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.{vector.suffix}", ir.FloatType()(0.0)
        return call_llvm(builder, name, zero.type, zero, values[0], fastmath=("reassoc",))

    return types.float32(vector), emit


def _define_operator(function: Callable, build: Callable, is_comparison: bool = False) -> None:
    """Define `vector OP other`, where `other` is a float vector or a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(builder, *_lanewise(context, builder, signature.args, values, left))

        return (Vector(types.boolean, left.lanes) if is_comparison else left)(left, right), emit

    def implement(left: Any, right: Any) -> Any:
        if not isinstance(left, Vector):
            return None

        def call(left: Any, right: Any) -> Any:
            return apply(left, right)

        return call

    overload(function)(implement)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.le, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), True)
_define_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), True)
