"""KPFCNN, which labels points, and KPCNN, which labels whole items."""

from typing import Any

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.nn.layers import SLOPE, Linear, Norms, Projection, Upsampled
from kpconv.nn.stack import BlockStack, check_ends_on_points, joined
from kpconv.settings.network import LOGITS

_CLASSIFIER_WIDTH = 1024
LAST_LAYER = ("head.2.weight", "head.2.bias")  # the tensors with a row for each output


class _BlockNetwork(BlockStack):
    """The blocks of an architecture, and then a head or several."""

    def __init__(self, config: Config, head_width: int, **of_heads: Any) -> None:
        if given := {name: value for name, value in of_heads.items() if value is not None}:
            config = config.replace(**given)
        if not (config.classes or config.outputs):
            raise SettingsError(
                "The settings have no classes. Set them, or call kpconv.prepare; or for a network "
                "that gives no class scores, give its number of `outputs`."
            )
        super().__init__(config)
        self._head_rows = [1] * config.outputs if config.outputs else config.head_rows
        self.head = self._new_head(head_width, sum(self._head_rows))
        self.other_heads = nn.ModuleDict()
        for name, width in config.heads.items():
            if hasattr(self.other_heads, name):
                raise SettingsError(f"torch keeps the name {name!r}, so give the head another.")
            self.other_heads[name] = self._new_head(head_width, width)

    def _new_head(self, hidden: int, width: int) -> nn.Sequential:
        config = self._config
        norms = Norms(config.batch_norm, config.batch_norm_momentum)
        return nn.Sequential(
            Projection(self.out_channels, hidden, norms)
            if config.head_norm
            else Linear(self.out_channels, hidden),
            nn.LeakyReLU(SLOPE, inplace=not config.head_norm),
            Linear(hidden, width),
        )

    def forward(self, batch: Batch) -> Any:
        """Run the network.

        Args:
            batch: Its features and its pyramid must be those of the network's settings.

        Returns:
            Logits: (N, classes) from a KPFCNN, and (B, classes) from a KPCNN. With `outputs`, that
            many columns. With `heads`, a dict of "logits" and of each head's values.
        """
        return self._run_heads(self._run_blocks(batch))

    def embed(self, batch: Batch) -> Tensor:
        """Run the network up to its head.

        Args:
            batch: As for `forward`.

        Returns:
            Features: (N, C) from a KPFCNN, and (B, C) from a KPCNN.
        """
        return joined(self._run_blocks(batch))

    def _run_blocks(self, batch: Batch) -> Tensor | Upsampled:
        for x in self._after_each_block(batch):
            last = x
        return last

    def _run_heads(self, x: Tensor | Upsampled) -> Any:
        logits = self._merge_subclasses(self.head(x))
        others = {name: head(x) for name, head in self.other_heads.items()}
        return {LOGITS: logits, **others} if others else logits

    def _merge_subclasses(self, logits: Tensor) -> Tensor:
        if max(self._head_rows) == 1:
            return logits
        # By class and then by point, which is several times faster than along short rows.
        groups = logits.T.contiguous().split(self._head_rows)
        return torch.stack([group.logsumexp(dim=0) for group in groups], dim=1)


def with_outputs_of(net: nn.Module, config: Config) -> Config:
    """The settings from which the network can be built again."""
    built = net._config if isinstance(net, _BlockNetwork) else config
    if (built.outputs, built.heads) == (config.outputs, config.heads):
        return config
    return config.replace(outputs=built.outputs, heads=built.heads)


class KPFCNN(_BlockNetwork):
    """A segmentation network: it maps a `Batch` to logits for each of its points.

    Args:
        config: Its `architecture`, `features` and `classes` decide the layers.
        outputs: The width of the head, for values that are not class scores. It then needs a loss
            of your own. By default the setting of that name, or else a logit for each class.
        heads: The names and widths of other heads, beside that of the classes, as in {"offset": 3}.
            By default the setting of that name.

    Attributes:
        names: The name of each block.
        blocks: The blocks, in that order.
        head: The layers from the last block's features to the logits.
        other_heads: Those of each other head, by its name.

    Raises:
        SettingsError: There are no classes, or the blocks do not end at the first level.
    """

    def __init__(
        self, config: Config, outputs: int | None = None, heads: dict[str, int] | None = None
    ) -> None:
        check_ends_on_points(config)
        super().__init__(config, config.width, outputs=outputs, heads=heads)


class KPCNN(_BlockNetwork):
    """A classification network: it maps a `Batch` to logits for each of its items.

    Args:
        config: Its `architecture`, `features` and `classes` decide the layers.
        outputs: The width of the head, for values that are not class scores. It then needs a loss
            of your own. By default the setting of that name, or else a logit for each class.
        heads: As in `KPFCNN`.

    Attributes:
        names, blocks, head, other_heads: As in `KPFCNN`.

    Raises:
        SettingsError: There are no classes, or the last block does not pool each item.
    """

    def __init__(
        self, config: Config, outputs: int | None = None, heads: dict[str, int] | None = None
    ) -> None:
        *body, last = (spec.summarizes for spec in config.blocks)
        if any(body) or not last:
            raise SettingsError(
                "To label whole shapes, the architecture must end in global_average."
            )
        super().__init__(config, _CLASSIFIER_WIDTH, outputs=outputs, heads=heads)
