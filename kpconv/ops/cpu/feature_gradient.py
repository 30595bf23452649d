"""Lets threads add to the gradient of the same features without a lock."""

import numpy as np
from numba import prange
from torch import Tensor

from kpconv.ops.cpu.launcher import kernel, new_floats


@kernel
def _find_support_spans(
    neighbors: np.ndarray, supports: int, queries_each: int, spans: np.ndarray
) -> None:
    """spans[t] becomes the range of supports that thread t's queries can reach."""
    for thread in prange(len(spans)):
        low, high = np.int32(supports), np.int32(-1)
        for query in range(thread * queries_each, min((thread + 1) * queries_each, len(neighbors))):
            for column in range(neighbors.shape[1]):
                support = neighbors[query, column]
                low = min(low, support)
                high = max(high, support if support < supports else np.int32(-1))
        spans[thread, 0] = min(low, high + 1)
        spans[thread, 1] = high + 1


class FeatureGradient:
    """A private part of the gradient of x for each thread, added up in a fixed order.

    Each thread keeps to one range of the queries. Stacked points lie near their neighbours, so
    the parts together are little larger than x.
    """

    def __init__(self, neighbors: np.ndarray, x: Tensor, threads: int, queries_each: int) -> None:
        self.spans = np.empty((threads, 2), np.int64)
        _find_support_spans(neighbors, len(x), queries_each, self.spans)
        ends = np.cumsum(self.spans[:, 1] - self.spans[:, 0])
        self.shifts = ends - self.spans[:, 1]
        self.parts = new_floats(int(ends[-1]), x.shape[1]).zero_()

    def total(self, rows: int, channels: int) -> Tensor:
        grad = new_floats(rows, channels).zero_()
        for (low, high), shift in zip(self.spans.tolist(), self.shifts.tolist(), strict=True):
            grad[low:high] += self.parts[low + shift : high + shift, :channels]
        return grad
