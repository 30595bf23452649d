"""The network as a part of another model: plain tensors in, features of every level out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.geometry import grid_subsample, nearest_neighbors
from kpconv.geometry.arguments import check_count, check_points, to_numpy
from kpconv.geometry.pyramid import pyramid_for
from kpconv.nn.stack import BlockStack, check_ends_on_points, joined
from kpconv.ops.checks import check_shape
from kpconv.specs import links_of


class LevelFeatures(NamedTuple):
    features: Tensor  # (M, C)
    pos: Tensor  # (M, 3), in the frame of the given points
    batch: Tensor  # (M,) the item of each, in ascending order
    inverse: Tensor  # (N,) each given point's row in this level


@dataclass(frozen=True)
class BackboneFeatures:
    features: Tensor  # (N, C), in the order of the given points
    levels: list[LevelFeatures]  # from fine to coarse


class Backbone(BlockStack):
    """An encoder and a decoder that take points as PyTorch Geometric passes them.

    Args:
        channels: C, the features of an input point.
        cell_size: The side of the finest cells, in the unit of the points.
        **settings: Those of the network in docs/settings.md, such as `network` and `width`. The
            default network is "kpconvd". A context block becomes an ordinary level.

    Attributes:
        out_channels: The width of the result's `features`.
        level_channels: That of each of its `levels`.

    Raises:
        SettingsError: A setting cannot work.
        ValueError: `channels` is below 1.
    """

    def __init__(self, channels: int, cell_size: float = 0.1, **settings: Any) -> None:
        default = {} if "architecture" in settings else {"network": "kpconvd"}
        inputs = {"features": [f"x*{check_count('channels', channels)}"], "cell_size": cell_size}
        config = Config(**default | settings | inputs)
        names = ["cell_pool" if name == "context" else name for name in config.architecture]
        check_ends_on_points(config := config.replace(architecture=names))
        super().__init__(config)
        self.in_channels = channels
        # A level's features are those of the last block that leaves any there.
        last = {spec.level + spec.step: number for number, spec in enumerate(self._specs)}
        self._last_blocks = [last[level] for level in range(config.levels)]
        self.level_channels = [self._channels[number] for number in self._last_blocks]

    def forward(
        self, x: Tensor | None, pos: Tensor, batch: Tensor | None = None
    ) -> BackboneFeatures:
        """Compute features. Gradients reach `x`, and `pos` if it asks for them.

        Args:
            x: (N, C) features, of which each cell takes the mean; or None for ones.
            pos: (N, 3) positions. Each item is centred first, so float64 may be georeferenced.
            batch: (N,) the item of each point, in any order. By default there is one item.

        Returns:
            `features` (N, out_channels), in which the points of a cell share a row; and `levels`,
            from fine to coarse. Each level has `features`, `pos` and `batch` for its own points,
            and `inverse` (N,), the row of each given point among them.

        Raises:
            ValueError: A shape is not valid, there is no point, or a position is not finite.
        """
        # The search for neighbours is in C++, where torch.compile cannot follow.
        is_traced = torch.compiler.is_compiling()
        arrange = torch.compiler.disable(self._arrange) if is_traced else self._arrange
        cells, places = arrange(x, pos, batch)
        after = enumerate(self._after_each_block(cells))
        kept = {number: joined(values) for number, values in after if number in self._last_blocks}
        levels = [
            LevelFeatures(kept[number], *place)
            for number, place in zip(self._last_blocks, places, strict=True)
        ]
        return BackboneFeatures(levels[0].features.index_select(0, levels[0].inverse), levels)

    def _arrange(
        self, x: Tensor | None, pos: Tensor, batch: Tensor | None
    ) -> tuple[Batch, list[tuple[Tensor, Tensor, Tensor]]]:
        """The cells with their pyramid; and each level's positions, items and inverse."""
        dtype = next(self.parameters()).dtype
        x = pos.new_ones(len(pos), self.in_channels, dtype=dtype) if x is None else x
        batch = pos.new_zeros(len(pos), dtype=torch.int64) if batch is None else batch
        check_count("the number of points", len(check_points("pos", pos)))
        check_shape("x", x, len(pos), self.in_channels)
        check_shape("batch", batch, len(pos))

        items, item_of_point, lengths = batch.unique(return_inverse=True, return_counts=True)
        centres = _means(pos, item_of_point, len(items))
        centred = pos - centres[item_of_point]
        order = to_numpy(item_of_point.argsort(stable=True))
        xyz, cell_size = to_numpy(centred)[order], self._config.cell_size
        cells = grid_subsample(xyz, cell_size, lengths=to_numpy(lengths))
        pyramid = pyramid_for(cells.points, cells.lengths, self._config.pyramid)
        parts = {n: [torch.from_numpy(a).to(x.device) for a in p] for n, p in vars(pyramid).items()}

        inverse = torch.from_numpy(cells.inverse[order.argsort()]).to(x.device).long()
        features = _means(x.to(dtype), inverse, len(cells.points))
        cell_batch = Batch(features, **parts)  # type: ignore[arg-type]
        points = cell_batch.points
        if pos.requires_grad:
            points = self._with_gradients(cell_batch, _means(centred, inverse, len(features)))

        places = []
        for level, (own, sizes) in enumerate(zip(points, cell_batch.lengths, strict=True)):
            inverse = cell_batch.upsamples[level - 1][inverse, 0].long() if level else inverse
            item = torch.repeat_interleave(sizes.long(), output_size=len(own))
            places.append(((own + centres[item]).to(pos.dtype), items[item], inverse))
        return replace(cell_batch, points=[own.to(dtype) for own in points]), places

    def _with_gradients(self, batch: Batch, first: Tensor) -> list[Tensor]:
        """Each level's positions again, computed in torch from those of the level before."""
        points, lengths = [first], batch.lengths
        for level, (fine, coarse) in enumerate(zip(batch.points, batch.points[1:], strict=False)):
            if links_of(self._specs) == {"samples"}:
                rows = nearest_neighbors(coarse, fine, 1, lengths[level + 1], lengths[level])
                points.append(points[-1][rows[:, 0]])
            else:
                cell_size = self._config.cell_at(level + 1)
                parents = grid_subsample(fine, cell_size, lengths=lengths[level]).inverse
                points.append(_means(points[-1], parents.long(), len(coarse)))
        return points


def _means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = values.new_zeros(count, values.shape[1]).index_add(0, groups, values)
    return sums / torch.bincount(groups, minlength=count)[:, None]
