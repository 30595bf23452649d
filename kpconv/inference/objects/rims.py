"""An object is a connected surface of one class, and its rim votes on it.

Where the surface runs on into another class, the rim votes for that class; where ground ends in a
sheer drop, for building; and elsewhere for the object as it is. The rim wins if it is surer than
the model.
"""

import numpy as np

from kpconv.inference.objects.pieces import BUILDING, DROP, STEP, WATER, Pieces

_WHOLE_RIM = 0.9  # the confidence that a rim of one voice is worth
_WIDEST = 58  # in pixels. A wider object stays as the model gave it.


def vote(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    """For each piece, the kind that its object is found to be, and how surely."""
    kinds, own, other, fall = pieces.kinds, pieces.own, pieces.other, pieces.fall
    objects = pieces.joined_by((kinds.take(own) == kinds.take(other)) & (np.abs(fall) < DROP))
    count = objects.max() + 1

    on_rim = objects.take(own) != objects.take(other)
    inner, outer, fall = own[on_rim], other[on_rim], fall[on_rim]
    is_sheer = (fall > DROP) & (kinds[inner] <= WATER)
    choices = np.select([np.abs(fall) < STEP, is_sheer], [kinds[outer], BUILDING], kinds[inner])
    ballots = (4 * objects[inner] + choices)[choices != kinds[inner]]
    votes = np.bincount(ballots, minlength=4 * count).reshape(count, 4)
    # Where nothing is beside it, the rim is a gap or the survey's edge, and speaks for no change.
    is_first = np.r_[True, (pieces.pixels[1:] != pieces.pixels[:-1]).any(axis=1)]
    empty_sides = 9 - np.bincount(own, is_first.take(other))
    rims = np.bincount(objects, empty_sides) + np.bincount(objects[inner], minlength=count)
    shares = votes / np.maximum(rims, 1)[:, None]

    cells = pieces.cells
    sureness = np.bincount(objects, pieces.confidence * cells) / np.bincount(objects, cells)
    is_wide = pieces.widths(objects) > _WIDEST
    is_outvoted = ((_WHOLE_RIM * shares.max(axis=1) > sureness) & ~is_wide)[objects]
    kinds = np.where(is_outvoted, shares.argmax(axis=1)[objects], kinds)
    return kinds, np.where(is_wide[objects] | is_outvoted, 1, sureness[objects])
