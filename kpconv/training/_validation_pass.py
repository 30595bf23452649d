"""The pass over validation crops that follows each epoch."""

import contextlib
import time
from pathlib import Path

import numpy as np

from kpconv.data._loader import Loader
from kpconv.geometry._arguments import to_numpy
from kpconv.inference._labelling import Labeller, evaluating, split_by_crop
from kpconv.metrics import Scores
from kpconv.tasks._task import Seen
from kpconv.training._divergence import explain_divergence
from kpconv.training._ranks import Ranks


class ValidationPass:
    """Every rank runs its own crops; the first pools them."""

    def __init__(self, labeller: Labeller, loader: Loader, ranks: Ranks, folder: Path) -> None:
        self._labeller, self._ranks, self._folder = labeller, ranks, folder
        self.loader = loader
        self.memory = labeller.task.validation_type(labeller.task, loader, folder)

    def run(self, epoch: int, most_seconds: float) -> tuple[Scores, dict[str, str]]:
        """The scores, and a line for each of the task's logs."""
        net, ranks, start = self._labeller.net, self._ranks, time.monotonic()
        ranks.share_buffers(net)
        batches = self.loader.epoch(epoch, 0, ranks.rank, self._labeller.device)
        with evaluating(net), contextlib.closing(batches):
            for batch in batches:
                probabilities = self._labeller.probabilities(batch)
                if ranks.largest(not np.isfinite(probabilities).all()):
                    raise explain_divergence(net, [batch], self._folder, ranks, "validation")
                by_crop = split_by_crop(batch, batch.cells, batch.labels, probabilities)
                seen = list(map(Seen, to_numpy(batch.clouds).tolist(), *by_crop))
                for crops in ranks.to_first(seen):
                    for crop in crops:
                        self.memory.add(crop)
                if ranks.largest(time.monotonic() - start) > most_seconds:
                    break
        return ranks.from_first([self.memory.finish()] if ranks.is_first else [])[0]
