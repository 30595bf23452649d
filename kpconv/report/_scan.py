"""One pass over a file of any size: its totals, and an even sample of its points."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud, join_clouds
from kpconv.config import Config
from kpconv.io._formats import read_chunks
from kpconv.report._labels import FileLabels, count_pairs, stored_codes


@dataclass(frozen=True)
class Scan:
    points: int
    unplaced: int  # points with a coordinate that is not finite; they are in no sample
    corners: np.ndarray  # (2, 3), in the file's units
    labels: FileLabels
    sample: Cloud


def scan_file(path: Path, config: Config, most: int) -> Scan:
    """The sample is the whole file, in order, if that has no more than `most` points."""
    rng, pairs = np.random.default_rng(0), Counter[tuple[int, int]]()
    parts: list[Cloud] = []
    lots, points, placed = np.empty(0), 0, 0
    corners = np.array([[np.inf] * 3, [-np.inf] * 3])
    for cloud in read_chunks(path, config.columns):
        points += len(cloud)
        pairs += count_pairs(*stored_codes(cloud, config))
        cloud = cloud[np.isfinite(cloud.xyz).all(axis=1)]
        placed += len(cloud)
        both = np.vstack([corners, cloud.xyz]) if placed > len(cloud) else cloud.xyz
        corners = np.array([both.min(axis=0, initial=np.inf), both.max(axis=0, initial=-np.inf)])
        parts, lots = [join_clouds([*parts, cloud])], np.append(lots, rng.random(len(cloud)))
        if len(lots) > most:
            kept = np.sort(np.argpartition(lots, most)[:most])
            parts, lots = [parts[0][kept]], lots[kept]
    sample = replace(parts[0], name=path.name)
    return Scan(points, points - placed, corners, FileLabels.of(sample, pairs, config), sample)
