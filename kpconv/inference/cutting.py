"""How a cloud is cut into pieces for the network: in tiles, or in windows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.data.cells import Cells
from kpconv.features.table import frames_of
from kpconv.features.terrain import WIDE_REACH
from kpconv.geometry import nearest_neighbors
from kpconv.inference.voting import Voting
from kpconv.io.disk import zeros
from kpconv.settings import Batching
from kpconv.specs import OBJECT_REACH


class Piece(NamedTuple):
    """A part of a cloud, ready for the network."""

    batch: Batch
    weights: np.ndarray  # (N,) how much the result of each point counts
    done: float  # the share of the cloud, after this piece


class Cutting(ABC):
    are_large = False  # whether only a few pieces may wait in memory

    def __init__(self, voting: Voting, device: torch.device) -> None:
        self.voting, self.settings, self.device = voting, voting.settings, device

    @abstractmethod
    def jobs(self, name: str, cells: Cells) -> Iterator[Callable[[], Piece]]:
        """Each job builds one piece, and may run on any thread."""

    @property
    @abstractmethod
    def reach(self) -> float:
        """From how many metres away a cell can change another's result."""

    @property
    def halo(self) -> float:
        """How many metres of the adjoining files a file is labelled with.

        That is the reach of its objects and instances, then that of its pieces, and then that of
        the terrain under their farthest cells.
        """
        settings = self.settings
        if settings.task != "cloud_segmentation" or settings.crop_shape == "whole":
            return 0
        wholes = reach + 1 if (reach := _reach_of_wholes(settings)) else 0
        terrain = WIDE_REACH + 1 if "world" in frames_of(settings.features) else 0
        return self.reach + (wholes + terrain) * settings.bucket_size


def with_surroundings(cells: Cells, settings: Batching) -> Cells:
    """Have the land labelled that an object or an instance may reach into, so that no cut shows."""
    owned, reach = np.array(cells.bucket_owned), _reach_of_wholes(settings)
    if owned.all() or not owned.any() or not reach:
        return cells
    places = np.pad(cells.buckets[:, :2], [(0, 0), (0, 1)]).astype(float)
    own, others = places[owned], places[~owned]
    distances = np.linalg.norm(own[nearest_neighbors(others, own)[:, 0]] - others, axis=1)
    owned[~owned] = distances <= reach
    owned_cells = zeros((len(cells),), bool)
    for _, _, start, end in cells.buckets[owned].tolist():
        owned_cells[start:end] = True
    return replace(cells, owned=owned_cells, bucket_owned=owned)


def _reach_of_wholes(settings: Batching) -> int:
    """In buckets. Instances are found after objects have been judged."""
    return (OBJECT_REACH if settings.judge_objects else 0) + settings.instance_reach
