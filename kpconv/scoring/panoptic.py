"""Panoptic quality (Kirillov et al., 2019), and average precision at an IoU of 0.5 as COCO has it.

A segment is the points of one cloud that share a class and an instance. A class without instances
has one segment in each cloud.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kpconv.data.blocks import group

Segment = tuple[int, int]  # its class and its id
NO_SEGMENT = (-1, 0)  # In the truth, such points are void.
_RECALLS = np.linspace(0, 1, 101)


def count_overlaps(truth: np.ndarray, found: np.ndarray) -> Counter[tuple[Segment, Segment]]:
    """From (N, 2) segments: how many points each true one shares with each that was found."""
    _, pairs, bounds = group(np.hstack([truth, found]))
    rows = np.c_[pairs, bounds[:, 1] - bounds[:, 0]].tolist()
    return Counter({((a, b), (c, d)): count for a, b, c, d, count in rows})


@dataclass
class _Matches:
    """Of one class."""

    true_segments: int = 0
    ious: list[float] = field(default_factory=list)  # of each segment found; 0 if it has no match
    scores: list[float] = field(default_factory=list)

    def qualities(self) -> dict[str, float]:
        hits = sum(iou > 0 for iou in self.ious)
        segmentation = sum(self.ious) / max(hits, 1)
        recognition = 2 * hits / (self.true_segments + len(self.ious))
        return {"pq": segmentation * recognition, "sq": segmentation, "rq": recognition}

    def average_precision(self) -> float:
        hits = np.cumsum(np.array(self.ious)[np.argsort(np.negative(self.scores), stable=True)] > 0)
        precisions = np.append(hits / np.arange(1, len(hits) + 1), 0)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        return float(envelope[np.searchsorted(hits / self.true_segments, _RECALLS)].mean())


class PanopticTally:
    """Pools the segments of clouds into scores. `things` are the classes that have instances."""

    def __init__(self, names: Sequence[str], things: Sequence[str]) -> None:
        self._names, self._things = names, things
        self._has_instances = np.array([name in things for name in names] + [False])
        self._matches = [_Matches() for _ in names]

    def segments(self, classes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """(N, 2). An id below zero is none, and so is a class that is ignored or partial."""
        classes = np.where(classes < len(self._names), classes, -1)
        ids = np.where(self._has_instances[classes], ids, 0)
        return np.where((ids < 0)[:, None], NO_SEGMENT, np.column_stack([classes, ids]))

    def add(
        self, overlaps: Mapping[tuple[Segment, Segment], int], scores: Mapping[int, float]
    ) -> None:
        """Add one cloud. `scores` says, by its id, how sure each instance is that was found."""
        true_sizes, found_sizes = Counter[Segment](), Counter[Segment]()
        for (true, found), count in overlaps.items():
            true_sizes[true] += count
            found_sizes[found] += count
        ious = {}
        for (true, found), count in overlaps.items():
            void = overlaps.get((NO_SEGMENT, found), 0)
            union = true_sizes[true] + found_sizes[found] - count - void
            if true != NO_SEGMENT and true[0] == found[0] and 2 * count > union:
                ious[found] = count / union
        for label, _ in true_sizes.keys() - {NO_SEGMENT}:
            self._matches[label].true_segments += 1
        for found in sorted(found_sizes.keys() - {NO_SEGMENT}):
            is_mostly_void = 2 * overlaps.get((NO_SEGMENT, found), 0) > found_sizes[found]
            if found in ious or not is_mostly_void:
                self._matches[found[0]].ious.append(ious.get(found, 0))
                self._matches[found[0]].scores.append(scores.get(found[1], 0))

    def scores(self) -> dict[str, Any]:
        """The means over the classes that either side has, and under "panoptic" each one's own."""
        by_class = {}
        for name, matches in zip(self._names, self._matches, strict=True):
            if matches.true_segments or matches.ious:
                by_class[name] = matches.qualities()
            if matches.true_segments and name in self._things:
                by_class[name]["ap50"] = matches.average_precision()

        def mean(key: str, names: Sequence[str]) -> float | None:
            values = [by_class[name][key] for name in names if key in by_class.get(name, {})]
            return float(np.mean(values)) if values else None

        means = {key: mean(key, self._names) for key in ("pq", "sq", "rq", "ap50")}
        return means | {"pq_things": mean("pq", self._things), "panoptic": by_class}
