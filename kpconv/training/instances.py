"""Training for instances: which classes have them, how large they are, and the loss.

A second head gives each cell's way to the centre of its instance. `kpconv.inference.instances`
gathers those votes.
"""

import logging
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.cache import CloudSet
from kpconv.data.cells import Cells
from kpconv.data.instances import INSTANCE_ID, sum_by_instance
from kpconv.errors import DataError, ModelError
from kpconv.specs import TO_CENTRE

_log = logging.getLogger(__name__)

_MOST_CLOUDS = 200  # that are measured
_SMALLEST = 1.5  # cells. A flat or thin instance has no size along some axis.
_ON_TARGET = 0.5  # sizes from the centre

_Sums = dict[tuple[int, int], np.ndarray]


def with_instance_facts(config: Config, clouds: CloudSet) -> Config:
    """Add the head, and fill in `no_instance` and `instance_sizes` unless they were given."""
    config = config.replace(heads=config.heads | {TO_CENTRE: 3})
    if config.instance_sizes:
        return config
    chosen = np.flatnonzero(clouds.sizes)
    measured = [_squared_ways(clouds[n]) for n in chosen[:: -(-len(chosen) // _MOST_CLOUDS)]]
    if "no_instance" not in config.model_fields_set:
        has_negative = any(number < 0 for sums in measured for _, number in sums)
        config = config.replace(no_instance=-1 if has_negative else 0)
    if not (sizes := _sizes(measured, config)):
        raise DataError(
            f"No class has instances in the field {config.instances!r}. Most of a class's points "
            "must have an id, and some cloud must have two ids of that class."
        )
    _log.info("These classes have instances: %s.", ", ".join(sizes))
    return config.replace(instance_sizes=sizes)


def _squared_ways(cells: Cells) -> _Sums:
    return sum_by_instance(cells, lambda rows: np.square(cells.fields[TO_CENTRE][rows]))


def _sizes(measured: list[_Sums], config: Config) -> dict[str, list[float]]:
    """For each class with instances, their median radius across and upright, and their cells."""
    instances, unnumbered = defaultdict[int, list[np.ndarray]](list), defaultdict[int, float](float)
    repeated = set[int]()
    for sums in measured:
        seen = set[int]()
        for (label, number), totals in sums.items():
            if number < 0 or number == config.no_instance:
                unnumbered[label] += totals[3]
            else:
                instances[label].append(totals)
                (repeated if label in seen else seen).add(label)
    sizes = {}
    for label, name in enumerate(config.classes):
        x, y, z, cells = np.reshape(instances[label], (-1, 4)).T
        if label in repeated and cells.sum() > unnumbered[label]:
            radii = np.median(np.sqrt([(x + y) / cells, z / cells]), axis=1)
            typical = [*radii.clip(min=_SMALLEST * config.cell_size), np.median(cells)]
            sizes[name] = [float(f"{value:.3g}") for value in typical]
    return sizes


class CentreLoss:
    """How far the cells of instances vote from their centres, in the sizes of their class."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        # The last row is for ignored and partial labels.
        sizes = [config.instance_sizes.get(name, (0, 0, 0)) for name in [*config.classes, ""]]
        self._radii = torch.tensor(sizes, dtype=torch.float32, device=device)[:, [0, 0, 1]]

    def __call__(self, outputs: Any, batch: Batch) -> Tensor:
        misses, is_counted = self._misses(outputs, batch)
        return (misses * is_counted).sum() / is_counted.sum().clamp(min=1)

    def hits(self, outputs: Any, batch: Batch) -> Tensor:
        """How many cells of instances vote on target, and how many there are."""
        misses, is_counted = self._misses(outputs, batch)
        return torch.stack([((misses < _ON_TARGET) & is_counted).sum(), is_counted.sum()])

    def _misses(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        if not (isinstance(outputs, dict) and TO_CENTRE in outputs):
            raise ModelError(
                f"To learn instances, the network must return a dict with {TO_CENTRE!r}. Build it "
                "from the settings that kpconv.prepare returns."
            )
        assert batch.labels is not None
        config, ids = self._config, batch.fields[INSTANCE_ID]
        radii = self._radii[batch.labels.clamp(max=len(config.classes))]
        is_counted = (radii[:, 0] > 0) & (ids >= 0) & (ids != config.no_instance)
        errors = outputs[TO_CENTRE].float() * config.bucket_size - batch.fields[TO_CENTRE]
        errors = errors / radii.where(radii > 0, 1)
        return (errors.square().sum(dim=1) + 1e-4).sqrt(), is_counted
