"""The pyramid that an architecture needs."""

import numpy as np

from kpconv._architectures import BALLS, ends_level, links_of, starts_level
from kpconv.config import Config
from kpconv.geometry import (
    Pyramid,
    build_pyramid,
    farthest_points,
    grid_subsample,
    nearest_neighbors,
    radius_neighbors,
)

_THREADS = 1  # Prefetch threads already run side by side.


def pyramid_for(points: np.ndarray, lengths: np.ndarray, config: Config) -> Pyramid:
    builders = {"balls": _linked_by_balls, "cells": _linked_by_cells, "samples": _linked_by_samples}
    (link,) = links_of(config.architecture) or ["balls"]
    return builders[link](points, lengths, config)


def _linked_by_balls(points: np.ndarray, lengths: np.ndarray, config: Config) -> Pyramid:
    """A table is wider where a kernel deforms."""
    radii = {strided: [config.conv_radius] * config.levels for strided in (False, True)}
    level = 0
    for block in config.architecture:
        if "_deformable" in block:
            radii[starts_level(block)][level] = config.deform_radius
        level += starts_level(block) - ends_level(block)
    return build_pyramid(
        points,
        config.cell_size,
        config.levels,
        lengths=lengths,
        cell_growth=config.cell_growth,
        neighbor_limits=config.neighbor_limits or None,
        conv_radius=radii[False],
        pool_radius=radii[True],
        threads=_THREADS,
    )


def _linked_by_cells(points: np.ndarray, lengths: np.ndarray, config: Config) -> Pyramid:
    """A point is pooled into its own cell, and gets that cell's features back."""
    pyramid = Pyramid([points], [lengths.astype(np.int32)], [], [], [])
    for level in range(1, config.levels):
        cells = grid_subsample(points, config.cell_at(level), lengths=lengths, threads=_THREADS)
        points, lengths = cells.points, cells.lengths
        pyramid.points.append(points)
        pyramid.lengths.append(lengths)
        pyramid.pools.append(_members(cells.inverse))
        pyramid.upsamples.append(cells.inverse[:, None])
    for level, (xyz, sizes) in enumerate(zip(pyramid.points, pyramid.lengths, strict=True)):
        radius = config.conv_radius * config.cell_at(level)
        limit = config.neighbor_limits[level] if config.neighbor_limits else None
        pyramid.neighbors.append(
            radius_neighbors(xyz, xyz, radius, limit, sizes, sizes, threads=_THREADS)
        )
    return pyramid


def _members(cell_of_point: np.ndarray) -> np.ndarray:
    """The points of each cell. A short row repeats its last: padding would count as a zero."""
    order, sizes = np.argsort(cell_of_point).astype(np.int32), np.bincount(cell_of_point)
    ends = sizes.cumsum()[:, None]
    return order[np.minimum(ends - sizes[:, None] + np.arange(sizes.max()), ends - 1)]


def _linked_by_samples(points: np.ndarray, lengths: np.ndarray, config: Config) -> Pyramid:
    """PointNet++'s. A level keeps the share of points that larger cells would keep of a surface."""
    pyramid = Pyramid([points], [lengths.astype(np.int32)], [], [], [])
    for level, block in enumerate(filter(starts_level, config.architecture)):
        counts = np.ceil(lengths / config.cell_growth**2).astype(np.int32)
        # In their old order, which keeps near points near in memory.
        centres = points[np.sort(farthest_points(points, counts, lengths, threads=_THREADS))]
        radius, tables = config.conv_radius * config.cell_at(level), []
        for scale, members in BALLS[block]:
            stacks = {"query_lengths": counts, "support_lengths": lengths, "threads": _THREADS}
            within = radius_neighbors(centres, points, scale * radius, **stacks)
            tables.append(_spread_over_ball(within, len(points), members))
        pyramid.pools.append(np.hstack(tables))
        pyramid.upsamples.append(
            nearest_neighbors(points, centres, 3, lengths, counts, threads=_THREADS)
        )
        points, lengths = centres, counts
        pyramid.points.append(points)
        pyramid.lengths.append(lengths)
    pyramid.neighbors.extend(np.arange(len(xyz), dtype=np.int32)[:, None] for xyz in pyramid.points)
    return pyramid


def _spread_over_ball(within: np.ndarray, padding: int, members: int) -> np.ndarray:
    """Evenly from the nearest to the farthest; the nearest alone would shrink a full ball.

    A ball with too few points repeats them, which changes no maximum.
    """
    sizes = (within < padding).sum(axis=1, keepdims=True)
    return np.take_along_axis(within, np.arange(members) * sizes // members, axis=1)
