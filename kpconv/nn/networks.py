"""KPFCNN, which labels points, and KPCNN, which labels whole items."""

import itertools
import pkgutil

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.features.table import input_width
from kpconv.nn.blocks import Inverted
from kpconv.nn.layers import SLOPE, Linear, Norms, Projection, Upsampled
from kpconv.ops.depthwise import Assignment
from kpconv.specs import links_of

_CLASSIFIER_WIDTH = 1024
LAST_LAYER = ("head.2.weight", "head.2.bias")  # the tensors with a row for each output


class _BlockNetwork(nn.Module):
    """The blocks of an architecture in order, with a skip around each level, then a head."""

    def __init__(self, config: Config, head_width: int, outputs: int | None) -> None:
        super().__init__()
        self._config = config = config if outputs is None else config.replace(outputs=outputs)
        if not (config.classes or config.outputs):
            raise SettingsError(
                "The settings have no classes. Set them, or call kpconv.prepare; or for a network "
                "that gives no class scores, give its number of `outputs`."
            )
        self.names, self._specs = config.architecture, config.blocks
        self._is_unchecked = links_of(self._specs) == {"cells"}  # Only the first batch is.
        self.blocks = nn.ModuleList()
        channels, skipped = input_width(config.features), []
        for spec, following in itertools.pairwise([*self._specs, self._specs[-1]]):
            if spec.level + spec.step < 0:
                raise SettingsError("The architecture upsamples more often than it strides.")
            # Pooling over cells has no weights, so the block before it does the widening.
            widens = spec.widens_for_pool and following.link == "cells" and not following.context
            width = int(config.width_at(spec.level + widens) * spec.width_share)
            block = pkgutil.resolve_name(f"kpconv.nn.{spec.module}")(spec, channels, width, config)
            self.blocks.append(block)
            if spec.step > 0:
                skipped.append(channels)
            channels = block.out_channels + (skipped.pop() if spec.step < 0 else 0)
        self._set_stochastic_depth(config.stochastic_depth)
        self._head_rows = [1] * config.outputs if config.outputs else config.head_rows
        norms = Norms(config.batch_norm, config.batch_norm_momentum)
        self.head = nn.Sequential(
            Projection(channels, head_width, norms)
            if config.head_norm
            else Linear(channels, head_width),
            nn.LeakyReLU(SLOPE, inplace=not config.head_norm),
            Linear(head_width, sum(self._head_rows)),
        )

    def _set_stochastic_depth(self, deepest: float) -> None:
        """The chance of being skipped rises evenly along the encoder."""
        depth = len(list(itertools.takewhile(lambda spec: spec.step >= 0, self._specs)))
        blocks = [block for block in self.blocks[:depth] if isinstance(block, Inverted)]
        for number, block in enumerate(blocks):
            block.skip_chance = deepest * number / max(len(blocks) - 1, 1)

    def forward(self, batch: Batch) -> Tensor:
        """Run the network.

        Args:
            batch: Its features and its pyramid must be those of the network's settings.

        Returns:
            Logits: (N, classes) from a KPFCNN, and (B, classes) from a KPCNN. With `outputs`, that
            many columns.
        """
        return self._merge_subclasses(self.head(self._run_blocks(batch)))

    def embed(self, batch: Batch) -> Tensor:
        """Run the network up to its head.

        Args:
            batch: As for `forward`.

        Returns:
            Features: (N, C) from a KPFCNN, and (B, C) from a KPCNN.
        """
        x = self._run_blocks(batch)
        return x.joined() if isinstance(x, Upsampled) else x

    def _merge_subclasses(self, logits: Tensor) -> Tensor:
        if max(self._head_rows) == 1:
            return logits
        # By class and then by point, which is several times faster than along short rows.
        groups = logits.T.contiguous().split(self._head_rows)
        return torch.stack([group.logsumexp(dim=0) for group in groups], dim=1)

    def _run_blocks(self, batch: Batch) -> Tensor | Upsampled:
        if self._is_unchecked and not torch.compiler.is_compiling():
            _check_pools_by_cell(batch)
            self._is_unchecked = False
        x, skips = batch.features, []
        assignments: dict[int, Assignment] = {}
        for spec, block in zip(self._specs, self.blocks, strict=True):
            if isinstance(x, Upsampled) and not getattr(block, "takes_upsampled", False):
                x = x.joined()
            if spec.step > 0:
                skips.append(x)
            if assign := getattr(block, "assign", None):  # a depthwise block
                if spec.level not in assignments:
                    assignments[spec.level] = assign(batch)
                x = block(x, batch, assignments[spec.level])
            else:
                x = block(x, batch, skips.pop()) if spec.step < 0 else block(x, batch)
        return x


def with_outputs_of(net: nn.Module, config: Config) -> Config:
    """The settings from which the network can be built again."""
    outputs = net._config.outputs if isinstance(net, _BlockNetwork) else config.outputs
    return config if outputs == config.outputs else config.replace(outputs=outputs)


def _check_pools_by_cell(batch: Batch) -> None:
    """There, each point is pooled into the very cell that it gets its features back from."""
    pools, parents = batch.pools[0].long(), batch.upsamples[0][:, 0]
    rows = torch.arange(len(pools), device=pools.device)[:, None]
    if ((parents[pools.clamp(max=len(parents) - 1)] != rows) & (pools < len(parents))).any():
        raise SettingsError(
            "This network pools by cell, but the batch's pyramid pools by radius. "
            "Build the batch with kpconv.make_batch(clouds, config)."
        )


class KPFCNN(_BlockNetwork):
    """A segmentation network: it maps a `Batch` to logits for each of its points.

    Args:
        config: Its `architecture`, `features` and `classes` decide the layers.
        outputs: The width of the head, for values that are not class scores. It then needs a loss
            of your own. By default the setting of that name, or else a logit for each class.

    Attributes:
        names: The name of each block.
        blocks: The blocks, in that order.
        head: The layers from the last block's features to the logits.

    Raises:
        SettingsError: There are no classes, or the blocks do not end at the first level.
    """

    def __init__(self, config: Config, outputs: int | None = None) -> None:
        specs = config.blocks
        if sum(spec.step for spec in specs) or any(spec.summarizes for spec in specs):
            raise SettingsError(
                "To label points, the architecture needs a nearest_upsample for each of its "
                f"{config.levels - 1} strided blocks, and no global_average."
            )
        super().__init__(config, config.width, outputs)


class KPCNN(_BlockNetwork):
    """A classification network: it maps a `Batch` to logits for each of its items.

    Args:
        config: Its `architecture`, `features` and `classes` decide the layers.
        outputs: The width of the head, for values that are not class scores. It then needs a loss
            of your own. By default the setting of that name, or else a logit for each class.

    Attributes:
        names, blocks, head: As in `KPFCNN`.

    Raises:
        SettingsError: There are no classes, or the last block does not pool each item.
    """

    def __init__(self, config: Config, outputs: int | None = None) -> None:
        *body, last = (spec.summarizes for spec in config.blocks)
        if any(body) or not last:
            raise SettingsError(
                "To label whole shapes, the architecture must end in global_average."
            )
        super().__init__(config, _CLASSIFIER_WIDTH, outputs)
