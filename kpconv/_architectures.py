"""The named networks. Each is only a set of defaults for the settings that shape a network."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

Block = Literal[
    "unary",
    "simple",
    "simple_strided",
    "simple_deformable",
    "simple_deformable_strided",
    "resnetb",
    "resnetb_strided",
    "resnetb_deformable",
    "resnetb_deformable_strided",
    "stem",
    "kpconvd",
    "kpconvx",
    "max_pool",
    "cell_pool",
    "global_average",
    "nearest_upsample",
    "abstraction",
    "abstraction_msg",
    "global_abstraction",
    "interpolate",
    "propagation",
]
Network = Literal[
    "kpconv",
    "kpconv_deformable",
    "kpconvd",
    "kpconvd_large",
    "kpconvx",
    "kpconvx_large",
    "pointnet2",
    "pointnet2_msg",
]


class Ball(NamedTuple):
    scale: float  # of the level's radius, and of its width
    members: int


BALLS = {"abstraction": [Ball(1, 32)], "abstraction_msg": [Ball(0.5, 16), Ball(1, 32)]}
Link = Literal["balls", "cells", "samples"]  # what ties a level of the pyramid to the next


def starts_level(block: str) -> bool:
    return block.endswith("_strided") or block in ("max_pool", "cell_pool", *BALLS)


def ends_level(block: str) -> bool:
    return block in ("nearest_upsample", "interpolate")


def links_of(architecture: Sequence[str]) -> set[Link]:
    """The kinds of pyramid that the blocks call for. They must agree."""
    links: set[Link] = set()
    for block in architecture:
        if block in (*BALLS, "interpolate"):
            links.add("samples")
        elif block == "cell_pool":
            links.add("cells")
        elif starts_level(block) or "_deformable" in block:
            links.add("balls")
    convolves = any(b.startswith(("simple", "resnetb", "stem", "kpconv")) for b in architecture)
    if convolves and "samples" in links:  # Sampled levels have no table of their own neighbours.
        links.add("balls")
    return links


@dataclass(frozen=True)
class _Preset:
    encoder: list[str]
    decoder: list[str]
    width: int = 32
    width_growth: float = 2.0
    cell_growth: float = 2.0
    conv_radius: float = 2.5
    stochastic_depth: float = 0.0
    summary: str = "global_average"  # in the decoder's place, to label whole shapes


def _bottlenecks(*blocks: str) -> _Preset:
    """One kind of block for each level after the first."""
    levels = [name for block in blocks for name in (f"{block}_strided", block)]
    return _Preset(["simple", "resnetb", *levels], ["nearest_upsample", "unary"] * len(blocks))


def _depthwise(block: str, large: bool) -> _Preset:
    depths = (3, 3, 9, 12, 3) if large else (1, 1, 2, 2, 1)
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


def _pointnet(block: str) -> _Preset:
    decoder = ["interpolate", "propagation"] * 4
    return _Preset([block] * 4, decoder, conv_radius=4.0, summary="global_abstraction")


_PRESETS = {
    "kpconv": _bottlenecks(*["resnetb"] * 4),
    "kpconv_deformable": _bottlenecks(*["resnetb"] * 2, *["resnetb_deformable"] * 2),
    "kpconvd": _depthwise("kpconvd", large=False),
    "kpconvd_large": _depthwise("kpconvd", large=True),
    "kpconvx": _depthwise("kpconvx", large=False),
    "kpconvx_large": _depthwise("kpconvx", large=True),
    "pointnet2": _pointnet("abstraction"),
    "pointnet2_msg": _pointnet("abstraction_msg"),
}
_DEFAULT: Network = "kpconvx"


def _network_of(settings: dict[str, Any]) -> Any:
    """An architecture of one's own starts from the classic network's sizes."""
    return settings.get("network", "kpconv" if "architecture" in settings else _DEFAULT)


def network_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Empty for an unknown name, which the settings then refuse."""
    network, labels_shapes = _network_of(given), given.get("task") == "classification"
    if not isinstance(network, str) or network not in _PRESETS:
        return {}
    settings = {"network": network, **asdict(_PRESETS[network])}
    encoder, decoder, summary = map(settings.pop, ("encoder", "decoder", "summary"))
    return {"architecture": encoder + ([summary] if labels_shapes else decoder), **settings}


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base | changes`, except that naming another network drops what shaped the old one."""
    old = _network_of(base)
    if changes.get("network", old) == old:
        return base | changes
    shaping = {*network_defaults(base), "neighbor_limits"}
    return {name: value for name, value in base.items() if name not in shaping} | changes
