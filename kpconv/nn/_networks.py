"""KPFCNN, which labels points, and KPCNN, which labels whole items."""

from itertools import takewhile

from torch import Tensor, nn

from kpconv._architectures import ends_level, starts_level
from kpconv.batch import Batch
from kpconv.config import Config, feature_width
from kpconv.errors import SettingsError
from kpconv.nn._blocks import Inverted, make_block
from kpconv.nn._layers import SLOPE, Linear, Rejoined

_CLASSIFIER_WIDTH = 1024


def _sums_up(block: str) -> bool:
    return block.startswith("global_")


class _BlockNetwork(nn.Module):
    """The blocks of an architecture in order, with a skip around each level, then a head."""

    def __init__(self, config: Config, head_width: int) -> None:
        super().__init__()
        if not config.classes:
            raise SettingsError("The settings have no classes. Set them, or call kpconv.prepare.")
        self.names = config.architecture
        self.blocks = nn.ModuleList()
        channels = sum(map(feature_width, config.features))
        skipped: list[int] = []  # the channels of each open skip; their number is the level
        for name, following in zip(self.names, [*self.names[1:], None], strict=True):
            if ends_level(name) and not skipped:
                raise SettingsError("The architecture upsamples more often than it strides.")
            # Pooling over cells has no weights, so the block before it does the widening.
            width = config.width_at(len(skipped) + (following == "cell_pool"))
            block, out_channels = make_block(name, channels, width, len(skipped), config)
            self.blocks.append(block)
            if starts_level(name):
                skipped.append(channels)
            elif ends_level(name):
                out_channels += skipped.pop()
            channels = out_channels
        self._set_stochastic_depth(config.stochastic_depth)
        self.head = nn.Sequential(
            Linear(channels, head_width),
            nn.LeakyReLU(SLOPE, inplace=True),
            Linear(head_width, len(config.classes)),
        )

    def _set_stochastic_depth(self, deepest: float) -> None:
        """The chance of being skipped rises evenly along the encoder."""
        encoder = self.blocks[: len(list(takewhile(lambda name: not ends_level(name), self.names)))]
        blocks = [block for block in encoder if isinstance(block, Inverted)]
        for number, block in enumerate(blocks):
            block.skip_chance = deepest * number / max(len(blocks) - 1, 1)

    def forward(self, batch: Batch) -> Tensor:
        x, skips = batch.features, []
        for name, block in zip(self.names, self.blocks, strict=True):
            if isinstance(x, Rejoined) and name != "unary":
                x = x.joined()
            if starts_level(name):
                skips.append(x)
            x = block(x, batch, skips.pop()) if ends_level(name) else block(x, batch)
        return self.head(x)


class KPFCNN(_BlockNetwork):
    """Maps a `Batch` to logits for each of its points: (N, classes)."""

    def __init__(self, config: Config) -> None:
        names = config.architecture
        if sum(map(ends_level, names)) != config.levels - 1 or any(map(_sums_up, names)):
            raise SettingsError(
                "To label points, the architecture needs a nearest_upsample for each of its "
                f"{config.levels - 1} strided blocks, and no global_average."
            )
        super().__init__(config, config.width)


class KPCNN(_BlockNetwork):
    """Maps a `Batch` to logits for each of its items: (B, classes)."""

    def __init__(self, config: Config) -> None:
        *body, last = map(_sums_up, config.architecture)
        if any(body) or not last:
            raise SettingsError(
                "To label whole shapes, the architecture must end in global_average."
            )
        super().__init__(config, _CLASSIFIER_WIDTH)
