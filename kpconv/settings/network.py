"""Settings of a network, and of the batches that it is given."""

import math
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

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
    as_list,
)
from kpconv.settings.data import CellSettings, ClassScheme, Inputs
from kpconv.specs import (
    BLOCKS,
    NETWORKS,
    OWN_BLOCKS,
    OWN_NETWORKS,
    SHAPE_TASKS,
    TO_CENTRE,
    BlockSpec,
    PyramidSpec,
    links_of,
    network_defaults,
    parse_blocks,
)

_MOST_CHANNELS = 16_384  # at any level
_Cells = Annotated[float, Field(gt=0, le=100)]
_Width = Annotated[int, Field(ge=1, le=_MOST_CHANNELS)]
LOGITS = "logits"  # the key of the class scores, among several outputs
# A head's name is also that of a module, of a word of --extra and of a field in a file.
_HEAD_NAME = re.compile(r"[a-z][a-z0-9_]{0,19}")
_TAKEN = (LOGITS, "preds", "confidence", "probabilities", "none", "x", "y", "z")


class Architecture(Inputs, ClassScheme):
    """All that a network is built from."""

    network: Annotated[str, NETWORK]  # It gives the next nine their defaults.
    architecture: Annotated[list[str], Listed, Field(min_length=1, max_length=500), NETWORK]
    width: Annotated[int, Field(ge=4, le=4096), NETWORK]
    width_growth: Annotated[float, Field(ge=1, le=4), NETWORK]
    cell_growth: Annotated[float, Field(ge=1, le=16), NETWORK]
    conv_radius: Annotated[_Cells, NETWORK]
    stochastic_depth: Annotated[float, Field(ge=0, lt=1), TRAINING]
    frozen_norms: Annotated[Share, TRAINING]
    neighbor_search: Annotated[Literal["radius", "nearest"], NETWORK]
    head_norm: Annotated[bool, NETWORK]
    neighbor_limits: Annotated[list[Few], Listed, TRAINING | PREDICTION] = []
    outputs: Annotated[_Width | None, NETWORK] = None
    heads: Annotated[dict[str, _Width], NETWORK] = {}
    # With these two, a model can be described and batched without the user's code.
    own_blocks: Annotated[dict[str, str], NETWORK] = {}
    imports: Annotated[dict[str, str], RUN] = {}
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
        return parse_blocks(*(self.own_blocks.get(name, name) for name in self.architecture))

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

    @pydantic.model_validator(mode="before")
    @classmethod
    def _note_own_code(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """A name is one of ours, a registered one, or one that stored settings vouch for."""
        imports, likes = (settings.get(name, {}) for name in ("imports", "own_blocks"))
        if not (isinstance(imports, dict) and isinstance(likes, dict)):
            return settings  # Their own checks will refuse them.
        network, blocks = str(settings.get("network")), as_list(settings.get("architecture", []))
        needed, own_blocks = {}, {}
        if network not in NETWORKS:
            _check_name("network", network, [*NETWORKS, *OWN_NETWORKS, *imports.keys() - likes])
            own = OWN_NETWORKS.get(network)
            needed[network] = own.module if own else imports[network]
            if own is None and network_defaults({}).keys() - settings.keys():
                raise ValueError(how_to_import(network, needed[network]))
        for name in map(str, blocks if isinstance(blocks, list | tuple) else ()):
            if name not in BLOCKS:
                _check_name("architecture", name, [*BLOCKS, *OWN_BLOCKS, *imports.keys() & likes])
                own = OWN_BLOCKS.get(name)
                needed[name] = own.module if own else imports[name]
                own_blocks[name] = likes[name] if name in likes else OWN_BLOCKS[name].like
                _check_name("own_blocks", str(own_blocks[name]), BLOCKS)
        if not (needed or imports or likes):
            return settings
        return settings | {"imports": needed, "own_blocks": own_blocks}

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if wrong := [n for n in self.heads if n in _TAKEN or not _HEAD_NAME.fullmatch(n)]:
            raise ValueError(
                f"A head cannot be named {wrong[0]!r}. Use up to 20 small letters, digits and "
                f"underscores, and none of: {', '.join(_TAKEN)}."
            )
        if self.heads and self.outputs:
            raise ValueError(
                "heads stand beside class scores, and outputs in their place. Give one of the two."
            )
        return self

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


def how_to_import(name: str, module: str) -> str:
    return (
        f"The model needs {name!r}, which the module {module} registers. If you trust that module, "
        f"run kpconv --import {module} COMMAND ...; in Python, import it first."
    )


def _check_name(setting: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(
            f"The setting {setting} cannot be {name[:60]!r}. There are: "
            f"{', '.join(map(repr, dict.fromkeys(known)))}. For one of your own, import the "
            "module that registers it, as in kpconv --import MODULE COMMAND."
        )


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
    augment_lines: Annotated[Share, TRAINING] = 0.0
    augment_mix: Annotated[Share, TRAINING] = 0.0
    vector_fields: Annotated[list[str], Listed, TRAINING] = []
    length_fields: Annotated[list[str], Listed, TRAINING] = []

    @property
    def field_kinds(self) -> dict[str, str]:
        """The fields that follow the augmentation, each as a "vector" or a "length"."""
        vectors = dict.fromkeys(self.vector_fields, "vector")
        vectors |= {TO_CENTRE: "vector"} if self.instances else {}
        return vectors | dict.fromkeys(self.length_fields, "length")

    @pydantic.model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.augment_scale[0] > self.augment_scale[1]:
            raise ValueError("augment_scale must give the smallest scale first.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.augment_mix and self.task in SHAPE_TASKS:
            raise ValueError("augment_mix is for scenes: a mix of two shapes has no true label.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_fields(self) -> Self:
        if both := set(self.vector_fields) & set(self.length_fields):
            raise ValueError(f"{min(both)!r} is in both vector_fields and length_fields.")
        if self.vector_fields and self.up != "z":
            raise ValueError(
                f"vector_fields would not be turned upright with the points, from up={self.up}. "
                "Turn the clouds and their vectors yourself, so that z is up."
            )
        return self
