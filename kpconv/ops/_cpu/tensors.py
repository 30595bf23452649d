"""Makes tensors, and puts them in the one form that the kernels are compiled for."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def new_floats(rows: int, columns: int) -> Tensor:
    """Uninitialised. A large one asks for huge pages: faulting in small ones takes longer than
    most kernels do.
    """
    values = torch.empty(rows, columns, dtype=torch.float32, device="cpu")
    if _madvise is not None and 4 * rows * columns >= 2 * _HUGE_PAGE:
        skipped = -values.data_ptr() % mmap.PAGESIZE
        start, size = values.data_ptr() + skipped, values.nbytes - skipped
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return values


def as_table(table: Tensor) -> Tensor:
    return table.to(torch.int32).contiguous()


def pad_channels(values: Tensor, multiple: int, dim: int = 1) -> Tensor:
    """Append zeros along `dim` until whole vectors fit."""
    missing = -values.shape[dim] % multiple
    if missing == 0:
        return values.contiguous()
    return torch.nn.functional.pad(values, [0, 0] * (values.ndim - 1 - dim) + [0, missing])
