"""A whole block at once, for inference: a convolution and the linear layers after it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kpconv.ops.checks import check_shape
from kpconv.ops.convolution import CONVOLVE
from kpconv.ops.depthwise import Assignment, example_assignment, plain_depthwise
from kpconv.ops.dispatch import Op, Random
from kpconv.ops.reference import add_and_activate, gather


class Kernel(NamedTuple):
    """Of a rigid KPConv within one level, with linear influence. It has 16 points at most."""

    points: Tensor  # (N, 3)
    neighbors: Tensor  # (N, H), padded with N
    kernel_points: Tensor
    extent: float


class Layer(NamedTuple):
    """A layer with its norm folded in, and the slope of the leaky ReLU that follows."""

    weight: Tensor  # (D, C); or (K, C) for a depthwise layer, and (K, C, D) for a KPConv
    bias: Tensor
    slope: float
    assignment: Assignment | None = None  # makes the layer depthwise; only a first one can be
    kernel: Kernel | None = None  # or a KPConv


def run_chain(
    x: Tensor, layers: Sequence[Layer], added: Tensor | None = None, rows: Tensor | None = None
) -> Tensor:
    """Apply the layers in turn to x (N, C), with no gradient.

    The last one, which is not depthwise, adds `added` (N, D) before its activation; or, with `rows`
    (N,), those rows of it.
    """
    first = layers[0]
    table = first.assignment or first.kernel
    check_shape("features", x, len(table.neighbors) if table else "N", first.weight.shape[1])
    if rows is not None:
        check_shape("rows", rows, len(x))
    if added is not None:
        check_shape("shortcut", added, len(x) if rows is None else "S", len(layers[-1].bias))
    features = [x, *(layer.weight for layer in layers)]
    positions = [part for part in table or () if torch.is_tensor(part) and part.is_floating_point()]
    return CHAIN(x, layers, added, rows, features=features, positions=positions)


def _plain_chain(
    x: Tensor, layers: Sequence[Layer], added: Tensor | None, rows: Tensor | None
) -> Tensor:
    shortcut = added if rows is None or added is None else gather(added, rows)
    for number, (weight, bias, slope, assignment, kernel) in enumerate(layers, 1):
        if kernel:
            x = CONVOLVE.reference(
                x, weight, kernel[0], *kernel[:3], None, kernel[3], "linear", "sum"
            )
        else:
            x = (
                plain_depthwise(x, weight, assignment)
                if assignment
                else functional.linear(x, weight)
            )
        x = add_and_activate(x + bias, shortcut if number == len(layers) else None, slope)
    return x


def _examples(random: Random) -> list[tuple]:
    def layer(outputs: int, inputs: int, slope: float) -> Layer:
        return Layer(random.fixed(outputs, inputs), random.fixed(outputs), slope)

    depthwise = Layer(random.fixed(43, 24), random.fixed(24), 0.1, example_assignment(random))
    block = [depthwise, layer(40, 24, 0.1), layer(24, 40, 0.1)]
    kernel = Kernel(random.fixed(99, 3), random.table(99, 9, 99), random.fixed(15, 3), 0.4)
    stem = Layer(random.fixed(15, 7, 40), random.fixed(40), 0.1, kernel=kernel)
    return [
        (random.fixed(99, 7), [stem], None, None),
        (random.fixed(20, 24), block, random.fixed(20, 24), None),
        (
            random.fixed(200, 9),
            [layer(5, 9, 1.0)],
            random.fixed(7, 5),
            random.table(200, 1, 7)[:, 0],
        ),
    ]


CHAIN = Op("run_chain", _plain_chain, _examples, ("cpu",))
