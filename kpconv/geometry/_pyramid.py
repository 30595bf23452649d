"""The multi-scale pyramid of a stacked batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kpconv.geometry._arguments import (
    Array,
    check_count,
    check_distance,
    check_lengths,
    check_points,
    float_type,
    in_kind,
    to_numpy,
)
from kpconv.geometry._engine import engine, thread_count
from kpconv.geometry._neighbors import NO_LIMIT


@dataclass(frozen=True)
class Pyramid:
    """Lists with an entry for each level; `pools` and `upsamples` have none for the last."""

    points: list[Array]  # (N_l, 3)
    lengths: list[Array]  # (B,)
    neighbors: list[Array]  # (N_l, H_l) into level l
    pools: list[Array]  # (N_l+1, H_l) into level l
    upsamples: list[Array]  # (N_l, 1): the nearest point of level l + 1


def build_pyramid(
    points: Array,
    cell_size: float,
    levels: int = 5,
    *,
    lengths: Array | None = None,
    cell_growth: float = 2.0,
    neighbor_limits: Sequence[int] | None = None,
    conv_radius: float | Sequence[float] = 2.5,
    pool_radius: float | Sequence[float] | None = None,
    threads: int | None = None,
) -> Pyramid:
    """Subsample `points` (N, 3) again and again, and search every table that a network needs.

    Level 0 is `points` as given, which should already be subsampled at `cell_size`; level l has
    cells of `cell_size * cell_growth**l`. The two radii are counted in cells of their level, and
    are one number or one for each level. `pool_radius` defaults to `conv_radius`.
    """
    xyz = check_points("points", points, check_distance("cell_size", cell_size))
    if not 1 <= cell_growth <= 16:
        raise ValueError(f"cell_growth must be from 1 to 16, got {cell_growth}")
    cells = [cell_size * cell_growth**level for level in range(check_count("levels", levels))]
    radii = _radii("conv_radius", conv_radius, cells)
    pool_radii = radii if pool_radius is None else _radii("pool_radius", pool_radius, cells)
    limits = [NO_LIMIT] * levels
    if neighbor_limits is not None:
        given = _for_each_level("neighbor_limits", neighbor_limits, levels)
        limits = [check_count("neighbor_limits", limit) for limit in given]
    dtype = float_type(to_numpy(points))
    level_points, *tables = engine().pyramid(
        xyz,
        check_lengths("lengths", lengths, len(xyz)),
        list(zip(cells, radii, pool_radii, limits, strict=True)),
        dtype is np.float32,
        thread_count(threads),
    )
    parts = [[level.astype(dtype, copy=False) for level in level_points], *tables]
    return Pyramid(*([in_kind(array, points) for array in part] for part in parts))


def _for_each_level(name: str, value: Any, levels: int) -> list[Any]:
    values = to_numpy(value)
    if values.shape not in ((), (levels,)):
        raise ValueError(f"{name} must have a value for each of {levels} levels, got {value}")
    return np.broadcast_to(values, levels).tolist()


def _radii(name: str, value: float | Sequence[float], cells: list[float]) -> list[float]:
    in_cells = _for_each_level(name, value, len(cells))
    return [check_distance(name, r) * cell for r, cell in zip(in_cells, cells, strict=True)]
