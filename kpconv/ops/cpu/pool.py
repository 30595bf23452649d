"""Fused max pooling and upsampling."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from kpconv.ops.cpu import simd
from kpconv.ops.cpu.launcher import as_table, kernel, new_floats, pad_channels, share, thread_count
from kpconv.ops.cpu.simd import LANES


@kernel
def _take_maxima(x: np.ndarray, pools: np.ndarray, out: np.ndarray, winners: np.ndarray) -> None:
    supports, channels = x.shape
    for query in prange(len(pools)):
        for c in range(0, channels, LANES):
            best, winner = simd.splat(-np.inf), simd.splat(supports)
            best_rank = best
            for column in range(pools.shape[1]):
                support = pools[query, column]
                values = simd.splat(0.0)
                if support < supports:
                    values = simd.load(x, support * channels + c, LANES)
                # NaN fails every comparison, but must win, as it does in torch.
                rank = simd.where(values <= np.inf, values, simd.splat(np.inf))
                better = rank > best_rank
                best, winner = simd.where(better, values, best), simd.where(better, support, winner)
                best_rank = simd.where(better, rank, best_rank)
            simd.store(out, query * channels + c, best)
            simd.store(winners, query * channels + c, winner)


@kernel
def _add_to_winners(
    grad: np.ndarray, winners: np.ndarray, grad_x: np.ndarray, threads: int
) -> None:
    # Threads own whole cache lines of channels, so no two write to one place.
    channels = grad.shape[1]
    for thread in prange(threads):
        begin, end = share(-(-channels // LANES), thread, threads)
        for query in range(len(grad)):
            for c in range(begin * LANES, min(end * LANES, channels)):
                if winners[query, c] < len(grad_x):
                    grad_x[winners[query, c], c] += grad[query, c]


@kernel
def _copy_rows(x: np.ndarray, nearest: np.ndarray, out: np.ndarray) -> None:
    for query in prange(len(nearest)):
        support = nearest[query]
        for c in range(x.shape[1]):
            out[query, c] = x[support, c] if support < len(x) else np.float32(0)


@kernel
def _add_rows(grad: np.ndarray, nearest: np.ndarray, grad_x: np.ndarray, threads: int) -> None:
    for thread in prange(threads):
        begin, end = share(len(grad_x), thread, threads)
        for query in range(len(nearest)):
            support = nearest[query]
            if begin <= support < end:
                for c in range(grad.shape[1]):
                    grad_x[support, c] += grad[query, c]


def max_pool(x: Tensor, pools: Tensor) -> tuple[Tensor, Tensor]:
    padded = pad_channels(x, LANES)
    out = new_floats(len(pools), padded.shape[1])
    winners = torch.empty(out.shape, dtype=torch.int32)
    _take_maxima(padded, as_table(pools), out, winners)
    return out[:, : x.shape[1]].contiguous(), winners[:, : x.shape[1]].contiguous()


def upsample(x: Tensor, nearest: Tensor) -> Tensor:
    out = new_floats(len(nearest), x.shape[1])
    _copy_rows(x.contiguous(), as_table(nearest), out)
    return out


def send_back(grad: Tensor, sources: Tensor, rows: int) -> Tensor:
    grad_x = new_floats(rows, grad.shape[1]).zero_()
    add = _add_to_winners if sources.ndim == 2 else _add_rows
    add(grad.contiguous(), as_table(sources), grad_x, thread_count())
    return grad_x
