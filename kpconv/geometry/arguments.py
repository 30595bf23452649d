"""Checks and converts what callers pass, so that the C++ code sees only plain, valid arrays."""

import math
import operator
import sys
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a tensor

NO_LIMIT = 0  # as a table's width: as wide as its fullest row
_MOST_POINTS = 2**31 - 1  # Tables are int32.
_MOST_CELLS_FROM_ORIGIN = 1e11  # Beyond it float64 no longer places a point in its cell.


def _is_tensor(value: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Array) -> np.ndarray:
    if not _is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()


def in_kind(result: np.ndarray, like: Array) -> Array:
    return sys.modules["torch"].from_numpy(result).to(like.device) if _is_tensor(like) else result


def float_type(value: np.ndarray) -> type[np.floating]:
    """float32 for what it holds exactly, such as uint8 colours; otherwise float64."""
    return np.float32 if np.can_cast(value.dtype, np.float32) else np.float64


def check_distance(name: str, value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_count(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def check_points(name: str, value: Array, cell_size: float = math.inf) -> np.ndarray:
    points = to_numpy(value)
    if points.dtype != np.float32:  # That is checked as it is, in half the time.
        points = points.astype(np.float64, copy=False)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"{name} must have shape (N, 3), got {points.shape}")
    if len(points) > _MOST_POINTS:
        raise ValueError(f"{name} has {len(points):,} points; the limit is {_MOST_POINTS:,}")
    farthest = float(max(points.max(initial=0.0), -points.min(initial=0.0)))
    if not math.isfinite(farthest):
        count = np.count_nonzero(~np.isfinite(points).all(axis=1))
        raise ValueError(f"{name} must be finite, but {count} of {len(points)} points are not")
    if farthest > _MOST_CELLS_FROM_ORIGIN * cell_size:
        raise ValueError(
            f"{name} has a coordinate of {farthest:g}, too large for steps of {cell_size:g}"
        )
    return np.ascontiguousarray(points, dtype=np.float64)


def check_lengths(name: str, value: Array | None, total: int) -> list[int]:
    if value is None:
        return [total]
    lengths = to_numpy(value)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers, got {lengths!r}")
    counts = lengths.tolist()
    if min(counts, default=0) < 0 or sum(counts) != total:
        raise ValueError(f"{name} must be counts that sum to the {total} points, got {lengths}")
    return counts


def lengths_from_batch(batch: Array) -> Array:
    """Turn a PyTorch Geometric `batch` vector into the lengths that these functions take.

    Args:
        batch: (N,) the item of each point, in ascending order.

    Returns:
        (B,) int32, the number of points of each item.

    Raises:
        ValueError: `batch` is not a vector of ascending integers.
    """
    items = to_numpy(batch)
    if items.ndim != 1 or items.dtype.kind not in "iu" or (items[1:] < items[:-1]).any():
        raise ValueError("batch must be a vector of item numbers in ascending order")
    return in_kind(np.bincount(items).astype(np.int32), batch)


def times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`rows @ matrix` for (N, 3), without BLAS, whose threads would spin beside the network's."""
    return rows[:, :1] * matrix[0] + rows[:, 1:2] * matrix[1] + rows[:, 2:] * matrix[2]
