"""The innermost loop of the matrix product: a block of the result, held in vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kpconv.ops.cpu.simd import FEATURES, Vector, as_vector, call_llvm

REGISTER_LANES = 16 if "+avx512f" in FEATURES else 8
_INT, _FLOAT = ir.IntType(32), ir.FloatType()


def define_microkernel(rows: int, vectors: int, lanes: int) -> Any:
    """A function (a, panel, c, add) that sets c to a @ panel, or adds that to it.

    `a` and `c` are `Matrix` views of up to `rows` rows. `panel` is the address of contiguous rows
    of `vectors * lanes` floats. Only a block of one vector may be narrower than its panel.
    """
    vector = Vector(types.float32, lanes)
    pointer, zero = vector.llvm.as_pointer(), vector.llvm(None)
    multiply_add = f"llvm.fmuladd.{vector.suffix}"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, c = (cgutils.unpack_tuple(builder, values[i]) for i in (0, 2))
        size, add = a[0].type, values[3]

        def at(address: Any, floats: Any) -> Any:
            return builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [floats])

        def start_of_row(matrix: Any, row: int) -> Any:
            # Missing rows repeat the last one, and so write the same values again.
            last = builder.sub(matrix[1], size(1))
            kept = builder.select(builder.icmp_signed("<", size(row), last), size(row), last)
            return at(matrix[0], builder.mul(kept, matrix[3]))

        def vector_at(start: Any, number: int) -> Any:
            return builder.bitcast(builder.gep(start, [size(number * lanes)]), pointer)

        a_rows = [start_of_row(a, row) for row in range(rows)]
        places = [vector_at(start_of_row(c, r), v) for r in range(rows) for v in range(vectors)]
        sums = [cgutils.alloca_once_value(builder, zero) for _ in places]
        width = as_vector(context, builder, c[2], types.intp, Vector(types.int32, lanes))
        inside = builder.icmp_signed("<", width.type(list(range(lanes))), width)
        masked = f"{vector.suffix}.p0"

        with builder.if_then(add):
            for place, total in zip(places, sums, strict=True):
                if vectors == 1:
                    name = f"llvm.masked.load.{masked}"
                    held = call_llvm(builder, name, vector.llvm, place, _INT(4), inside, zero)
                else:
                    held = builder.load(place, align=4)
                builder.store(held, total)

        with cgutils.for_range(builder, a[2]) as loop:
            panel_row = at(values[1], builder.mul(loop.index, size(vectors * lanes)))
            right = [builder.load(vector_at(panel_row, v), align=4) for v in range(vectors)]
            column = builder.mul(loop.index, a[4])
            for row, start in enumerate(a_rows):
                number = builder.load(builder.gep(start, [column]))
                left = as_vector(context, builder, number, types.float32, vector)
                for factor, total in zip(right, sums[row * vectors :], strict=False):
                    updated = call_llvm(
                        builder, multiply_add, vector.llvm, left, factor, builder.load(total)
                    )
                    builder.store(updated, total)

        # A masked store is slow on AVX2, so only a narrow block uses it.
        with builder.if_else(builder.icmp_signed("<", c[2], size(lanes))) as (narrow, whole):
            with narrow:
                name = f"llvm.masked.store.{masked}"
                for place, total in zip(places, sums, strict=True) if vectors == 1 else ():
                    stored = builder.load(total), place, _INT(4), inside
                    call_llvm(builder, name, ir.VoidType(), *stored)
            with whole:
                for place, total in zip(places, sums, strict=True):
                    builder.store(builder.load(total), place, align=4)

    @intrinsic
    def microkernel(_: Any, a: Any, panel: Any, c: Any, add: Any) -> Any:
        return types.none(a, types.intp, c, types.boolean), emit

    return microkernel


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer that a kernel can index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], _FLOAT.as_pointer())

    return types.CPointer(types.float32)(types.intp), emit
