"""A depthwise network turned into a plan for prediction on a CPU.

Norms are folded into the weights, and layers are strung into as few steps as can be. A plan holds
the weights as they were when it was made.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.geometry.levels import Level
from kpconv.nn import blocks, steps
from kpconv.nn.convolutions import KPConv, KPConvD
from kpconv.nn.layers import NO_ACTIVATION, SLOPE, Linear, Projection
from kpconv.nn.networks import KPCNN, KPFCNN
from kpconv.nn.steps import VECTOR, Kernel, Layer, Pass, Step, native_layers, padded, run_steps
from kpconv.ops.checks import check_table
from kpconv.ops.depthwise import DEPTHWISE
from kpconv.settings.network import LOGITS

_TORCH_PARTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.LeakyReLU)  # that our networks have
_HEAD_PARTS = [Linear, nn.LeakyReLU, Linear]


def can_fuse(net: nn.Module) -> bool:
    """Whether a plan can stand in for the network. A user's hook or layer must be seen to run."""
    if type(net) not in (KPFCNN, KPCNN):
        return False
    assert isinstance(net, KPFCNN | KPCNN)
    weights = next(net.parameters())
    changes = [spec.step for spec in net._specs if spec.step]
    is_u_shaped = changes == sorted(changes, reverse=True)
    return (
        (is_u_shaped if isinstance(net, KPFCNN) else not net._config.has_context)
        and weights.is_cpu
        and DEPTHWISE.is_fused([weights])  # as the back end and the type allow
        and native_layers() is not None
        and all(map(_is_untouched, net.modules()))
        and all(list(map(type, head)) == _HEAD_PARTS for head in _heads_of(net))
        and len({head[1].negative_slope for head in _heads_of(net)}) == 1
        and all(itertools.starmap(_has_a_step, itertools.pairwise([*net.blocks, None])))
    )


def plan_for(net: nn.Module) -> nn.Module:
    """What gives the results of `net` in evaluation soonest. It may be `net` itself."""
    return Plan(net) if isinstance(net, KPFCNN | KPCNN) and can_fuse(net) else net


def _heads_of(net: KPFCNN | KPCNN) -> list[Any]:
    return [net.head, *net.other_heads.values()]


def _is_untouched(part: nn.Module) -> bool:
    is_ours = type(part).__module__.startswith("kpconv.") or type(part) in _TORCH_PARTS
    is_watched = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
    return is_ours and not is_watched


def _has_a_step(block: Any, following: nn.Module | None) -> bool:
    """By exact types, since a subclass may compute anything."""
    if type(block) in (blocks.Simple, blocks.SlimStem) and type(conv := block.conv) is KPConv:
        is_rigid = (conv.influence, conv.aggregation, conv.offset_conv) == ("linear", "sum", None)
        return is_rigid and not block.spec.step and len(conv.kernel_points) <= VECTOR
    if type(block) in (blocks.Inverted, blocks.Slim):
        return type(block.conv) is KPConvD
    if type(block) is blocks.MaxPool:
        return block.spec.link == "cells"
    if type(block) is blocks.Upsample:
        return type(following) is blocks.Unary
    return type(block) in (blocks.Unary, blocks.Context, blocks.GlobalAverage, blocks.GlobalPool)


class Plan(nn.Module):
    """It takes a batch as its network does, or the two halves of a tile's work one at a time.

    The wide steps run on the context cells, and need nothing of the finer levels. The near steps
    are all the others. Without `with_head`, they end where the network's `embed` does.
    """

    @torch.no_grad()
    def __init__(self, net: KPFCNN | KPCNN, with_head: bool = True) -> None:
        super().__init__()
        self.net = net
        self._near: list[Step] = []
        self._wide: list[Step] = []
        self.width = self._add_blocks()  # of what the near steps give, without its padding
        self._has_head = with_head and isinstance(net, KPFCNN)
        if self._has_head:
            self._head_widths = self._add_heads()
            self.width = sum(self._head_widths)

    @property
    def context_width(self) -> int:
        last = self._wide[-1]
        assert isinstance(last, steps.Linear)
        return len(last.layers[-1].bias)

    def run_wide(self, features: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        """A row for each context cell, for `Pass.context`. Only those at `rows` are computed."""
        return run_steps(self._wide, features, rows, this)

    def run_near(self, features: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        """(rows, width)."""
        return run_steps(self._near, features, rows, this).take(rows, axis=0)[:, : self.width]

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Of each class, from what `run_near` gives."""
        return native_layers().softmax(outputs, self.net._head_rows)

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """As the network gives them, with any other heads' values after them."""
        return torch.cat(self._of_each_head(torch.from_numpy(outputs)), dim=1).numpy()

    def head_values(self, outputs: np.ndarray, name: str) -> np.ndarray:
        """The columns of one of the other heads, in what `run_near` gives."""
        parts = np.split(outputs, np.cumsum(self._head_widths), axis=1)
        return parts[1 + list(self.net.other_heads).index(name)]

    def forward(self, batch: Batch) -> Any:
        x = self._run_batch(batch)
        if not self._has_head:
            return self.net._run_heads(self.net.blocks[-1](x, batch))
        values = [part.contiguous() for part in self._of_each_head(x)]
        names = [LOGITS, *self.net.other_heads]
        return dict(zip(names, values, strict=True)) if self.net.other_heads else values[0]

    def _of_each_head(self, outputs: Tensor) -> list[Tensor]:
        logits, *others = outputs.split(self._head_widths, dim=1)
        return [self.net._merge_subclasses(logits), *others]

    def embed(self, batch: Batch) -> Tensor:
        if isinstance(self.net, KPFCNN):
            return Plan(self.net, with_head=False)._run_batch(batch)
        return self.net.blocks[-1](self._run_batch(batch), batch)

    def _run_batch(self, batch: Batch) -> Tensor:
        levels = {}
        for number, (xyz, table) in enumerate(zip(batch.points, batch.neighbors, strict=True)):
            neighbors = check_table("neighbors", table, len(xyz))
            levels[number] = Level.of_table(xyz.numpy(), neighbors.numpy())
        for number, upsamples in enumerate(batch.upsamples):
            parents = check_table("upsamples", upsamples, len(levels[number + 1].xyz) - 1)[:, 0]
            levels[number] = levels[number]._replace(parents=parents.int().contiguous().numpy())
        this = Pass(levels, torch.get_num_threads())
        if self._wide:
            assert batch.context is not None
            rows = np.arange(len(batch.context))
            this.context = self.run_wide(batch.context.numpy(), rows, this)
        last = self._near[-1]
        rows = np.arange(len(levels[last.level + isinstance(last, steps.Pool)].xyz))
        return torch.from_numpy(self.run_near(batch.features.numpy(), rows, this))

    def _add_heads(self) -> list[int]:
        """They run side by side as one head, the classes first. Returns the width of each."""
        firsts, activations, lasts = zip(*_heads_of(self.net), strict=True)
        weight, bias = torch.cat([f.weight for f in firsts]), torch.cat([f.bias for f in firsts])
        _append(self._near, 0, _linear(weight, bias, activations[0].negative_slope))
        weight = torch.block_diag(*(last.weight for last in lasts))
        bias = torch.cat([last.bias for last in lasts])
        _append(self._near, 0, _linear(weight, bias, NO_ACTIVATION))
        return [len(last.bias) for last in lasts]

    def _add_blocks(self) -> int:
        """Returns the width of the last block."""
        into, width, context_level = self._near, 0, None
        for before, block in itertools.pairwise(list[Any]([None, *self.net.blocks])):
            if isinstance(block, blocks.Context):
                into, context_level = self._wide, block.level + 1
                _append(into, context_level, _projection(block.project, SLOPE))
            elif isinstance(block, blocks.Unary) and isinstance(before, blocks.Upsample):
                # The coarse half is multiplied before it is upsampled, where the rows are fewer.
                weight, bias = _folded(block.project)
                _append(into, before.level, _linear(weight[:, :width], 0 * bias, NO_ACTIVATION))
                of_skip = _linear(weight[:, width:], bias, SLOPE)._replace(takes_shortcut=True)
                if before.level == context_level and into is self._wide:
                    into = self._near
                    into.append(steps.AddContext(block.level, [of_skip]))
                else:
                    into.append(steps.Upsample(block.level, [of_skip]))
            elif isinstance(block, blocks.Unary):
                _append(into, block.level, _projection(block.project, SLOPE))
            elif isinstance(block, blocks.Simple):
                into.append(_stem(block))
            elif isinstance(block, blocks.SlimStem):
                _append(into, block.level, _projection(block.mix, SLOPE))
                into.append(_stem(block))
            elif isinstance(block, blocks.Inverted):
                into.append(_depthwise(block))
            elif isinstance(block, blocks.MaxPool):
                into.append(steps.Pool(block.level))
            width = width if block.spec.summarizes else block.out_channels
        return width


def _append(into: list[Step], level: int, layer: Layer) -> None:
    """A linear layer runs on the rows that the step before still holds in its cache."""
    if into and isinstance(into[-1], steps.Linear):
        into[-1].layers.append(layer)
    else:
        into.append(steps.Linear(level, [layer]))


def _folded(projection: Projection) -> tuple[Tensor, Tensor]:
    scale, shift = projection.norm.folded()
    return projection.linear.weight * scale[:, None], shift


def _linear(weight: Tensor, bias: Tensor, slope: float) -> Layer:
    inputs = weight.shape[1]
    panels = padded(weight.detach().numpy().T).reshape(inputs, -1, VECTOR).swapaxes(0, 1)
    return Layer(padded(panels), padded(bias.detach().numpy()), inputs, slope)


def _projection(projection: Projection, slope: float) -> Layer:
    return _linear(*_folded(projection), slope)


def _stem(block: blocks.Simple | blocks.SlimStem) -> steps.Rigid:
    scale, shift = block.norm.folded()
    weight = block.conv.weights.permute(2, 1, 0).flatten(1)
    if isinstance(block, blocks.SlimStem):
        weight = torch.cat([weight, block.own.weight], dim=1)
    layer = _linear(weight * scale[:, None], shift, SLOPE)
    kernel = Kernel(block.conv.kernel_points.numpy(), block.conv.extent)
    return steps.Rigid(block.level, [layer], kernel, block.conv.weights.shape[1])


def _depthwise(block: blocks.Inverted) -> steps.Depthwise:
    scale, shift = block.norm.folded()
    weights = (block.conv.weights * scale).numpy()
    layers = [
        Layer(padded(weights), padded(shift.detach().numpy()), weights.shape[1], SLOPE),
        _projection(block.widen.project, SLOPE),
        _projection(block.narrow, SLOPE)._replace(takes_shortcut=True),
    ]
    shortcut = None
    if block.shortcut:
        shortcut = steps.Linear(block.level, [_projection(block.shortcut, NO_ACTIVATION)])
    kernel = Kernel(block.conv.kernel_points.numpy(), block.conv.radius)
    return steps.Depthwise(block.level, layers, kernel, shortcut)
