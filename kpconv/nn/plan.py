"""A network turned into a plan for inference: norms are folded in, and each block is one kernel.

The plan is a copy that shares the network's loop over its blocks, and has a step of its own in
place of each part that can be fused. It holds the weights as they were when it was made.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.nn.blocks import Inverted, Simple, Slim
from kpconv.nn.layers import NO_ACTIVATION, SLOPE, Linear, Projection, Upsampled
from kpconv.nn.networks import KPCNN, KPFCNN
from kpconv.ops.chain import CHAIN, Kernel, Layer, run_chain
from kpconv.ops.checks import check_positions, check_table
from kpconv.ops.depthwise import Assignment

_WIDEST = 256  # Wider weights leave the core's cache, and are better used on all the rows at once.
_WIDEST_STEM = 16  # in kernel points, and in channels


def can_fuse(net: nn.Module) -> bool:
    """Whether the network is one of ours, on the CPU's kernels. A user's hook must see it run."""
    is_watched = any(part._forward_hooks or part._forward_pre_hooks for part in net.modules())
    return (
        type(net) in (KPFCNN, KPCNN) and not is_watched and CHAIN.is_fused([next(net.parameters())])
    )


@torch.no_grad()
def plan_for(net: nn.Module) -> nn.Module:
    """What gives the results of `net` in evaluation soonest. It may be `net` itself."""
    return _fused(net) if can_fuse(net) else net


def _fused(part: nn.Module) -> nn.Module:
    if "forward" in vars(part) or not part._modules:
        return part
    if isinstance(part, Projection) and type(part) is Projection:
        return _Projection(part)
    if isinstance(part, Simple) and type(part) is Simple and _is_stem(part):
        return _Stem(part)
    if isinstance(part, Inverted) and type(part) in (Inverted, Slim) and _is_narrow_depthwise(part):
        return _Depthwise(part)
    if isinstance(part, nn.Sequential) and _is_head(part):
        return _Head(part)
    clone = copy.copy(part)
    clone._modules = OrderedDict((name, _fused(child)) for name, child in part.named_children())
    return clone if list(clone.children()) != list(part.children()) else part


def _is_head(layers: nn.Sequential) -> bool:
    is_ours = list(map(type, layers)) == [Linear, nn.LeakyReLU, Linear]
    return is_ours and layers[-1].bias is not None  # The gates of KPConvX have none.


def _is_stem(block: Simple) -> bool:
    conv = block.conv
    is_plain = (conv.influence, conv.aggregation, conv.offset_conv) == ("linear", "sum", None)
    return is_plain and not block.spec.step and max(conv.weights.shape[:2]) <= _WIDEST_STEM


def _is_narrow_depthwise(block: Inverted) -> bool:
    return not block.spec.gated and block.conv.weights.shape[1] <= _WIDEST


def _folded(projection: Projection, slope: float) -> Layer:
    scale, shift = projection.norm.folded()
    return Layer(projection.linear.weight * scale[:, None], shift, slope)


class _Projection(nn.Module):
    def __init__(self, plain: Projection) -> None:
        super().__init__()
        self.plain, self.layer = plain, _folded(plain, NO_ACTIVATION)

    def forward(
        self, x: Tensor | Upsampled, shortcut: Tensor | None = None, slope: float = NO_ACTIVATION
    ) -> Tensor:
        weight, bias, *_ = self.layer
        if isinstance(x, Tensor) and x.shape[1] <= _WIDEST:
            return run_chain(x, [Layer(weight, bias, slope)], shortcut)
        if isinstance(x, Upsampled) and x.coarse.shape[1] <= _WIDEST and shortcut is None:
            of_coarse, of_skip = weight.split([x.coarse.shape[1], x.skip.shape[1]], dim=1)
            coarse = run_chain(x.coarse, [Layer(of_coarse, 0 * bias, NO_ACTIVATION)])
            rows = check_table("upsamples", x.upsamples, len(coarse))[:, 0]
            return run_chain(x.skip, [Layer(of_skip, bias, slope)], coarse, rows)
        return self.plain(x, shortcut, slope)


class _Stem(nn.Module):
    def __init__(self, block: Simple) -> None:
        super().__init__()
        scale, shift = block.norm.folded()
        self.conv, self.level = block.conv, block.level
        self.layer = Layer(block.conv.weights * scale, shift, SLOPE)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        points = batch.points[self.level]
        table = check_positions(points, points, batch.neighbors[self.level])
        kernel = Kernel(points, table, self.conv.kernel_points, self.conv.extent)
        return run_chain(x, [self.layer._replace(kernel=kernel)])


class _Depthwise(nn.Module):
    def __init__(self, block: Inverted) -> None:
        super().__init__()
        scale, shift = block.norm.folded()
        self.assign, self.shortcut = block.assign, block.shortcut and _fused(block.shortcut)
        self.conv = Layer(block.conv.weights * scale, shift, SLOPE)
        self.linear = [_folded(block.widen.project, SLOPE), _folded(block.narrow, SLOPE)]

    def forward(self, x: Tensor, batch: Batch, assignment: Assignment) -> Tensor:
        layers = [self.conv._replace(assignment=assignment), *self.linear]
        return run_chain(x, layers, self.shortcut(x) if self.shortcut else x)


class _Head(nn.Module):
    def __init__(self, plain: nn.Sequential) -> None:
        super().__init__()
        self.plain, parts = plain, list[Any](plain)
        first, activation, last = parts
        self.layers = [
            Layer(first.weight, first.bias, activation.negative_slope),
            Layer(last.weight, last.bias, NO_ACTIVATION),
        ]

    def forward(self, x: Tensor | Upsampled) -> Tensor:
        if isinstance(x, Tensor) and x.shape[1] <= _WIDEST:
            return run_chain(x, self.layers).contiguous()
        return self.plain(x)
