"""The multi-scale pyramid of a stacked batch, in each of the kinds that networks need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kpconv.geometry.arguments import (
    NO_LIMIT,
    Array,
    check_count,
    check_distance,
    check_lengths,
    check_points,
    float_type,
    in_kind,
    to_numpy,
)
from kpconv.geometry.extension import extension
from kpconv.geometry.neighbors import nearest_neighbors, own_neighbors, radius_neighbors
from kpconv.geometry.sampling import farthest_points, grid_subsample
from kpconv.runtime import thread_count
from kpconv.specs import PyramidSpec, links_of

Stack = tuple[np.ndarray, np.ndarray]  # points, and the length of each item
_NEAREST = 20  # neighbours, where the settings give no number


@dataclass(frozen=True)
class Pyramid:
    """A stack of B items at several scales. Level l has N_l points, and tables are int32.

    Args:
        points: For each level, (N_l, 3) positions.
        lengths: For each level, (B,) the number of points of each item.
        neighbors: For each level, (N_l, H_l) indices into that level, padded with N_l.
        pools: For each level but the last, (N_l+1, H_l) indices into level l, padded with N_l.
        upsamples: For each level but the last, (N_l, 1) the nearest point of level l + 1.
    """

    points: list[Array]
    lengths: list[Array]
    neighbors: list[Array]
    pools: list[Array]
    upsamples: list[Array]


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
    """Subsample points again and again, and search every table that a network needs.

    Args:
        points: (N, 3) positions, already subsampled at `cell_size`. They are level 0.
        cell_size: The side of a cell at level 0, in the unit of the points.
        levels: How many levels to build.
        lengths: (B,) the number of points of each stacked item. By default there is one item.
        cell_growth: The ratio of one level's cells to the last one's, from 1 to 16.
        neighbor_limits: For each level, the width of its tables. By default they fit every row.
        conv_radius: The radius of `neighbors`, in cells: one number, or one for each level.
        pool_radius: The same for `pools`. By default, `conv_radius`.
        threads: By default torch's number, or all cores if torch is not loaded.

    Returns:
        The points and the tables of every level.

    Raises:
        ValueError: A shape, a length or a size is not valid, or a position is not finite.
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
    level_points, *tables = extension().pyramid(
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


def pyramid_for(
    points: np.ndarray,
    lengths: np.ndarray,
    spec: PyramidSpec,
    context: Stack | None = None,
    ordered: bool = True,
) -> Pyramid:
    """The pyramid that a network's blocks need, on one thread: batches are built on several.

    `context` takes the place of the level that a context block starts. Our own networks do not need
    their neighbours `ordered`.
    """
    (link,) = links_of(spec.blocks) or ["balls"]
    if link == "cells":
        return _linked_by_cells(points, lengths, spec, context, ordered)
    return (_linked_by_balls if link == "balls" else _linked_by_samples)(points, lengths, spec)


def _linked_by_balls(points: np.ndarray, lengths: np.ndarray, spec: PyramidSpec) -> Pyramid:
    """A table is wider where a kernel deforms."""
    conv_radii, pool_radii = ([spec.conv_radius] * len(spec.cells) for _ in range(2))
    for block in spec.blocks:
        if block.deformable:
            (pool_radii if block.step else conv_radii)[block.level] = spec.deform_radius
    return build_pyramid(
        points,
        spec.cells[0],
        len(spec.cells),
        lengths=lengths,
        cell_growth=spec.cell_growth,
        neighbor_limits=spec.limits or None,
        conv_radius=conv_radii,
        pool_radius=pool_radii,
        threads=1,
    )


def _linked_by_cells(
    points: np.ndarray, lengths: np.ndarray, spec: PyramidSpec, context: Stack | None, ordered: bool
) -> Pyramid:
    """A point is pooled into its own cell, and gets that cell's features back."""
    pyramid = Pyramid([points], [lengths.astype(np.int32)], [], [], [])
    for level, cell_size in enumerate(spec.cells[1:], 1):
        if context is not None and level == spec.context_level:
            parents = nearest_neighbors(points, context[0], 1, lengths, context[1], threads=1)[:, 0]
            points, lengths = context
        else:
            cells = grid_subsample(points, cell_size, lengths=lengths, threads=1)
            points, lengths, parents = cells.points, cells.lengths, cells.inverse
        pyramid.points.append(points)
        pyramid.lengths.append(lengths.astype(np.int32))
        pyramid.pools.append(_members(parents, len(points)))
        pyramid.upsamples.append(parents[:, None])
    for level, (xyz, sizes) in enumerate(zip(pyramid.points, pyramid.lengths, strict=True)):
        radius = spec.conv_radius * spec.cells[level]
        limit = spec.limits[level] if spec.limits else None
        pyramid.neighbors.append(
            nearest_neighbors(xyz, xyz, limit or _NEAREST, sizes, sizes, threads=1)
            if spec.takes_nearest
            else own_neighbors(xyz, sizes, radius, limit, ordered)
        )
    return pyramid


def _members(cell_of_point: np.ndarray, cells: int) -> np.ndarray:
    """The points of each cell. A short row repeats its last: padding would count as a zero."""
    order = np.argsort(cell_of_point).astype(np.int32)
    sizes = np.bincount(cell_of_point, minlength=cells).astype(np.int32)
    ends = sizes.cumsum(dtype=np.int32)[:, None]
    columns = np.arange(sizes.max(), dtype=np.int32)
    table = order.take(np.minimum(ends - sizes[:, None] + columns, ends - 1))
    table[sizes == 0] = len(order)  # context cells beyond the crop
    return table


def _linked_by_samples(points: np.ndarray, lengths: np.ndarray, spec: PyramidSpec) -> Pyramid:
    """For PointNet++. A level keeps as many points as larger cells would keep of a surface."""
    pyramid = Pyramid([points], [lengths.astype(np.int32)], [], [], [])
    for block in (block for block in spec.blocks if block.step > 0):
        counts = np.ceil(lengths / spec.cell_growth**2).astype(np.int32)
        # In their old order, which keeps near points near in memory.
        centres = points[np.sort(farthest_points(points, counts, lengths, threads=1))]
        radius, tables = spec.conv_radius * spec.cells[block.level], []
        for scale, members in block.balls:
            stacks = {"query_lengths": counts, "support_lengths": lengths, "threads": 1}
            within = radius_neighbors(centres, points, scale * radius, **stacks)
            tables.append(_spread_over_ball(within, len(points), members))
        pyramid.pools.append(np.hstack(tables))
        pyramid.upsamples.append(nearest_neighbors(points, centres, 3, lengths, counts, threads=1))
        points, lengths = centres, counts
        pyramid.points.append(points)
        pyramid.lengths.append(lengths)
    pyramid.neighbors.extend(np.arange(len(xyz), dtype=np.int32)[:, None] for xyz in pyramid.points)
    return pyramid


def _spread_over_ball(within: np.ndarray, padding: int, members: int) -> np.ndarray:
    """Pick `members` points of each ball, evenly from its nearest to its farthest.

    Taking only the nearest would make a crowded ball smaller. A ball with too few points repeats
    them, which changes no maximum.
    """
    sizes = (within < padding).sum(axis=1, keepdims=True)
    return np.take_along_axis(within, np.arange(members) * sizes // members, axis=1)
