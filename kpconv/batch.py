"""What a network sees: crops stacked end to end, at every level of the pyramid."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Commands that run no network need IGNORED, and torch takes a second to load.
    import torch
    from torch import Tensor

__all__ = ["Batch"]

IGNORED = -1  # the label of a point that is in neither loss nor score


@dataclass(frozen=True)
class Batch:
    """The input of a network: B crops stacked end to end, with their pyramid.

    The lists are those of `kpconv.geometry.Pyramid`. Level l has N_l points, and N is N_0.

    Args:
        features: (N, F) float32, the features that the settings name, side by side.
        points: For each level, (N_l, 3) float32 positions in metres, about each crop's centre.
        lengths: For each level, (B,) the number of points of each crop.
        neighbors: For each level, (N_l, H_l) indices into that level, padded with N_l.
        pools: For each level but the last, (N_l+1, H) indices into level l.
        upsamples: For each level but the last, (N_l, 1) indices into level l + 1.
        labels: (N,) int64, the place of each point's class in the settings; -1 if it is ignored.
            Numbers past the last class stand for partial labels.
        clouds: (B,) the number of the loader's cloud that each crop was cut from.
        cells: (N,) each point's row in its subsampled cloud.
        context: For a network with a `context` block, (N_l, F) features of the level that it
            starts. That level and the coarser ones cover more land than the crops do.
        fields: For each name in the setting `batch_fields`, (N, ...) that field of the cells: the
            mean of floats as float32, or the commonest of integers as int64. Those in
            `vector_fields` and `length_fields` follow the augmentation. A transform may add more.
        inverse: From `make_batch`: for each point of its clouds, end to end, the row of its cell.
            It is -1 for a point at NaN.
    """

    features: Tensor
    points: list[Tensor]
    lengths: list[Tensor]
    neighbors: list[Tensor]
    pools: list[Tensor]
    upsamples: list[Tensor]
    labels: Tensor | None = None
    clouds: Tensor | None = None
    cells: Tensor | None = None
    context: Tensor | None = None
    fields: dict[str, Tensor] = field(default_factory=dict)
    inverse: Tensor | None = None

    def members(self, level: int) -> Tensor:
        """Say which crop each point of a level belongs to.

        Args:
            level: Of the pyramid, from 0.

        Returns:
            (B, N_l) bool, true where the point is of the crop.
        """
        return members_of(self.lengths[level], self.points[level].shape[0])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        """Move every tensor to a device.

        Args:
            device: As for `Tensor.to`.
            non_blocking: As for `Tensor.to`.

        Returns:
            A new batch.
        """
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """Return a copy in page-locked memory, from which a GPU can copy while it computes."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [change(tensor) for tensor in value]
            if isinstance(value, dict):
                return {name: change(tensor) for name, tensor in value.items()}
            return None if value is None else change(value)

        return replace(
            self, **{f.name: apply(getattr(self, f.name)) for f in dataclasses.fields(self)}
        )


def members_of(lengths: Tensor, count: int) -> Tensor:
    """(B, count) bool: which item each of the stacked points belongs to."""
    import torch

    ends, rows = lengths.cumsum(0)[:, None], torch.arange(count, device=lengths.device)
    return (rows < ends) & (rows >= ends - lengths[:, None])
