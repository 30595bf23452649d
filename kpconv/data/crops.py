"""A crop: the cells around a centre, as a network is trained on them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Context(NamedTuple):
    """The coarse cells in and around a crop."""

    points: np.ndarray  # about the crop's centre
    channels: np.ndarray


@dataclass(frozen=True)
class Crop:
    cloud: int
    rows: np.ndarray  # (N,) in its Cells
    centre: np.ndarray  # (3,) float64
    points: np.ndarray  # (N, 3) about the centre
    channels: np.ndarray
    labels: np.ndarray
    closeness: np.ndarray  # (N,) 1 at the centre, falling to 0 at the edge
    context: Context | None = None
    fields: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: np.ndarray) -> "Crop":
        names = "rows", "points", "channels", "labels", "closeness"
        fields = {name: values[kept] for name, values in self.fields.items()}
        return replace(self, **{name: getattr(self, name)[kept] for name in names}, fields=fields)
