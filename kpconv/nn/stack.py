"""The blocks of an architecture in order, with a skip around each level."""

import itertools
import pkgutil
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.features.table import input_width
from kpconv.nn.blocks import Inverted
from kpconv.nn.layers import Upsampled
from kpconv.nn.registry import registered
from kpconv.ops.depthwise import Assignment
from kpconv.specs import OWN_BLOCKS, links_of


class BlockStack(nn.Module):
    """What the networks and the backbone share."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self.names, self._specs = config, config.architecture, config.blocks
        self._own_blocks = [name in config.own_blocks for name in self.names]
        self._is_unchecked = links_of(self._specs) == {"cells"}  # Only the first batch is.
        self.blocks = nn.ModuleList()
        channels, skipped = input_width(config.features), []
        self._channels: list[int] = []  # after each block
        followers = [*self._specs[1:], self._specs[-1]]
        for name, spec, following in zip(self.names, self._specs, followers, strict=True):
            if spec.level + spec.step < 0:
                raise SettingsError("The architecture upsamples more often than it strides.")
            # Pooling over cells has no weights, so the block before it does the widening.
            widens = spec.widens_for_pool and following.link == "cells" and not following.context
            width = int(config.width_at(spec.level + widens) * spec.width_share)
            block_type = (
                registered(name, OWN_BLOCKS, config)
                if name in config.own_blocks
                else pkgutil.resolve_name(f"kpconv.nn.{spec.module}")
            )
            self.blocks.append(block := block_type(spec, channels, width, config))
            if spec.step > 0:
                skipped.append(channels)
            channels = block.out_channels + (skipped.pop() if spec.step < 0 else 0)
            self._channels.append(channels)
        self.out_channels = channels
        self._set_stochastic_depth(config.stochastic_depth)

    def _set_stochastic_depth(self, deepest: float) -> None:
        """The chance of being skipped rises evenly along the encoder."""
        depth = len(list(itertools.takewhile(lambda spec: spec.step >= 0, self._specs)))
        blocks = [block for block in self.blocks[:depth] if isinstance(block, Inverted)]
        for number, block in enumerate(blocks):
            block.skip_chance = deepest * number / max(len(blocks) - 1, 1)

    def _after_each_block(self, batch: Batch) -> Iterator[Tensor | Upsampled]:
        if not torch.compiler.is_compiling() and self._is_unchecked:
            _check_pools_by_cell(batch)
            self._is_unchecked = False
        x, skips = batch.features, []
        assignments: dict[int, Assignment] = {}
        for number, (spec, block) in enumerate(zip(self._specs, self.blocks, strict=True)):
            if isinstance(x, Upsampled) and not getattr(block, "takes_upsampled", False):
                x = x.joined()
            if spec.step > 0:
                skips.append(x)
            if isinstance(block, Inverted):
                if spec.level not in assignments:
                    assignments[spec.level] = block.assign(batch)
                x = block(x, batch, assignments[spec.level])
            else:
                x = block(x, batch, skips.pop()) if spec.step < 0 else block(x, batch)
            if self._own_blocks[number] and not isinstance(x, Upsampled):
                self._check_own_block(number, x, batch)
            yield x

    def _check_own_block(self, number: int, x: Tensor, batch: Batch) -> None:
        spec = self._specs[number]
        rows = (batch.lengths if spec.summarizes else batch.points)[spec.level + spec.step].shape[0]
        wanted = rows, self._channels[number]
        if not torch.is_tensor(x) or x.shape != wanted:
            given = tuple(x.shape) if torch.is_tensor(x) else f"a {type(x).__name__}"
            raise ModelError(
                f"The block {self.names[number]!r} returned {given}, and not {wanted}. If its "
                "channels are not the width that build is given, set self.out_channels there."
            )


def joined(x: Tensor | Upsampled) -> Tensor:
    return x.joined() if isinstance(x, Upsampled) else x


def _check_pools_by_cell(batch: Batch) -> None:
    """There, each point is pooled into the very cell that it gets its features back from."""
    pools, parents = batch.pools[0].long(), batch.upsamples[0][:, 0]
    rows = torch.arange(len(pools), device=pools.device)[:, None]
    if ((parents[pools.clamp(max=len(parents) - 1)] != rows) & (pools < len(parents))).any():
        raise SettingsError(
            "This network pools by cell, but the batch's pyramid pools by radius. "
            "Build the batch with kpconv.make_batch(clouds, config)."
        )


def check_ends_on_points(config: Config) -> None:
    specs = config.blocks
    if sum(spec.step for spec in specs) or any(spec.summarizes for spec in specs):
        raise SettingsError(
            "To label points, the architecture needs a nearest_upsample for each of its "
            f"{config.levels - 1} strided blocks, and no global_average."
        )
