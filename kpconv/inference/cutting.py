"""How a cloud is cut into pieces for the network: in tiles, or in windows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.data.cells import Cells
from kpconv.features.table import frames_of
from kpconv.features.terrain import WIDE_REACH
from kpconv.inference.voting import Voting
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

        That is the reach of its objects, then that of its pieces, and then that of the terrain
        under their farthest cells.
        """
        settings = self.settings
        if settings.task != "cloud_segmentation" or settings.crop_shape == "whole":
            return 0
        objects = OBJECT_REACH + 1 if settings.judge_objects else 0
        terrain = WIDE_REACH + 1 if "world" in frames_of(settings.features) else 0
        return self.reach + (objects + terrain) * settings.bucket_size
