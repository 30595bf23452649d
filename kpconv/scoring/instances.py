"""Scores a model's instances against those of labelled clouds."""

from collections import Counter
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.data.instances import lack_of_ids, read_ids
from kpconv.data.labels import classes_of, read_meant_codes, usable_points
from kpconv.data.source import Source
from kpconv.inference.labelling import Labelling
from kpconv.progress import warn_once
from kpconv.scoring.panoptic import PanopticTally, Segment, count_overlaps
from kpconv.settings import CellSettings


class InstanceJudge:
    """`scored` has the classes to score, and `places` says which each of the model's counts as."""

    def __init__(self, model: CellSettings, scored: CellSettings, places: np.ndarray) -> None:
        self._scored, self._places, names = scored, places, list(scored.classes)
        pairs = zip(model.classes, places, strict=True)
        things = [names[place] for name, place in pairs if name in model.instance_sizes]
        self._tally = PanopticTally(names, list(dict.fromkeys(things)))

    def add(self, source: Source, labelling: Labelling) -> None:
        settings, tally, done = self._scored, self._tally, 0
        instances = labelling.results.instances
        if instances is None or not (source.labelled and settings.instances):
            return
        overlaps = Counter[tuple[Segment, Segment]]()
        for cloud in source.read():
            if reason := lack_of_ids(cloud, settings):
                warn_once(
                    f"A file's instances are not scored: {reason}. If the true ones are in "
                    "another field, add --set instances=FIELD."
                )
                return
            rows = slice(done, done := done + len(cloud))
            labels = classes_of(read_meant_codes(cloud, settings), settings)
            labels = np.where(usable_points(cloud, settings), labels, IGNORED)
            true_ids, ids = read_ids(cloud, settings), labelling.instances(rows).astype(np.int64)
            truth = tally.segments(labels, np.where(true_ids == settings.no_instance, -1, true_ids))
            found = tally.segments(self._places[labelling.classes(rows)], np.where(ids, ids, -1))
            overlaps += count_overlaps(truth, found)
        tally.add(overlaps, dict(zip(instances.numbers.tolist(), instances.scores, strict=True)))

    def scores(self) -> dict[str, Any]:
        """Nothing without a true instance, since the other classes alone would flatter them."""
        scores = self._tally.scores()
        if scores["panoptic"] and scores["ap50"] is None:
            warn_once("Instances are not scored, since no point of their classes has an id.")
        return {} if scores["ap50"] is None else scores
