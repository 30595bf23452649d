"""The connected parts of a graph. Importing SciPy's would take longer than finding them does."""

import numpy as np


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each node's part, from 0. An edge is given twice: from `first` to `second`, and back."""
    roots = np.arange(count)
    while (is_open := first > second).any():
        first, second = first[is_open], second[is_open]
        np.minimum.at(roots, first, second)
        while ((higher := roots.take(roots)) != roots).any():
            roots = higher
        ends = roots.take(first), roots.take(second)
        first, second = np.maximum(*ends), np.minimum(*ends)
    return np.unique(roots, return_inverse=True)[1]
