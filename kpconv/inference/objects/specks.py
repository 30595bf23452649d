"""Finds specks of ground that stand above the land, such as returns through a skylight.

They are few, but each becomes a mound as wide as the roof or the crown that it lies in. A speck
is a small object with little evidence, and all other ground is firm.
"""

import numpy as np

from kpconv.geometry import nearest_neighbors
from kpconv.inference.objects.pieces import BUILDING, DROP, PIXELS, WATER, Pieces
from kpconv.specs import BUCKET_IN_CELLS

_WIDEST, _VIEW = 8, 12  # in pixels. Together they must stay within the reach of a speck.
_FIRM = 40  # the evidence of about nine pieces at a confidence of 0.99
_NEAREST = 12  # pieces of firm ground, which a speck must stand above
_RISE, _SLOPE = 3, 0.3  # by so many cells, and in the open also by this share of their distance
_FEWEST_CONTACTS = 3  # with roofs, for a speck to be among them


def raised_specks(
    pieces: Pieces, kinds: np.ndarray, cell_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the pieces that are too high, among roofs and then elsewhere.

    `kinds` are those that the pieces have been found to be.
    """
    own, other, is_land = pieces.own, pieces.other, kinds <= WATER
    is_joined = is_land.take(own) & is_land.take(other) & (np.abs(pieces.fall) < DROP)
    objects = pieces.joined_by(is_joined)
    is_slight = np.bincount(objects, pieces.evidence()) < _FIRM
    is_speck = is_land & (is_slight & (pieces.widths(objects) < _WIDEST))[objects]

    on_rim = is_speck.take(own) & (objects.take(own) != objects.take(other))
    rims = np.bincount(objects[own[on_rim]], minlength=len(is_slight))
    roofs = np.bincount(objects[own[on_rim]], kinds[other[on_rim]] == BUILDING, len(is_slight))
    specks = np.flatnonzero(is_speck)
    is_among_roofs = ((roofs >= _FEWEST_CONTACTS) & (roofs > rims / 2))[objects[specks]]

    pixel = BUCKET_IN_CELLS / PIXELS
    points = np.column_stack([pieces.pixels * pixel, pieces.heights / cell_size])
    firm = points[is_land & ~is_speck]
    nearest = nearest_neighbors(points[specks], firm, _NEAREST, threads=1)
    offsets = points[specks, None] - np.vstack([firm, np.full(3, np.inf)])[nearest]
    is_in_view = np.linalg.norm(offsets, axis=2) < _VIEW * pixel
    offsets[~is_in_view] = 0
    slopes = np.where(is_among_roofs, 0, _SLOPE)[:, None]
    is_above = offsets[..., 2] > _RISE + slopes * np.linalg.norm(offsets[..., :2], axis=2)
    is_raised = (is_above | ~is_in_view).all(axis=1)
    # With no firm ground in view, a speck among roofs is on one, but a forest has nothing better.
    is_raised_in_the_open = is_raised & ~is_among_roofs & is_in_view.any(axis=1)
    return specks[is_raised & is_among_roofs], specks[is_raised_in_the_open]
