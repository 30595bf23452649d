"""Gives each tile the rim of the tiles that adjoin it, so that their common edge leaves no seam."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data._channels import read_channels
from kpconv.data._labels import usable_points
from kpconv.data._positions import in_metres
from kpconv.data._source import Source
from kpconv.errors import KPConvError
from kpconv.io._formats import read_corners

_log = logging.getLogger(__name__)

# Files that overlap more are other scans of one place, or have local coordinates.
_MOST_OVERLAP = 0.25


def with_margins(sources: Sequence[Source], config: Config) -> list[Source]:
    """Each source must be one whole file. Its `files` gain those of its neighbours."""
    if len(sources) < 2 or config.task != "cloud_segmentation" or config.crop_shape == "whole":
        return list(sources)
    # A window that holds one of the tile's points reaches this far at most.
    margin = 2 * (config.crop_radius + config.cell_size)
    boxes = np.array([_box(source, config) for source in sources])  # (tiles, low and high, xy)
    areas = np.prod(boxes[:, 1] - boxes[:, 0], axis=1)
    joined = []
    for number, (source, (low, high)) in enumerate(zip(sources, boxes, strict=True)):
        shared = np.minimum(boxes[:, 1], high) - np.maximum(boxes[:, 0], low)
        apart = np.prod(shared.clip(min=0), axis=1) <= _MOST_OVERLAP * np.minimum(
            areas, areas[number]
        )
        adjoining = np.flatnonzero((shared > -margin).all(axis=1) & apart)
        others = [sources[other] for other in adjoining.tolist() if other != number]
        rim = functools.partial(_rim, others, low - margin, high + margin, config)
        files = source.files + tuple(other.files[0] for other in others)
        joined.append(replace(source, context=rim, files=files))
    return joined


def _box(source: Source, config: Config) -> np.ndarray:
    try:
        return in_metres(read_corners(source.files[0], config.columns), config)[:, :2]
    except (KPConvError, OSError):  # It is reported when its own turn comes.
        return np.full((2, 2), np.nan)


def _rim(
    others: list[Source], low: np.ndarray, high: np.ndarray, config: Config
) -> Iterator[Cloud]:
    for other in others:
        try:
            for cloud in other.read():
                cloud = cloud[usable_points(cloud, config)]
                xyz = in_metres(cloud, config)
                near = np.flatnonzero(((xyz[:, :2] >= low) & (xyz[:, :2] <= high)).all(axis=1))
                read_channels(
                    rim := cloud[near], xyz[near], config
                )  # Its faults are not the tile's.
                yield rim
        except (KPConvError, OSError) as error:
            _log.warning("A neighbouring tile gives no margin: %s", error)
