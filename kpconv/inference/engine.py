"""Runs a network over a whole source, and gives a result for each of its cells."""

import logging

import numpy as np
import torch
from torch import nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.batches import prefetch, split_by_crop
from kpconv.data.cells import subsample_source
from kpconv.data.disk import filled, release
from kpconv.data.source import Source
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.inference.labelling import Labelling
from kpconv.inference.windows import window_jobs
from kpconv.progress import progress
from kpconv.runtime import autocast, evaluating
from kpconv.tasks import task_for

_log = logging.getLogger(__name__)

_FAR_DENSITY = 3  # times the densest, or the sparsest, training cloud


class Engine:
    def __init__(self, net: nn.Module, config: Config, device: torch.device) -> None:
        self.net, self.config, self.device = net.to(device), config, device
        self.task = task_for(config)

    def label(self, source: Source, votes: int, labelled: bool = False) -> Labelling:
        if votes < 1:
            raise SettingsError(f"votes must be at least 1, got {votes}.")
        cells, counts = subsample_source(source, self.config, labelled)
        if len(cells.inverse) and not cells.owned.any():
            raise DataError(
                f"{source.name}: every point is withheld or noise; none can be labelled."
            )
        _check_density(source, counts.density, self.config)
        sums = filled((len(cells), len(self.config.classes)), 0, np.float32)
        with progress(source.name) as report, evaluating(self.net):
            for piece in prefetch(
                window_jobs(source.name, cells, votes, self.config, self.device), self.device
            ):
                weighted = self.probabilities(piece.batch) * piece.weights[:, None]
                if not np.isfinite(weighted).all():
                    raise ModelError(f"The model's output on {source.name} is not finite.")
                by_crop = split_by_crop(piece.batch, piece.batch.cells, weighted)
                for rows, values in zip(*by_crop, strict=True):
                    sums[rows] += values
                release(sums)
                report(piece.done, "")
        return Labelling(self.task, cells, counts, sums)

    def probabilities(self, batch: Batch) -> np.ndarray:
        """(N, classes), for a batch that is on the device."""
        with autocast(self.config.precision, self.device):
            logits = self.net(batch)
        return self.task.point_probabilities(logits, batch).cpu().numpy()


def _check_density(source: Source, density: float, config: Config) -> None:
    low, high = config.trained_density or (0, np.inf)
    if density and not low / _FAR_DENSITY <= density <= high * _FAR_DENSITY:
        _log.warning(
            "%s has %s points a square metre, but the model was trained on %g to %g. Expect worse "
            "labels, and check the file's unit of length.",
            *(source.name, f"{float(f'{density:.2g}'):g}", low, high),
        )
