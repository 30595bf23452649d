"""One KPConv layer, forward and backward, against torch-pointcloud's and the dense reference."""

from collections.abc import Iterator

import torch
from harness import CELL, OURS, Result, race, require_close
from network_cases import standard_batch, standard_config
from torch_pointcloud.layers.kpconv_blocks import KPConv as PeerKPConv

from kpconv import Batch, ops
from kpconv.nn import KPConv


def _race_layer(batch: Batch, level: int, channels: int) -> Result:
    points, table, radius = batch.points[level], batch.neighbors[level], 2.5 * CELL * 2**level
    layer = KPConv(channels, channels, radius=radius).to(points.device)
    peer = PeerKPConv(3, channels, channels, 15, radius, layer.extent).to(points.device)
    peer.load_state_dict({"weight": layer.weights, "kernel": layer.kernel_points})
    rows, columns = (table < len(points)).nonzero().T
    edges = torch.stack([table[rows, columns].long(), rows])
    x = torch.randn(len(points), channels, device=points.device, requires_grad=True)
    grad = torch.randn_like(x)

    def with_gradients(out: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        return [out.detach(), *torch.autograd.grad(out, [x, weights], grad)]

    def ours() -> list[torch.Tensor]:
        return with_gradients(layer(x, points, points, table), layer.weights)

    contenders = {
        OURS: ours,
        "torch-pointcloud": lambda: with_gradients(peer(x, points, edges), peer.weight),
        "dense reference": ops.use_backend("reference")(ours),
    }
    for name, contender in contenders.items():
        for mine, theirs in zip(ours(), contender(), strict=True):
            require_close(mine, theirs, f"the layer of {name}")
    return race(
        f"One layer, forward and backward, {channels} channels on level {level}", contenders, 5
    )


def run(device: torch.device) -> Iterator[Result]:
    batch = standard_batch(standard_config(deformable=False)).to(device)
    for level, channels in enumerate([32, 64, 128, 256]):
        yield _race_layer(batch, level, channels)
