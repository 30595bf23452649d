"""The pass over validation crops that follows each epoch."""

import contextlib
import time
from pathlib import Path

import numpy as np

from kpconv.data.batches import split_by_crop
from kpconv.data.loader import Loader
from kpconv.geometry.arguments import to_numpy
from kpconv.inference.engine import Engine
from kpconv.metrics import Scores
from kpconv.runtime import evaluating
from kpconv.tasks.task import CropResult
from kpconv.training.diagnostics import explain_divergence
from kpconv.training.ranks import Ranks


class ValidationPass:
    """Every rank runs its own crops; the first pools them."""

    def __init__(self, engine: Engine, loader: Loader, ranks: Ranks, folder: Path) -> None:
        self._engine, self._ranks, self._folder = engine, ranks, folder
        self.loader = loader
        self.memory = engine.task.validation_type(engine.task, loader, folder)

    def run(self, epoch: int, most_seconds: float) -> tuple[Scores, dict[str, str]]:
        """The scores, and a line for each of the task's logs."""
        net, ranks, start = self._engine.net, self._ranks, time.monotonic()
        ranks.share_buffers(net)
        batches = self.loader.epoch(epoch, 0, ranks.rank, self._engine.device)
        with evaluating(net), contextlib.closing(batches):
            for batch in batches:
                probabilities = self._engine.probabilities(batch)
                if ranks.largest(not np.isfinite(probabilities).all()):
                    raise explain_divergence(net, [batch], self._folder, ranks, "validation")
                by_crop = split_by_crop(batch, batch.cells, batch.labels, probabilities)
                seen = list(map(CropResult, to_numpy(batch.clouds).tolist(), *by_crop))
                for crops in ranks.to_first(seen):
                    for crop in crops:
                        self.memory.add(crop)
                if ranks.largest(time.monotonic() - start) > most_seconds:
                    break
        return ranks.from_first([self.memory.finish()] if ranks.is_first else [])[0]
