"""The blocks that an architecture can name, and the named networks that are made of them."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

# What ties a level of the pyramid to the next: a radius search, the cells of a grid, or
# farthest-point sampling.
Link = Literal["balls", "cells", "samples"]


SHAPE_TASKS = ("classification", "part_segmentation")
# Seen from above, cells are stored in squares of this side. Context cells are cubes of it.
BUCKET_IN_CELLS = 16
# In buckets: how far the land around a cell has a say in its object's class. Surfaces are judged
# first, then specks against those, and last the forest floor where neither is left.
OBJECT_REACH = 32 + 11 + 2
INSTANCE_REACH = 22  # the same for an instance, in the radii of its class's typical one
# The head, and the field of a batch, with each cell's way to the centre of its instance. The head
# gives it in buckets.
TO_CENTRE = "to_centre"
METRES_IN_UNIT = {
    "metre": 1.0,
    "foot": 0.3048,
    "us_survey_foot": 1200 / 3937,
    "centimetre": 0.01,
    "millimetre": 0.001,
    "degree": float("nan"),
}


class Ball(NamedTuple):
    """One scale of a PointNet++ set abstraction."""

    scale: float  # of the level's radius, and of its width
    members: int


@dataclass(frozen=True)
class BlockSpec:
    """All that networks, pyramids and the settings know about a block."""

    module: str  # its class, within kpconv.nn
    step: int = 0  # 1 if it starts a coarser level, -1 if it goes back to a finer one
    link: Link | None = None  # the kind of pyramid that it needs
    convolves: bool = False  # whether it needs a table of neighbours within a radius
    deformable: bool = False
    gated: bool = False
    gate_norm: str = "point"
    context: bool = False  # whether it starts over from the context cells, which reach farther
    width_share: float = 1.0  # of its level's width, that it outputs
    widens_for_pool: bool = True  # whether, before a `cell_pool`, it takes the next level's width
    balls: tuple[Ball, ...] = ()
    summarizes: bool = False  # whether it outputs a row for each item, not for each point
    level: int = 0  # of its input; `parse_blocks` fills it in


def _variants(name: str, rigid: BlockSpec) -> dict[str, BlockSpec]:
    deformable = replace(rigid, deformable=True, link="balls")
    return {
        name: rigid,
        f"{name}_strided": replace(rigid, step=1, link="balls"),
        f"{name}_deformable": deformable,
        f"{name}_deformable_strided": replace(deformable, step=1),
    }


_ABSTRACTION = BlockSpec("pointnet.SetAbstraction", step=1, link="samples", balls=(Ball(1, 32),))
BLOCKS = {
    "unary": BlockSpec("blocks.Unary"),
    **_variants("simple", BlockSpec("blocks.Simple", convolves=True, width_share=0.5)),
    **_variants("resnetb", BlockSpec("blocks.Bottleneck", convolves=True)),
    "stem": BlockSpec("blocks.Simple", convolves=True),
    "stem_slim": BlockSpec("blocks.SlimStem", convolves=True),
    "kpconvd": BlockSpec("blocks.Inverted", convolves=True),
    "kpconvx": BlockSpec("blocks.Inverted", convolves=True, gated=True),
    "stem_paper": BlockSpec("blocks.ShellStem", convolves=True),
    "kpconvx_paper": BlockSpec("blocks.Inverted", convolves=True, gated=True, gate_norm="item"),
    "kpconvd_slim": BlockSpec("blocks.Slim", convolves=True, widens_for_pool=False),
    "context": BlockSpec("blocks.Context", step=1, link="cells", context=True),
    "max_pool": BlockSpec("blocks.MaxPool", step=1, link="balls"),
    "cell_pool": BlockSpec("blocks.MaxPool", step=1, link="cells"),
    "cell_pool_paper": BlockSpec("blocks.RealMaxPool", step=1, link="cells"),
    "global_average": BlockSpec("blocks.GlobalAverage", summarizes=True),
    "global_pool": BlockSpec("blocks.GlobalPool", summarizes=True),
    "nearest_upsample": BlockSpec("blocks.Upsample", step=-1),
    "abstraction": _ABSTRACTION,
    "abstraction_msg": replace(_ABSTRACTION, balls=(Ball(0.5, 16), Ball(1, 32))),
    "global_abstraction": BlockSpec("pointnet.GlobalAbstraction", summarizes=True),
    "interpolate": BlockSpec("pointnet.Interpolate", step=-1, link="samples"),
    "propagation": BlockSpec("pointnet.Propagation"),
}


@functools.cache
def parse_blocks(*architecture: str) -> tuple[BlockSpec, ...]:
    blocks, level = [], 0
    for name in architecture:
        blocks.append(replace(BLOCKS[name], level=level))
        level += blocks[-1].step
    return tuple(blocks)


class PyramidSpec(NamedTuple):
    """The few settings that decide a pyramid."""

    blocks: tuple[BlockSpec, ...]
    cells: list[float]  # of each level, in metres
    cell_growth: float
    conv_radius: float  # in cells
    deform_radius: float
    limits: list[int]  # of each level's neighbours; empty for none
    takes_nearest: bool  # whether neighbours are the nearest few, at any distance

    @property
    def context_level(self) -> int | None:
        return next((block.level + 1 for block in self.blocks if block.context), None)

    def reach(self) -> tuple[float, float]:
        """How many metres away a cell, and a context cell, can change a point's result."""
        first_wide = self.context_level or len(self.cells)
        steps = list(enumerate(self.cells))[1:]
        steps += [
            (b.level, self.conv_radius * self.cells[b.level]) for b in self.blocks if b.convolves
        ]
        fine = sum(length for level, length in steps if level < first_wide)
        return fine, sum(length for _, length in steps)


def links_of(blocks: Sequence[BlockSpec]) -> set[Link]:
    """The kinds of pyramid that the blocks call for. A valid architecture has one at most."""
    links = {block.link for block in blocks if block.link}
    # Sampled levels have no table of their own neighbours.
    if "samples" in links and any(block.convolves for block in blocks):
        links.add("balls")
    return links


@dataclass(frozen=True)
class _Preset:
    """A named network is only a set of defaults for the settings that shape one."""

    encoder: list[str]
    decoder: list[str]
    width: int = 32
    width_growth: float = 2.0
    cell_growth: float = 2.0
    conv_radius: float = 2.5
    stochastic_depth: float = 0.0
    frozen_norms: float = 0.0
    neighbor_search: str = "radius"
    head_norm: bool = False
    summary: str = "global_average"  # in the decoder's place, to label whole shapes


def _bottlenecks(*blocks: str) -> _Preset:
    """One kind of block for each level after the first."""
    levels = [name for block in blocks for name in (f"{block}_strided", block)]
    return _Preset(["simple", "resnetb", *levels], ["nearest_upsample", "unary"] * len(blocks))


_DEPTHS = {False: (1, 1, 2, 2, 1), True: (3, 3, 9, 12, 3)}  # by whether the network is large


def _depthwise(block: str, large: bool) -> _Preset:
    depths = _DEPTHS[large]
    encoder = ["stem", *["kpconvd"] * depths[0]]
    for depth in depths[1:]:
        encoder += ["cell_pool", *[block] * depth]
    decoder = []
    for level in reversed(range(len(depths) - 1)):
        # The small networks spend nothing on the decoder, where the points are many.
        own = [block if level else "kpconvd"] if large else []
        decoder += ["nearest_upsample", "unary", *own]
    preset = _Preset(encoder, decoder, width_growth=1.41, cell_growth=2.2, conv_radius=2.1)
    return replace(preset, width=64, stochastic_depth=0.3) if large else preset


def paper_blocks(depths: Sequence[int], block: str, decoded: bool) -> tuple[list[str], list[str]]:
    """The encoder and the decoder of Thomas et al. (2024), with `block` from the second level."""
    encoder = ["stem_paper", *["kpconvd"] * depths[0]]
    for depth in depths[1:]:
        encoder += ["cell_pool_paper", *[block] * depth]
    return encoder, ["nearest_upsample", "unary", *[block] * decoded] * (len(depths) - 1)


def _paper(large: bool) -> _Preset:
    encoder, decoder = paper_blocks(_DEPTHS[large], "kpconvx_paper", decoded=large)
    ours = _depthwise("kpconvx", large)
    return replace(
        ours, encoder=encoder, decoder=decoder, neighbor_search="nearest", head_norm=True
    )


def _pointnet(block: str) -> _Preset:
    decoder = ["interpolate", "propagation"] * 4
    return _Preset([block] * 4, decoder, conv_radius=4.0, summary="global_abstraction")


_UP = ["nearest_upsample", "unary"]
_SLIM = "kpconvd_slim"
_CONTEXT = _Preset(
    [
        *("stem", "cell_pool", _SLIM, _SLIM, "cell_pool", _SLIM),
        *("context", _SLIM, "cell_pool", _SLIM, _SLIM),
    ],
    [*_UP, *_UP, _SLIM, *_UP, *_UP],
    width_growth=1.25,
    cell_growth=2.5,
    conv_radius=2.1,
    frozen_norms=0.3,
)

_SHAPES = _Preset(
    ["stem", _SLIM, "cell_pool", _SLIM, _SLIM, "cell_pool", _SLIM],
    [*_UP, *_UP],
    width=48,
    width_growth=1.6,
    conv_radius=2.1,
    summary="global_pool",
)

NETWORKS = {
    "kpconvd_context": _CONTEXT,
    "kpconvd_shapes": _SHAPES,
    "kpconvd_local": replace(_SHAPES, width=32, width_growth=1.4),
    "kpconv": _bottlenecks(*["resnetb"] * 4),
    "kpconv_deformable": _bottlenecks(*["resnetb"] * 2, *["resnetb_deformable"] * 2),
    "kpconvd": _depthwise("kpconvd", large=False),
    "kpconvd_large": _depthwise("kpconvd", large=True),
    "kpconvx": _depthwise("kpconvx", large=False),
    "kpconvx_large": _depthwise("kpconvx", large=True),
    "kpconvx_paper": _paper(large=False),
    "kpconvx_paper_large": _paper(large=True),
    "pointnet2": _pointnet("abstraction"),
    "pointnet2_msg": _pointnet("abstraction_msg"),
}
DEFAULT_NETWORK = "kpconvd_context"


class Registered(NamedTuple):
    """A block or a network from a user's module."""

    cls: type
    like: str  # the one of ours whose pyramid it gets
    module: str  # that registers it
    settings: dict[str, Any]  # the defaults of a network, where they differ from that one's


OWN_BLOCKS: dict[str, Registered] = {}
OWN_NETWORKS: dict[str, Registered] = {}


def _network_of(settings: dict[str, Any]) -> Any:
    """An architecture of one's own starts from the classic network's sizes."""
    return settings.get("network", "kpconv" if "architecture" in settings else DEFAULT_NETWORK)


def network_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Empty for an unknown name, which the settings then refuse."""
    network, labels_shapes = _network_of(given), given.get("task") == "classification"
    if isinstance(network, str) and (own := OWN_NETWORKS.get(network)):
        return network_defaults(given | {"network": own.like}) | own.settings | {"network": network}
    if not isinstance(network, str) or network not in NETWORKS:
        return {}
    settings = {"network": network, **asdict(NETWORKS[network])}
    encoder, decoder, summary = map(settings.pop, ("encoder", "decoder", "summary"))
    if given.get("task") in SHAPE_TASKS:  # A shape is seen whole, so it has no wider context.
        encoder = ["cell_pool" if name == "context" else name for name in encoder]
    return {"architecture": encoder + ([summary] if labels_shapes else decoder), **settings}


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base | changes`, except that naming another network drops what shaped the old one."""
    old = _network_of(base)
    if changes.get("network", old) == old:
        return base | changes
    shaping = {*network_defaults(base), "neighbor_limits"}
    return {name: value for name, value in base.items() if name not in shaping} | changes
