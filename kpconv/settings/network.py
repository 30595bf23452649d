"""Settings of a network, and of the batches that it is given."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

import pydantic
from pydantic import Field

from kpconv.settings.base import (
    INPUT,
    NETWORK,
    PREDICTION,
    RUN,
    TRAINING,
    Few,
    Length,
    Listed,
    NonNegative,
    Positive,
    Range,
    Share,
)
from kpconv.settings.data import CellSettings, ClassScheme, Inputs
from kpconv.specs import BLOCKS, NETWORKS, BlockSpec, PyramidSpec, links_of, parse_blocks

_MOST_CHANNELS = 16_384  # at any level
_Cells = Annotated[float, Field(gt=0, le=100)]
if TYPE_CHECKING:
    _Block = str
    _Network = str
else:
    _Block, _Network = Literal[*BLOCKS], Literal[*NETWORKS]


class Architecture(Inputs, ClassScheme):
    """All that a network is built from."""

    network: Annotated[_Network, NETWORK]  # It gives the next nine their defaults.
    architecture: Annotated[list[_Block], Listed, Field(min_length=1, max_length=500), NETWORK]
    width: Annotated[int, Field(ge=4, le=4096), NETWORK]
    width_growth: Annotated[float, Field(ge=1, le=4), NETWORK]
    cell_growth: Annotated[float, Field(ge=1, le=16), NETWORK]
    conv_radius: Annotated[_Cells, NETWORK]
    stochastic_depth: Annotated[float, Field(ge=0, lt=1), TRAINING]
    frozen_norms: Annotated[Share, TRAINING]
    neighbor_search: Annotated[Literal["radius", "nearest"], NETWORK]
    head_norm: Annotated[bool, NETWORK]
    neighbor_limits: Annotated[list[Few], Listed, TRAINING | PREDICTION] = []
    outputs: Annotated[Annotated[int, Field(ge=1, le=_MOST_CHANNELS)] | None, NETWORK] = None
    subclasses: Annotated[dict[str, Annotated[int, Field(ge=1, le=100)]], NETWORK] = {}
    kernel_size: Annotated[int, Field(ge=3, le=256), NETWORK] = 15
    fixed_kernel_points: Annotated[Literal["center", "verticals", "none"], NETWORK] = "center"
    extent: Annotated[Positive, NETWORK] = 1.2
    influence: Annotated[Literal["linear", "gaussian", "constant"], NETWORK] = "linear"
    aggregation: Annotated[Literal["sum", "closest"], NETWORK] = "sum"
    batch_norm: Annotated[bool, NETWORK] = True
    batch_norm_momentum: Annotated[Share, TRAINING] = 0.1
    deform_radius: Annotated[_Cells, NETWORK] = 5.0
    modulated: Annotated[bool, NETWORK] = False

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return parse_blocks(*self.architecture)

    @property
    def has_context(self) -> bool:
        return any(block.context for block in self.blocks)

    @property
    def head_rows(self) -> list[int]:
        """For each class, how many outputs of the head add up to it."""
        return [self.subclasses.get(name, 1) for name in self.classes]

    @property
    def pyramid(self) -> PyramidSpec:
        cells = [self.cell_at(level) for level in range(self.levels)]
        sizes = self.cell_growth, self.conv_radius, self.deform_radius, self.neighbor_limits
        return PyramidSpec(self.blocks, cells, *sizes, self.neighbor_search == "nearest")

    @property
    def levels(self) -> int:
        """How many levels the pyramid has."""
        return 1 + sum(block.step > 0 for block in self.blocks)

    def cell_at(self, level: int) -> float:
        """Give the size of the cells at a level of the pyramid.

        Args:
            level: From 0, the finest.

        Returns:
            The side of a cell, in metres.
        """
        return self.cell_size * self.cell_growth**level

    def width_at(self, level: int) -> int:
        """Give the width of the network at a level of the pyramid.

        Args:
            level: From 0, the finest.

        Returns:
            The number of channels. It is a multiple of 16 if `width` is, for the CPU kernels' sake.
        """
        step = math.gcd(self.width, 16)
        return step * math.ceil(self.width * self.width_growth**level / step)

    @pydantic.model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.neighbor_limits and len(self.neighbor_limits) != self.levels:
            raise ValueError(
                f"neighbor_limits has {len(self.neighbor_limits)} values, "
                f"but the architecture has {self.levels} levels."
            )
        if self.levels > 16 or self.width_at(self.levels - 1) > _MOST_CHANNELS:
            raise ValueError(
                f"A network can have 16 levels and {_MOST_CHANNELS:,} channels at most. "
                "Lower width or width_growth, or shorten the architecture."
            )
        if len(links_of(self.blocks)) > 1:
            raise ValueError(
                "The architecture mixes blocks that need different pyramids. Keep to one of: "
                "strided and deformable blocks; cell_pool; or PointNet++'s blocks."
            )
        if sum(block.context for block in self.blocks) > 1:
            raise ValueError("The architecture can have only one context block.")
        if any(block.gated for block in self.blocks) and self.width % 4:
            raise ValueError(f"KPConvX needs a width that is a multiple of 4, not {self.width}.")
        return self


class Batching(Architecture, CellSettings):
    """How cells are cut into crops, augmented, and stacked for a network."""

    crop_radius: Annotated[Length, INPUT] = 3.0
    sampling: Annotated[Literal["tempered", "balanced", "potentials", "clouds"], TRAINING] = (
        "balanced"
    )
    crops_per_batch: Annotated[Few, TRAINING] = 5
    batch_points: Annotated[int, Field(ge=1, le=10**8), TRAINING | PREDICTION] = 20_000
    judge_objects: Annotated[bool, PREDICTION | RUN] = False
    test_protocol: Annotated[Literal["single", "original", "whole"], PREDICTION | RUN] = "single"
    augment_rotation: Annotated[Literal["vertical", "all", "none"], TRAINING] = "vertical"
    augment_scale: Annotated[Range, TRAINING] = (0.9, 1.1)
    augment_anisotropic: Annotated[bool, TRAINING] = True
    augment_mirror: Annotated[list[Literal["x", "y", "z"]], Listed, TRAINING] = ["x"]
    augment_noise: Annotated[NonNegative, TRAINING] = 0.001
    turn_grids: Annotated[bool, TRAINING] = False
    augment_color_drop: Annotated[Share, TRAINING] = 0.2
    augment_density: Annotated[float, Field(gt=0, le=1), TRAINING] = 1.0
    augment_slope: Annotated[NonNegative, TRAINING] = 0.0

    @pydantic.model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.augment_scale[0] > self.augment_scale[1]:
            raise ValueError("augment_scale must give the smallest scale first.")
        return self
