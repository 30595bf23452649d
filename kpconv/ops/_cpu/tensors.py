"""Makes tensors, and puts them in the one form that the kernels are compiled for."""

import torch
from torch import Tensor


def new_floats(rows: int, columns: int) -> Tensor:
    """Uninitialised, whatever torch's default type and device are."""
    return torch.empty(rows, columns, dtype=torch.float32, device="cpu")


def as_table(table: Tensor) -> Tensor:
    return table.to(torch.int32).contiguous()


def pad_channels(values: Tensor, multiple: int, dim: int = 1) -> Tensor:
    """Append zeros along `dim` until whole vectors fit."""
    missing = -values.shape[dim] % multiple
    if missing == 0:
        return values.contiguous()
    return torch.nn.functional.pad(values, [0, 0] * (values.ndim - 1 - dim) + [0, missing])
