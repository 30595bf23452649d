"""Files that adjoin are labelled as one cloud, a mosaic, so that no seam shows.

A survey is cut into mosaics of a bounded size. Each borrows a halo from the files around it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kpconv.config import Config
from kpconv.data.source import Footprint, Source, in_metres
from kpconv.errors import KPConvError
from kpconv.io.formats import read_extent
from kpconv.tasks import task_for

# Files that overlap more are other scans of one place, or have local coordinates.
_MOST_OVERLAP = 0.25
# It bounds the temporary disk, and the work that an interruption loses.
_MOST_POINTS = 50_000_000


def with_footprints(sources: Sequence[Source], config: Config) -> list[Source]:
    """Each source must be one whole file. Its `files` gain those of its neighbours."""
    width = task_for(config).halo_width
    if len(sources) < 2 or not width:
        return list(sources)
    corners, points = zip(*(_extent(source, config) for source in sources), strict=True)
    boxes = np.array(corners)  # (files, low and high, xy)
    areas, placed = np.prod(boxes[:, 1] - boxes[:, 0], axis=1), []
    for number, (source, (low, high)) in enumerate(zip(sources, boxes, strict=True)):
        shared = np.minimum(boxes[:, 1], high) - np.maximum(boxes[:, 0], low)
        near = (shared > -width).all(axis=1) & (np.arange(len(boxes)) != number)
        apart = np.prod(shared.clip(min=0), axis=1) <= _MOST_OVERLAP * np.minimum(
            areas, areas[number]
        )
        others = tuple(sources[other] for other in np.flatnonzero(near & apart).tolist())
        footprint = Footprint(
            np.array([low - width, high + width]),
            points[number],
            others,
            bool((near & ~apart).any()),
        )
        files = source.files + tuple(other.files[0] for other in others)
        placed.append(replace(source, files=files, footprint=footprint if others else None))
    return placed


def _extent(source: Source, config: Config) -> tuple[np.ndarray, int]:
    try:
        corners, points = read_extent(source.files[0], config.columns)
        return in_metres(corners, config)[:, :2], points
    except (KPConvError, OSError):  # It is reported when its own turn comes.
        return np.full((2, 2), np.nan), 0


def plan_mosaics(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Compact groups of adjoining files, and then each other source alone."""
    joinable = [(s, s.footprint) for s in sources if s.footprint and not s.footprint.overlaps]
    if joinable:
        yield from _halve(joinable)
    yield from ([s] for s in sources if s.footprint is None or s.footprint.overlaps)


def _halve(files: list[tuple[Source, Footprint]]) -> Iterator[list[Source]]:
    if len(files) == 1 or sum(footprint.points for _, footprint in files) <= _MOST_POINTS:
        yield [source for source, _ in files]
        return
    centres = np.array([footprint.box.mean(axis=0) for _, footprint in files])
    order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
    for half in np.array_split(order, 2):
        yield from _halve([files[number] for number in sorted(half)])
