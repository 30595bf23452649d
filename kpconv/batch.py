"""What a network sees: crops stacked end to end, at every level of the pyramid."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

__all__ = ["Batch"]

IGNORED = -1  # the label of a point that is in neither loss nor score


@dataclass(frozen=True)
class Batch:
    """The lists are those of `kpconv.geometry.Pyramid`, with an entry for each level."""

    features: Tensor  # (N, F) float32
    points: list[Tensor]  # (N_l, 3) float32, each crop about its own centre
    lengths: list[Tensor]  # (B,)
    neighbors: list[Tensor]  # (N_l, H_l)
    pools: list[Tensor]  # (N_l+1, H_l)
    upsamples: list[Tensor]  # (N_l, 1)
    labels: Tensor | None = None  # (N,) int64: the place of the class in the settings, or -1
    clouds: Tensor | None = None  # (B,) which of the loader's clouds each crop is from
    cells: Tensor | None = None  # (N,) each point's row in its subsampled cloud

    def members(self, level: int) -> Tensor:
        """(B, N_l): whether each point is of each item."""
        lengths = self.lengths[level][:, None]
        ends, rows = (
            lengths.cumsum(0),
            torch.arange(self.points[level].shape[0], device=lengths.device),
        )
        return (rows < ends) & (rows >= ends - lengths)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [change(tensor) for tensor in value]
            return None if value is None else change(value)

        return replace(self, **{f.name: apply(getattr(self, f.name)) for f in fields(self)})
