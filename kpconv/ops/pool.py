"""Moves features between the levels of a pyramid: max pooling and upsampling."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kpconv.ops.checks import check_shape, check_table
from kpconv.ops.dispatch import Op, register
from kpconv.ops.reference import gather


def max_pool(x: Tensor, pools: Tensor) -> Tensor:
    """Take the maximum of each channel over each row of a table.

    Args:
        x: (S, C) features.
        pools: (Q, H) int32 or int64 indices into `x`, padded with S. Padding counts as zero.

    Returns:
        (Q, C) maxima.

    Raises:
        ValueError: A shape or an index is not valid.
    """
    check_shape("x", x, "S", "C")
    return MAX_POOL(x, check_table("pools", pools, x.shape[0]), features=[x])


def upsample(x: Tensor, upsamples: Tensor) -> Tensor:
    """Give each fine point the features of one coarse point.

    Args:
        x: (S, C) features of the coarse points.
        upsamples: (Q, H) int32 or int64 indices into `x`. Only the first column is read.

    Returns:
        (Q, C) features; zeros where the index is S.

    Raises:
        ValueError: A shape or an index is not valid.
    """
    check_shape("x", x, "S", "C")
    return UPSAMPLE(x, check_table("upsamples", upsamples, x.shape[0])[:, 0], features=[x])


def _plain_max_pool(x: Tensor, pools: Tensor) -> Tensor:
    return gather(x, pools).max(dim=1).values


def _rows_like(x: Tensor, table: Tensor) -> Tensor:
    return x.new_empty(table.shape[0], x.shape[1])


_maxima_and_sources = register(
    "pool",
    "max_pool",
    "(Tensor x, Tensor pools) -> (Tensor, Tensor)",
    lambda x, pools: (_rows_like(x, pools), _rows_like(x, pools).int()),
)
_upsample = register("pool", "upsample", "(Tensor x, Tensor nearest) -> Tensor", _rows_like)
# `sources` says where each value came from: (Q, C) after pooling, (Q,) after upsampling.
_send_back = register(
    "pool",
    "send_back",
    "(Tensor grad, Tensor sources, SymInt rows) -> Tensor",
    lambda grad, sources, rows: grad.new_empty(rows, grad.shape[1]),
)


def _save_sources(ctx: Any, inputs: tuple, output: Tensor | tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1] if isinstance(output, tuple) else inputs[1])
    ctx.rows = inputs[0].shape[0]
    ctx.set_materialize_grads(False)


@once_differentiable
def _gradients(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor, None]:
    return _send_back(grad, *ctx.saved_tensors, ctx.rows), None


torch.library.register_autograd(_maxima_and_sources, _gradients, setup_context=_save_sources)
torch.library.register_autograd(_upsample, _gradients, setup_context=_save_sources)

MAX_POOL = Op(
    "max_pool",
    _plain_max_pool,
    lambda random: [(random.features(20, 8), random.table(6, 18, 20))],
    ("cpu", "triton"),
    lambda x, pools: _maxima_and_sources(x, pools)[0],
)
UPSAMPLE = Op(
    "upsample",
    gather,
    lambda random: [(random.features(20, 8), random.table(6, 1, 20)[:, 0])],
    ("cpu", "triton"),
    _upsample,
)
