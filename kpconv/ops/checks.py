"""Checks the arguments of ops, so that a kernel never reads out of bounds."""

import torch
from torch import Tensor


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A letter in `shape` stands for any size."""
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({wanted_shape}), got {tuple(tensor.shape)}")


def check_table(name: str, table: Tensor, supports: int) -> Tensor:
    check_shape(name, table, "Q", "H")
    if table.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {table.dtype}")
    if table.shape[1] == 0:
        return table.new_full((table.shape[0], 1), supports)
    # On a GPU the look would stall the step, and a traced tensor has no values.
    if table.is_cpu and not torch.compiler.is_compiling() and table.numel():
        low, high = (int(bound) for bound in table.aminmax())
        if low < 0 or high > supports:
            raise ValueError(
                f"{name} holds the index {low if low < 0 else high}, but with {supports} supports "
                f"indices run from 0 to {supports}, the last being padding"
            )
    return table


def check_positions(queries: Tensor, supports: Tensor, neighbors: Tensor) -> Tensor:
    """Returns the table of neighbours, with one column at least."""
    check_shape("supports", supports, "S", 3)
    check_shape("queries", queries, "Q", 3)
    check_shape("neighbors", neighbors, queries.shape[0], "H")
    return check_table("neighbors", neighbors, supports.shape[0])
