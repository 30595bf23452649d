"""The matrix product of the fused back end.

torch's comes from MKL, which on AMD processors runs at under half their speed, and at a tenth on
the narrow matrices of a small network. There we use our own; everywhere else, torch's.
"""

from collections.abc import Callable

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from kpconv.ops.cpu.launcher import inline, kernel, new_floats, share, thread_count
from kpconv.ops.cpu.microkernel import REGISTER_LANES, define_microkernel, floats_at
from kpconv.ops.cpu.simd import FEATURES

# A view: address, rows, columns, and the floats from one row and from one column to the next.
Matrix = tuple[int, int, int, int, int]

USES_OWN_PRODUCT = {"+sse4a", "+avx2", "+fma"} <= FEATURES  # Only AMD has SSE4a.
# The microkernel takes three quarters of the vector registers: AVX-512 has 32 of them, AVX2 16.
_LANES, _WIDEST = REGISTER_LANES, REGISTER_LANES // 4
_DEPTH = 256  # A panel of b this deep stays near the core,
_BLOCK_ROWS, _BLOCK_COLUMNS = 384, 256  # and these blocks of a and c in the level-2 cache.
_PANEL_FLOATS = _DEPTH * _WIDEST * _LANES
_SMALL_RESULT = 1 << 16


@inline
def _part(m: Matrix, row: int, rows: int, column: int, columns: int) -> Matrix:
    address = m[0] + 4 * (row * m[3] + column * m[4])
    return address, min(rows, m[1] - row), min(columns, m[2] - column), m[3], m[4]


def _define_panel_product(rows: int, vectors: int) -> Callable[..., int]:
    microkernel, width = define_microkernel(rows, vectors, _LANES), vectors * _LANES

    @inline
    def multiply_panel(a: Matrix, b: Matrix, c: Matrix, column: int, add: bool, panel: int) -> int:
        b = _part(b, 0, b[1], column, width)
        source, packed = floats_at(b[0]), floats_at(panel)
        if b[4] == 1 and b[2] == width:
            for k in range(b[1]):
                for j in range(width):
                    packed[k * width + j] = source[k * b[3] + j]
        else:
            for j in range(width):
                for k in range(b[1]):
                    packed[k * width + j] = source[k * b[3] + j * b[4]] if j < b[2] else 0
        for row in range(0, c[1], rows):
            microkernel(
                _part(a, row, rows, 0, a[2]), panel, _part(c, row, rows, column, width), add
            )
        return column + width

    return multiply_panel


_wide_panel = _define_panel_product(6, _WIDEST)
_double_panel = _define_panel_product(8 if _WIDEST > 2 else 6, 2)
_narrow_panel = _define_panel_product(8, 1)


@numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _multiply(a: Matrix, b: Matrix, c: Matrix, add: bool, panel: int) -> None:
    for row in range(0, c[1], _BLOCK_ROWS):
        for first_column in range(0, c[2], _BLOCK_COLUMNS):
            out = _part(c, row, _BLOCK_ROWS, first_column, _BLOCK_COLUMNS)
            for k in range(0, max(a[2], 1), _DEPTH):
                left = _part(a, row, _BLOCK_ROWS, k, _DEPTH)
                right = _part(b, k, _DEPTH, first_column, _BLOCK_COLUMNS)
                column, adds = 0, add or k > 0
                while column + _WIDEST * _LANES <= out[2]:
                    column = _wide_panel(left, right, out, column, adds, panel)
                if column + 2 * _LANES <= out[2]:
                    column = _double_panel(left, right, out, column, adds, panel)
                while column < out[2]:
                    column = _narrow_panel(left, right, out, column, adds, panel)


@kernel
def _multiply_shares(
    a: Matrix, b: Matrix, c: Matrix, add: bool, by_depth: bool, threads: int
) -> None:
    """With `by_depth`, c has room for a whole result from each thread."""
    for thread in prange(threads):
        scratch = np.empty(_PANEL_FLOATS + _LANES, np.float32)
        panel = (np.intp(scratch.ctypes.data) + 63) & -64
        row, rows, k, depth, column, columns = 0, a[1], 0, a[2], 0, b[2]
        if by_depth:
            k, end = share(depth, thread, threads)
            depth = end - k
        elif rows >= columns:
            row, end = share(rows, thread, threads)
            rows = end - row
        else:
            begin, end = share(-(-columns // 64), thread, threads)
            column, columns = 64 * begin, 64 * (end - begin)
        out = _part(c, row + by_depth * np.intp(thread) * rows, rows, column, columns)
        _multiply(
            _part(a, row, rows, k, depth), _part(b, k, depth, column, columns), out, add, panel
        )
        scratch[0] = 0  # keeps it alive until here


def _view(matrix: Tensor) -> Matrix:
    (rows, columns), (row_step, column_step) = matrix.shape, matrix.stride()
    return matrix.data_ptr(), rows, columns, row_step, column_step


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """a @ b, written or added to `out`, whose rows must be contiguous. No gradient is recorded."""
    (rows, depth), columns = a.shape, b.shape[1]
    if out is None:
        out = new_floats(rows, columns)
    if b.shape[0] != depth or out.shape != (rows, columns):
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if not USES_OWN_PRODUCT:
        return torch.addmm(out, a, b, beta=int(add), out=out)
    threads = thread_count()
    if rows * columns <= _SMALL_RESULT and depth > max(rows, columns, _DEPTH * threads):
        parts = new_floats(threads * rows, columns)
        _multiply_shares(_view(a), _view(b), _view(parts), False, True, threads)
        total = parts.view(threads, rows, columns).sum(dim=0)
        return out.add_(total) if add else out.copy_(total)
    _multiply_shares(_view(a), _view(b), _view(out), add, False, threads)
    return out
