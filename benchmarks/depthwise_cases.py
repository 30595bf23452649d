"""One KPConvD and one KPConvX layer, forward and backward, against plain torch."""

from collections.abc import Iterator

import torch
from harness import CELL, OURS, Result, race, require_close, stacked_spheres

from kpconv import Config, ops
from kpconv.geometry.pyramid import pyramid_for
from kpconv.nn import KPConvD, KPConvX


def _race_layer(layer: KPConvD, points: torch.Tensor, table: torch.Tensor) -> Result:
    channels = layer.weights.shape[1]
    x = torch.randn(len(points), channels, device=points.device, requires_grad=True)
    grad = torch.randn_like(x)

    def ours() -> list[torch.Tensor]:
        out = layer(x, points, table)
        return [out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], grad)]

    reference = ops.use_backend("reference")(ours)
    name = f"{type(layer).__name__}, forward and backward, {channels} channels"
    for mine, theirs in zip(ours(), reference(), strict=True):
        require_close(mine, theirs, name)
    return race(f"{name} on {len(points):,} points", {OURS: ours, "plain torch": reference}, 5)


def run(device: torch.device) -> Iterator[Result]:
    """The first levels of the large networks."""
    config = Config(network="kpconvx_large", cell_size=CELL, neighbor_limits=[12, 16, 20, 20, 20])
    pyramid = pyramid_for(*stacked_spheres()[:2], config.pyramid)
    for layer_type in (KPConvD, KPConvX):
        for level in range(4):
            radius = config.conv_radius * config.cell_at(level)
            inputs = map(torch.from_numpy, (pyramid.points[level], pyramid.neighbors[level]))
            layer = layer_type(config.width_at(level), radius=radius)
            yield _race_layer(layer.to(device), *(tensor.to(device) for tensor in inputs))
