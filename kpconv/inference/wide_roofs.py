"""Finds the middle of a wide roof, which the network takes for ground since it sees no wall.

Where ground runs on into a roof with no step, the two are one surface, and one label is wrong.
So the model's evidence is added up over that surface, and a clear majority for building wins.
Real ground beside a flush roof is safe, as there is much of it and the model is sure of it.
"""

import numpy as np

from kpconv.geometry.components import components
from kpconv.specs import OBJECT_REACH

_SQUARE = 4  # in buckets
_VIEW = OBJECT_REACH / _SQUARE - 1.1  # in squares, so that their far corners are within reach
_SUREST = 0.999
# A piece's evidence is its log odds in tenths, which add up exactly in any order.
_MAJORITY = 2  # how many times the ground's evidence a roof needs
_LEAST = 5_000  # and how much more: that of 100 pieces at a confidence of 0.99


def is_on_a_roof(
    buckets: np.ndarray,
    is_building: np.ndarray,
    confidence: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
) -> np.ndarray:
    """Which pieces of ground are part of a surface that is mostly roof.

    Args:
        buckets: (P, 2) the bucket of each piece.
        is_building: Whether the model takes it for building.
        confidence: How surely it does so, or takes it for ground.
        own, other: The pairs of pieces that run on into each other, both ways.
    """
    # A patch is a surface of one class within one square of the world's grid, so no cut changes it.
    squares = buckets // _SQUARE
    keys = 2 * (squares @ np.array([1 << 31, 1])) + is_building
    is_alike = keys.take(own) == keys.take(other)
    patch_of = components(len(buckets), own[is_alike], other[is_alike])
    first = np.unique(patch_of, return_index=True)[1]
    squares, is_roof = squares[first], is_building[first]
    sureness = confidence.astype(float).clip(0.5, _SUREST)
    evidence = np.bincount(patch_of, np.round(10 * np.log(sureness / (1 - sureness))))
    lead = np.where(is_roof, evidence, -_MAJORITY * evidence)
    pairs = patch_of.take(own[~is_alike]) * len(first) + patch_of.take(other[~is_alike])
    own, other = np.divmod(np.unique(pairs), len(first))

    is_outvoted = np.zeros(len(first), bool)
    for patch in _beside_roofs(squares, is_roof, lead, components(len(first), own, other)):
        is_in_view = _distances(squares, squares[patch]) <= _VIEW
        is_seen = is_in_view[own] & is_in_view[other]
        surfaces = components(len(first), own[is_seen], other[is_seen])
        is_outvoted[patch] = lead[surfaces == surfaces[patch]].sum() > _LEAST
    return is_outvoted[patch_of]


def _beside_roofs(
    squares: np.ndarray, is_roof: np.ndarray, lead: np.ndarray, surfaces: np.ndarray
) -> list[int]:
    """The few patches of ground with enough roof in view that it could outvote them."""
    found = []
    for surface in np.flatnonzero(np.bincount(surfaces, lead * is_roof) > _LEAST):
        roofs, grounds = (np.flatnonzero((surfaces == surface) & c) for c in (is_roof, ~is_roof))
        is_in_view = _distances(squares[grounds, None], squares[roofs]) <= _VIEW
        found += grounds[is_in_view @ lead[roofs] + lead[grounds] > _LEAST].tolist()
    return found


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(first - second, axis=-1)
