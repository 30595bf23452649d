"""Finds the middle of a wide roof, which the network takes for ground since it sees no wall.

Where ground runs on into a roof with no step, the two are one surface, and one label is wrong.
So the model's evidence is added up over that surface, and a clear majority for building wins.
Real ground beside a flush roof is safe, as there is much of it and the model is sure of it.
Water counts as ground here, since a level roof is taken for either.
"""

import numpy as np

from kpconv.geometry.components import components
from kpconv.inference.objects.pieces import BRIDGE, BUILDING, DROP, STEP, Pieces

_SQUARE = 8  # in pixels
_VIEW = 6.9  # in squares. Their far corners must lie within the reach of a surface.
_MAJORITY = 2  # how many times the ground's evidence a roof needs
_LEAST = 500  # and how much more: that of about 100 pieces at a confidence of 0.99


def is_on_a_roof(pieces: Pieces) -> np.ndarray:
    """Which pieces of ground or water are part of a surface that is mostly roof."""
    own, other = pieces.own, pieces.other
    is_building, is_bridge = pieces.kinds == BUILDING, pieces.kinds == BRIDGE
    is_seam = is_building.take(own) != is_building.take(other)
    runs_on = np.abs(pieces.fall) < np.where(is_seam, STEP, DROP)
    runs_on &= ~(is_bridge.take(own) | is_bridge.take(other))

    # A patch is a surface of one class within one square of the world's grid, so no cut changes it.
    squares = pieces.pixels // _SQUARE @ np.array([1, 1j])  # each as one complex number
    is_inside = (squares.take(own) == squares.take(other)) & ~is_seam
    patch_of = pieces.joined_by(runs_on & is_inside)
    first = np.unique(patch_of, return_index=True)[1]
    squares, is_roof, count = squares[first], is_building[first], len(first)
    lead = np.bincount(patch_of, pieces.evidence()) * np.where(is_roof, 1, -_MAJORITY)
    is_link = runs_on & ~is_inside
    links = np.unique(patch_of.take(own[is_link]) * count + patch_of.take(other[is_link]))
    own, other = np.divmod(links, count)

    is_outvoted, doubted = np.zeros(count, bool), _in_doubt(squares, is_roof, lead, own, other)
    for square in np.unique(squares[doubted]):
        is_seen = np.abs(squares - square) <= _VIEW
        seen, is_kept = np.flatnonzero(is_seen), is_seen.take(own) & is_seen.take(other)
        ends = (np.searchsorted(seen, patches[is_kept]) for patches in (own, other))
        surfaces = components(len(seen), *ends)
        is_won = np.bincount(surfaces, lead[seen])[surfaces] > _LEAST
        is_outvoted[seen[is_won & (squares[seen] == square)]] = True
    return (is_outvoted & ~is_roof)[patch_of]


def _in_doubt(
    squares: np.ndarray, is_roof: np.ndarray, lead: np.ndarray, own: np.ndarray, other: np.ndarray
) -> list[int]:
    """The few patches of ground where the roofs in view outweigh even the adjoining ground."""
    surfaces, found = components(len(lead), own, other), []
    adjoining = lead + np.bincount(own, lead[other] * ~is_roof[other], len(lead))
    for surface in np.flatnonzero(np.bincount(surfaces, lead * is_roof) > _LEAST):
        roofs, grounds = (np.flatnonzero((surfaces == surface) & c) for c in (is_roof, ~is_roof))
        is_in_view = np.abs(squares[grounds, None] - squares[roofs]) <= _VIEW
        found += grounds[is_in_view @ lead[roofs] + adjoining[grounds] > _LEAST].tolist()
    return found
