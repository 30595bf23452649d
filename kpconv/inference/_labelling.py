"""Runs a network over the windows of a source, and answers for its original points."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from kpconv._progress import progress
from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data._batching import make_batch
from kpconv.data._calibration import neighbor_limits
from kpconv.data._cells import Cells, Crop
from kpconv.data._disk import filled, release, row_slices
from kpconv.data._labels import class_codes
from kpconv.data._prefetch import deliver, prefetch
from kpconv.data._source import Source
from kpconv.data._subsampling import Census, subsample_source
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.geometry._arguments import to_numpy
from kpconv.inference._windows import Window, plan_windows
from kpconv.tasks._registry import task_for
from kpconv.tasks._task import Tally, Task

_log = logging.getLogger(__name__)

_CROPS_TO_MEASURE_LIMITS = 32
_FAR_DENSITY = 3  # times the densest, or the sparsest, training cloud


@dataclass(frozen=True)
class Prediction:
    """For each point, in the cloud's order."""

    labels: np.ndarray  # (N,) the first code of the point's class
    confidence: np.ndarray  # (N,) float32: that class's probability
    probabilities: np.ndarray  # (N, classes) float32, in the order of `config.classes`


@dataclass(frozen=True)
class Labelling:
    task: Task
    cells: Cells
    census: Census
    votes: np.ndarray  # (M, classes): weighted sums of probabilities

    def __len__(self) -> int:
        return len(self.cells.inverse)

    def at(self, points: slice) -> tuple[np.ndarray, np.ndarray]:
        """The class (n,) and the probabilities (n, classes) of a range of original points.

        Noise and withheld points take the class of a cell nearby, with no probability at all.
        """
        votes = self.votes.take(self.cells.point_rows(points), axis=0)
        probabilities = votes / votes.sum(axis=1, keepdims=True)
        classes = self.task.decide(probabilities, self.cells.truth[points])
        probabilities[self.cells.inverse[points] < 0] = 0
        release(self.votes, self.cells.inverse, self.cells.truth)
        return classes, probabilities

    def add_to(self, tally: Tally) -> None:
        whole = self.task.config.crop_shape == "whole"
        for points in [slice(None)] if whole else row_slices(len(self)):
            tally.add(self.cells.truth[points], self.at(points)[0])

    def prediction(self, points: slice) -> Prediction:
        classes, probabilities = self.at(points)
        confidence = probabilities[np.arange(len(classes)), classes]
        return Prediction(class_codes(self.task.config)[classes], confidence, probabilities)


class Labeller:
    def __init__(self, net: nn.Module, config: Config, device: torch.device) -> None:
        self.net, self.config, self.device = net.to(device), config, device
        self.task = task_for(config)

    def label(self, source: Source, votes: int, labelled: bool = False) -> Labelling:
        if votes < 1:
            raise SettingsError(f"votes must be at least 1, got {votes}.")
        cells, census = subsample_source(source, self.config, labelled)
        if len(cells.inverse) and not cells.owned.any():
            raise DataError(
                f"{source.name}: every point is withheld or noise; none can be labelled."
            )
        _check_density(source, census.density, self.config)
        windows = plan_windows(cells, votes, self.config)
        if self.config.crop_shape != "whole":
            points = len(cells.inverse)
            _log.info("%s: %s", source.name, f"{points:,} points in {len(windows):,} windows")

        sums = filled((len(cells), len(self.config.classes)), 0, np.float32)
        with progress(source.name) as report, evaluating(self.net):
            for batch, weights, done in prefetch(self._jobs(cells, windows), self.device):
                weighted = self.probabilities(batch) * weights[:, None]
                if not np.isfinite(weighted).all():
                    raise ModelError(f"The model's output on {source.name} is not finite.")
                for rows, values in zip(*split_by_crop(batch, batch.cells, weighted), strict=True):
                    sums[rows] += values
                release(sums)
                report(done / len(windows), "")
        return Labelling(self.task, cells, census, sums)

    def probabilities(self, batch: Batch) -> np.ndarray:
        """(N, classes), for a batch that is on the device."""
        with precision(self.config, self.device):
            logits = self.net(batch)
        return self.task.point_probabilities(logits, batch).cpu().numpy()

    def _jobs(
        self, cells: Cells, windows: list[Window]
    ) -> Iterator[Callable[[], tuple[Batch, np.ndarray, int]]]:
        config = self._with_limits(cells, windows)
        group: list[tuple[Window, Crop]] = []
        for done, window in enumerate(windows):
            crop = cells.crop(0, window.centre, config)
            if not cells.owned[crop.rows].any():
                continue
            if group and sum(len(c) for _, c in group) + len(crop) > config.batch_points:
                yield functools.partial(_build, group, config, self.device, done)
                group = []
            group.append((window, crop))
        if group:
            yield functools.partial(_build, group, config, self.device, len(windows))

    def _with_limits(self, cells: Cells, windows: list[Window]) -> Config:
        """The original's checkpoints store no neighbour limits: measure them on the cloud."""
        if self.config.neighbor_limits or not windows:
            return self.config
        sample = windows[:: -(-len(windows) // _CROPS_TO_MEASURE_LIMITS)]
        crops = [cells.crop(0, window.centre, self.config) for window in sample]
        return self.config.replace(neighbor_limits=neighbor_limits(crops, self.config))


def _check_density(source: Source, density: float, config: Config) -> None:
    low, high = config.trained_density or (0, np.inf)
    if density and not low / _FAR_DENSITY <= density <= high * _FAR_DENSITY:
        _log.warning(
            "%s has %s points a square metre, but the model was trained on %g to %g. Expect worse "
            "labels, and check the file's unit of length.",
            *(source.name, f"{float(f'{density:.2g}'):g}", low, high),
        )


def _build(
    group: list[tuple[Window, Crop]], config: Config, device: torch.device, done: int
) -> tuple[Batch, np.ndarray, int]:
    crops = [crop for _, crop in group]
    augmentations = [window.augmentation(len(crop), config) for window, crop in group]
    weights = np.concatenate([crop.closeness for crop in crops], dtype=np.float32)
    return deliver(make_batch(crops, augmentations, config), device), weights, done


@contextlib.contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    was_training = net.training
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        net.train(was_training)


def precision(config: Config, device: torch.device) -> torch.autocast:
    """bfloat16 is for GPUs: the fused CPU kernels are float32."""
    narrow = config.precision == "bfloat16" and device.type == "cuda"
    return torch.autocast("cuda" if narrow else "cpu", torch.bfloat16, enabled=narrow)


def split_by_crop(batch: Batch, *columns: Tensor | np.ndarray | None) -> list[list[np.ndarray]]:
    edges = np.cumsum(batch.lengths[0].tolist())[:-1]
    return [np.split(to_numpy(column), edges) for column in columns]
