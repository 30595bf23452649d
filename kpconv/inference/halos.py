"""Gives each tile a halo: the nearby points of the tiles that adjoin it, so that no seam shows."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.labels import usable_points
from kpconv.data.source import Source, in_metres
from kpconv.errors import KPConvError
from kpconv.features.fields import ChannelReader
from kpconv.io.formats import read_corners
from kpconv.tasks import task_for

_log = logging.getLogger(__name__)

# Files that overlap more are other scans of one place, or have local coordinates.
_MOST_OVERLAP = 0.25


def with_halos(sources: Sequence[Source], config: Config) -> list[Source]:
    """Each source must be one whole file. Its `files` gain those of its neighbours."""
    width = task_for(config).halo_width
    if len(sources) < 2 or not width:
        return list(sources)
    boxes = np.array([_box(source, config) for source in sources])  # (tiles, low and high, xy)
    areas = np.prod(boxes[:, 1] - boxes[:, 0], axis=1)
    joined = []
    for number, (source, (low, high)) in enumerate(zip(sources, boxes, strict=True)):
        shared = np.minimum(boxes[:, 1], high) - np.maximum(boxes[:, 0], low)
        apart = np.prod(shared.clip(min=0), axis=1) <= _MOST_OVERLAP * np.minimum(
            areas, areas[number]
        )
        adjoining = np.flatnonzero((shared > -width).all(axis=1) & apart)
        others = [sources[other] for other in adjoining.tolist() if other != number]
        halo = functools.partial(_read_halo, others, low - width, high + width, config)
        files = source.files + tuple(other.files[0] for other in others)
        joined.append(replace(source, halo=halo, files=files))
    return joined


def _box(source: Source, config: Config) -> np.ndarray:
    try:
        return in_metres(read_corners(source.files[0], config.columns), config)[:, :2]
    except (KPConvError, OSError):  # It is reported when its own turn comes.
        return np.full((2, 2), np.nan)


def _read_halo(
    others: list[Source], low: np.ndarray, high: np.ndarray, config: Config
) -> Iterator[Cloud]:
    for other in others:
        try:
            for cloud in other.read():
                cloud = cloud[usable_points(cloud, config)]
                xyz = in_metres(cloud, config)
                near = np.flatnonzero(((xyz[:, :2] >= low) & (xyz[:, :2] <= high)).all(axis=1))
                # A field that the neighbour lacks must fail here, and not fail the tile.
                ChannelReader(config).read(cloud[near], xyz[near], None)
                yield cloud[near]
        except (KPConvError, OSError) as error:
            _log.warning("A neighbouring tile gives no halo: %s", error)
