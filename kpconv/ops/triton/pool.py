"""Max pooling and upsampling on a GPU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kpconv.ops.triton import launch

_BLOCK = 1024  # values in a program


@triton.jit
def _block(query_count, C: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_C: tl.constexpr):
    query = tl.program_id(0).to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return query, c, (query < query_count) & (c < C)


@triton.jit(do_not_specialize=["query_count", "support_count", "width"])
def take_maxima(
    x,
    pools,
    out,
    winners,
    query_count,
    support_count,
    width,
    C: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    query, c, inside = _block(query_count, C, BLOCK_Q, BLOCK_C)
    best = tl.full((BLOCK_Q, BLOCK_C), float("-inf"), tl.float32)
    winner = tl.full((BLOCK_Q, BLOCK_C), -1, tl.int32)
    column = 0
    while column < width:
        index = tl.load(pools + query * width + column, query < query_count, -1).to(tl.int64)
        real = (index >= 0) & (index < support_count)
        values = tl.load(x + index * C + c, inside & real, 0.0).to(tl.float32)
        winner = tl.where(values > best, index.to(tl.int32), winner)
        best = tl.maximum(values, best, propagate_nan=tl.PropagateNan.ALL)
        column += 1
    tl.store(out + query * C + c, best, inside)
    tl.store(winners + query * C + c, winner, inside)


@triton.jit(do_not_specialize=["query_count", "support_count"])
def add_to_sources(
    grad,
    sources,
    grad_x,
    query_count,
    support_count,
    BY_CHANNEL: tl.constexpr,
    C: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    query, c, inside = _block(query_count, C, BLOCK_Q, BLOCK_C)
    place = query * C + c if BY_CHANNEL else query + 0 * c
    index = tl.load(sources + place, inside, -1).to(tl.int64)
    real = (index >= 0) & (index < support_count)
    values = tl.load(grad + query * C + c, real, 0.0).to(tl.float32)
    tl.atomic_add(grad_x + index * C + c, values, real, sem="relaxed")


def _blocks(queries: int, channels: int) -> tuple[tuple[int, int], dict[str, Any]]:
    columns = min(triton.next_power_of_2(max(channels, 1)), 128)
    grid = triton.cdiv(queries, _BLOCK // columns), triton.cdiv(channels, columns)
    return grid, {"C": channels, "BLOCK_Q": _BLOCK // columns, "BLOCK_C": columns}


def max_pool(x: Tensor, pools: Tensor) -> tuple[Tensor, Tensor]:
    out = x.new_empty(len(pools), x.shape[1])
    winners = torch.empty_like(out, dtype=torch.int32)
    grid, constants = _blocks(*out.shape)
    launch(
        take_maxima, grid, x, pools, out, winners, len(pools), len(x), pools.shape[1], **constants
    )
    return out, winners


def upsample(x: Tensor, nearest: Tensor) -> Tensor:
    return max_pool(x, nearest[:, None])[0]


def send_back(grad: Tensor, sources: Tensor, rows: int) -> Tensor:
    grad_x = grad.new_zeros(rows, grad.shape[1], dtype=torch.float32)
    grid, constants = _blocks(*grad.shape)
    by_channel = sources.ndim == 2
    launch(
        add_to_sources,
        grid,
        grad,
        sources,
        grad_x,
        len(grad),
        rows,
        BY_CHANNEL=by_channel,
        **constants,
    )
    return grad_x.to(grad.dtype)
