"""The blocks of the KPConv networks. `kpconv.specs.BLOCKS` gives them their names."""

import torch
from torch import Tensor

from kpconv import ops
from kpconv.batch import Batch
from kpconv.errors import SettingsError
from kpconv.features.table import input_width
from kpconv.geometry.kernels import shell_points
from kpconv.nn.convolutions import KPConv, KPConvD, KPConvX
from kpconv.nn.layers import NO_ACTIVATION, SLOPE, Block, Linear, Projection, Upsampled, normalize
from kpconv.ops.depthwise import Assignment
from kpconv.ops.reference import add_and_activate
from kpconv.settings import Architecture
from kpconv.specs import BlockSpec


class Unary(Block):
    takes_upsampled = True

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.project = Projection(in_channels, width, self.norms)

    def forward(self, x: Tensor | Upsampled, batch: Batch) -> Tensor:
        return self.project(x, None, SLOPE)


def _kpconv(spec: BlockSpec, in_channels: int, width: int, settings: Architecture) -> KPConv:
    cell = settings.cell_at(spec.level)
    return KPConv(
        in_channels,
        width,
        radius=settings.conv_radius * cell,
        extent=settings.extent * cell,
        kernel_size=settings.kernel_size,
        influence=settings.influence,
        aggregation=settings.aggregation,
        fixed_kernel_points=settings.fixed_kernel_points,
        deformable=spec.deformable,
        modulated=spec.deformable and settings.modulated,
    )


class Simple(Block):
    """KPConv, norm, activation. A strided one gives features to the points of the next level."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.conv = _kpconv(self.spec, in_channels, width, settings)
        self.norm = self.norms(width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        table = (batch.pools if self.spec.step else batch.neighbors)[self.level]
        queries, supports = batch.points[self.level + self.spec.step], batch.points[self.level]
        return normalize(self.norm, self.conv(x, queries, supports, table), None, SLOPE)


class ShellStem(Simple):
    """The stem of the KPConvX paper, whose kernel is that of the depthwise layers."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        radius, shells = settings.conv_radius * settings.cell_at(self.level), shell_points()
        self.conv = KPConv(
            in_channels,
            width,
            radius=radius,
            extent=radius,
            kernel_size=len(shells),
            aggregation="closest",
        )
        self.conv.kernel_points.copy_(torch.from_numpy(radius * shells))
        self.norm = self.norms(width)


class SlimStem(Block):
    """A stem that mixes each point's inputs, and convolves only the first few of the results.

    Most inputs, such as heights above the terrain, say little of a neighbour that its offset does
    not. The point itself gives all of them, at a third of a full stem's cost.
    """

    MIXED, CONVOLVED = 32, 5  # channels

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.mix = Projection(in_channels, self.MIXED, self.norms)
        self.conv = _kpconv(self.spec, self.CONVOLVED, width, settings)
        self.own = Linear(self.MIXED, width, bias=False)
        self.norm = self.norms(width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, points = self.mix(x, None, SLOPE), batch.points[self.level]
        few = x[:, : self.CONVOLVED].contiguous()
        convolved = self.conv(few, points, points, batch.neighbors[self.level])
        return normalize(self.norm, convolved + self.own(x), None, SLOPE)


class Bottleneck(Block):
    """The residual block: narrow to a quarter, convolve, widen, add the shortcut."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        inner = width // 4
        self.narrow = (
            Unary(self.spec, in_channels, inner, settings) if in_channels != inner else None
        )
        self.convolve = Simple(self.spec, inner, inner, settings)
        self.widen = Projection(inner, width, self.norms)
        self.shortcut = Projection(in_channels, width, self.norms) if in_channels != width else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        convolved = self.convolve(self.narrow(x, batch) if self.narrow else x, batch)
        x = ops.max_pool(x, batch.pools[self.level]) if self.spec.step else x
        x = self.shortcut(x, None, NO_ACTIVATION) if self.shortcut else x
        return self.widen(convolved, x, SLOPE)


class Inverted(Block):
    """The depthwise residual block: convolve, widen fourfold, narrow, add the shortcut."""

    skip_chance = 0.0  # for each crop, that training leaves only the shortcut

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        radius = settings.conv_radius * settings.cell_at(self.level)
        self.conv = (
            KPConvX(in_channels, radius=radius, gate_norm=self.spec.gate_norm)
            if self.spec.gated
            else KPConvD(in_channels, radius=radius)
        )
        self.norm = self.norms(in_channels)
        hidden = self.hidden_width(in_channels, width)
        self.widen = Unary(self.spec, in_channels, hidden, settings)
        self.narrow = Projection(hidden, width, self.norms)
        self.shortcut = Projection(in_channels, width, self.norms) if in_channels != width else None

    def hidden_width(self, in_channels: int, width: int) -> int:
        return 4 * in_channels

    def assign(self, batch: Batch) -> Assignment:
        return self.conv._assign(batch.points[self.level], batch.neighbors[self.level])

    def forward(self, x: Tensor, batch: Batch, assignment: Assignment | None = None) -> Tensor:
        """The blocks of a level have the same kernel points, so they can share one `assign`."""
        assignment = assignment or self.assign(batch)
        lengths = batch.lengths[self.level]
        convolved = self.conv._convolve(x, assignment, lengths)
        wide = self.widen(normalize(self.norm, convolved, None, SLOPE), batch)
        x = self.shortcut(x, None, NO_ACTIVATION) if self.shortcut else x
        if not (self.training and self.skip_chance):
            return self.narrow(wide, x, SLOPE)
        # Drawn on the CPU, whose random state a resumed run restores.
        kept = (torch.rand(len(lengths), 1) >= self.skip_chance) / (1 - self.skip_chance)
        kept = kept.to(x, non_blocking=True).repeat_interleave(lengths, 0, output_size=len(x))
        return add_and_activate(self.narrow(wide, None, NO_ACTIVATION) * kept, x, SLOPE)


class Slim(Inverted):
    """Half as wide inside. It keeps its level's width, and leaves widening to the next level."""

    def hidden_width(self, in_channels: int, width: int) -> int:
        return 2 * width


class Context(Block):
    """Starts a level from the features of the context cells, and not from the level below.

    What follows can then see far, without the fine cells of all that land being computed.
    """

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.out_channels = settings.width_at(self.level + 1)
        self.project = Projection(input_width(settings.features), self.out_channels, self.norms)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.context is None:
            raise SettingsError("The batch has no context. Build it with kpconv.make_batch.")
        return self.project(batch.context, None, SLOPE)


class MaxPool(Block):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return ops.max_pool(x, batch.pools[self.level])


class RealMaxPool(Block):
    """Padding does not count as a zero, so the KPConvX authors' own tables serve too."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        pools = batch.pools[self.level]
        return ops.max_pool(x, torch.where(pools < x.shape[0], pools, pools[:, :1]))


class Upsample(Block):
    def forward(self, x: Tensor, batch: Batch, skip: Tensor) -> Upsampled:
        return Upsampled(x, batch.upsamples[self.level - 1], skip)


class GlobalAverage(Block):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        sums = batch.members(self.level).to(x.dtype) @ x
        return sums / batch.lengths[self.level].clamp(min=1)[:, None]


class GlobalPool(GlobalAverage):
    """Widens each point's features, and then takes both their mean and their maximum."""

    def build(self, in_channels: int, width: int, settings: Architecture) -> None:
        self.project = Projection(in_channels, 2 * width, self.norms)
        self.out_channels = 4 * width

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, lengths = self.project(x, None, SLOPE), batch.lengths[self.level]
        # An exported graph cannot take a shape from the data.
        longest = x.shape[0] if torch.compiler.is_compiling() else int(lengths.max())
        # A short item repeats its first point, which changes no maximum.
        back = torch.arange(longest, device=x.device).minimum(lengths[:, None] - 1)
        members = (lengths.cumsum(0)[:, None] - 1 - back).int()
        return torch.cat([super().forward(x, batch), ops.max_pool(x, members)], dim=1)
