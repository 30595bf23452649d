"""Finds specks of ground that lie above or below the land: on a roof, in a crown, or in a pit.

They are few, but each becomes a mound or a crater as wide as the gap in the ground around it.
A speck is a small object with little evidence, and all other ground is firm.
"""

from typing import NamedTuple

import numpy as np

from kpconv.geometry import nearest_neighbors
from kpconv.inference.objects.pieces import BUILDING, DROP, PIXELS, WATER, Pieces
from kpconv.specs import BUCKET_IN_CELLS

_WIDEST, _VIEW = 8, 12  # in pixels. Together they must stay within the reach of a speck.
_FIRM = 40  # the evidence of about nine pieces at a confidence of 0.99
_NEAREST = 12  # pieces of firm ground. A stray lies above them all, or below them all.
_RISE, _DEPTH = 3, 10  # in cells. A little below, it is the true ground, and they are undergrowth.
_SLOPE = 0.5  # In the open, this share of their distance is allowed too.
_FEWEST_CONTACTS = 3  # with roofs, for a speck to be among them


class Strays(NamedTuple):
    """The rows of the pieces that are not ground after all."""

    on_roofs: np.ndarray
    in_crowns: np.ndarray
    in_pits: np.ndarray


def find_strays(pieces: Pieces, kinds: np.ndarray, cell_size: float) -> Strays:
    """`kinds` are those that the pieces have been found to be."""
    specks, is_among_roofs = _specks(pieces, kinds)
    is_firm = kinds <= WATER
    is_firm[specks] = False

    points, heights = np.pad(pieces.pixels, [(0, 0), (0, 1)]) * 1.0, pieces.heights / cell_size
    nearest = nearest_neighbors(points[specks], points[is_firm], _NEAREST, threads=1)
    is_found = nearest < np.count_nonzero(is_firm)
    nearest = np.append(np.flatnonzero(is_firm), 0)[nearest]
    distances = np.linalg.norm(points[nearest] - points[specks, None], axis=2)
    is_in_view = is_found & (distances < _VIEW)
    rises = heights[specks, None] - heights[nearest]
    slopes = np.where(is_among_roofs, 0, _SLOPE * BUCKET_IN_CELLS / PIXELS)
    allowed = slopes[:, None] * distances
    is_high = (rises > _RISE + allowed).all(axis=1, where=is_in_view)
    is_low = (rises < -_DEPTH - allowed).all(axis=1, where=is_in_view)

    # With no firm ground in view, a speck among roofs is on one, but a forest has nothing better.
    sees_ground = is_in_view.any(axis=1)
    return Strays(
        on_roofs=specks[is_high & is_among_roofs],
        in_crowns=specks[is_high & ~is_among_roofs & sees_ground],
        in_pits=specks[is_low & sees_ground],
    )


def _specks(pieces: Pieces, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of their pieces, and for each whether most of its speck's rim is roof."""
    own, other, is_land = pieces.own, pieces.other, kinds <= WATER
    is_joined = is_land.take(own) & is_land.take(other) & (np.abs(pieces.fall) < DROP)
    objects = pieces.joined_by(is_joined)
    is_slight = np.bincount(objects, pieces.evidence()) < _FIRM
    is_speck = is_land & (is_slight & (pieces.widths(objects) < _WIDEST))[objects]

    on_rim = is_speck.take(own) & (objects.take(own) != objects.take(other))
    rims = np.bincount(objects[own[on_rim]], minlength=len(is_slight))
    roofs = np.bincount(objects[own[on_rim]], kinds[other[on_rim]] == BUILDING, len(is_slight))
    is_among_roofs = (roofs >= _FEWEST_CONTACTS) & (roofs > rims / 2)
    return np.flatnonzero(is_speck), is_among_roofs[objects[is_speck]]
