"""Files that adjoin are labelled as one cloud, a mosaic, so that no seam shows.

A survey is cut into mosaics of a bounded size. Each borrows a halo from the files around it.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kpconv.crs import horizontal_system
from kpconv.data.frame import LOCAL_REACH, frame_of
from kpconv.data.source import Footprint, Source
from kpconv.errors import KPConvError
from kpconv.io.formats import read_chunks, read_extent
from kpconv.progress import warn_once
from kpconv.settings import CellSettings

# Files that overlap more are other scans of one place, or have local coordinates.
_MOST_OVERLAP = 0.25
# It bounds the temporary disk, and the work that an interruption loses.
MOST_POINTS_IN_A_MOSAIC = 50_000_000


class _Extent(NamedTuple):
    box: np.ndarray  # (2, 2) in metres: the lowest and the highest x and y
    points: int
    system: tuple | None  # what must be the same for two files' coordinates to compare
    is_georeferenced: bool = False


def with_footprints(
    sources: Sequence[Source],
    settings: CellSettings,
    width: float,
    join_overlaps: bool = False,
) -> list[Source]:
    """Find each file's neighbours within `width` metres, whose files are added to its own `files`.

    Each source must be one whole file. With `join_overlaps`, georeferenced files are one scene
    however they overlap.
    """
    if len(sources) < 2 or not width:
        return list(sources)
    extents = [_extent(source, settings, trust_header=True) for source in sources]
    # A header may have the box of the survey that its file was cut from, or of a stray point.
    for number, (_, overlapping) in enumerate(list(_relations(extents, width))):
        if overlapping.any():
            extents[number] = _extent(sources[number], settings, trust_header=False)

    land = functools.lru_cache(256)(lambda number: _occupied_squares(sources[number], settings))
    placed, separate = [], []
    for number, (adjoining, overlapping) in enumerate(_relations(extents, width)):
        source, extent = sources[number], extents[number]
        for other in np.flatnonzero(overlapping).tolist() if extent.is_georeferenced else ():
            # The boxes of a diagonal corridor's files overlap, though their points do not.
            if join_overlaps or not _share_land(land(number), land(other)):
                adjoining[other], overlapping[other] = True, False
        others = tuple(sources[other] for other in np.flatnonzero(adjoining).tolist())
        box = extent.box + np.array([[-width], [width]])
        footprint = Footprint(box, extent.points, others, bool(overlapping.any()), extent.system)
        files = source.files + tuple(other.files[0] for other in others)
        placed.append(replace(source, files=files, footprint=footprint if others else None))
        separate += [source.name] * footprint.overlaps
    if separate:
        warn_once(
            f"{len(separate):,} files, such as {separate[0]}, overlap another by more than a "
            "quarter. Such files are labelled as separate scenes, without each other's points."
        )
    if len({extent.system for extent in extents} - {None}) > 1:
        warn_once(
            "The files are in several coordinate systems. Only those in the same one lend each "
            "other a halo, so the others may differ along their edges."
        )
    return placed


def _relations(extents: list[_Extent], width: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each file, which of the others adjoin it, and which cover the same land."""
    boxes, kinds = np.array([extent.box for extent in extents]), list({e.system for e in extents})
    systems = np.array([kinds.index(extent.system) for extent in extents])
    areas = np.prod(boxes[:, 1] - boxes[:, 0], axis=1)
    for number, (low, high) in enumerate(boxes):
        shared = np.minimum(boxes[:, 1], high) - np.maximum(boxes[:, 0], low)
        near = (shared > -width).all(axis=1) & (systems == systems[number])
        near[number] = False
        most = _MOST_OVERLAP * np.minimum(areas, areas[number])
        apart = np.prod(shared.clip(min=0), axis=1) <= most
        yield near & apart, near & ~apart


def _occupied_squares(source: Source, settings: CellSettings) -> np.ndarray:
    """Seen from above, the squares that hold a file's points, each as one complex number."""
    side, squares = settings.bucket_size, [np.empty(0, complex)]
    with contextlib.suppress(KPConvError, OSError):  # It is reported when its own turn comes.
        for cloud in read_chunks(source.files[0], settings.columns, needed=()):
            xy = frame_of(cloud, settings).in_metres(cloud.xyz)[:, :2]
            squares.append(np.unique(xy // side @ [1, 1j]))
    return np.unique(np.concatenate(squares))


def _share_land(first: np.ndarray, second: np.ndarray) -> bool:
    shared = np.intersect1d(first, second, assume_unique=True)
    return len(shared) > _MOST_OVERLAP * min(len(first), len(second))


def _extent(source: Source, settings: CellSettings, trust_header: bool) -> _Extent:
    try:
        cloud, corners, points = read_extent(source.files[0], settings.columns, trust_header)
        frame = frame_of(cloud, settings)
    except (KPConvError, OSError):  # It is reported when its own turn comes.
        return _Extent(np.full((2, 2), np.nan), 0, None)
    xy = frame.in_metres(np.array(list(itertools.product(*corners.T))))[:, :2]
    system = frame, horizontal_system(cloud.crs)
    box = np.array([xy.min(axis=0), xy.max(axis=0)])
    return _Extent(box, points, system, _is_georeferenced(cloud.crs, box))


def _is_georeferenced(crs: str | None, box: np.ndarray) -> bool:
    return bool(crs) or bool(np.abs(box).max() > LOCAL_REACH)


def stand_alone(boxes: np.ndarray, crs: str | None) -> list[bool]:
    """Of (N, 2, 2) boxes in metres: those that overlap another only for want of map coordinates."""
    extents = [_Extent(box, 0, (), _is_georeferenced(crs, box)) for box in boxes]
    if all(extent.is_georeferenced for extent in extents):
        return [False] * len(extents)
    pairs = zip(extents, _relations(extents, 1), strict=True)
    return [not extent.is_georeferenced and bool(others.any()) for extent, (_, others) in pairs]


def plan_mosaics(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Compact groups of adjoining files, and then each other source alone."""
    by_system = defaultdict(list)
    for source in sources:
        if source.footprint and not source.footprint.overlaps:
            by_system[source.footprint.system].append((source, source.footprint))
    for joinable in by_system.values():
        yield from _halve(joinable)
    yield from ([s] for s in sources if s.footprint is None or s.footprint.overlaps)


def _halve(files: list[tuple[Source, Footprint]]) -> Iterator[list[Source]]:
    if (
        len(files) == 1
        or sum(footprint.points for _, footprint in files) <= MOST_POINTS_IN_A_MOSAIC
    ):
        yield [source for source, _ in files]
        return
    order = _along_the_longer_side(np.array([footprint.box.mean(axis=0) for _, footprint in files]))
    for half in np.array_split(order, 2):
        yield from _halve([files[number] for number in sorted(half)])


def shard_of(sources: Sequence[Source], index: int, count: int) -> list[Source]:
    """One of `count` shares with about as many files each.

    A share's files lie together, so it reads few of the others for its halo.
    """
    boxes = [source.footprint.box if source.footprint else np.zeros((2, 2)) for source in sources]
    centres, numbers = np.reshape(boxes, (-1, 2, 2)).mean(axis=1), np.arange(len(sources))
    while count > 1 and len(numbers):
        numbers, first = numbers[_along_the_longer_side(centres[numbers])], count // 2
        cut = math.ceil(len(numbers) * first / count)
        if index < first:
            numbers, count = numbers[:cut], first
        else:
            numbers, index, count = numbers[cut:], index - first, count - first
    return [sources[number] for number in sorted(numbers.tolist())]


def _along_the_longer_side(centres: np.ndarray) -> np.ndarray:
    return np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
