"""Bumps and pits in a terrain: what stands above or below the land on all sides, by a step.

A roof or a crown that was taken for ground makes a bump, and noise under the ground a pit. A hill
has no step, and a terrace or a bank has one on only some sides.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

_LEAST_HEIGHT = 0.5  # metres
_WIDEST = 32  # metres from a blunder's middle to its edge
_LEAST_STEEPNESS = 0.08  # the height that a candidate needs, for each metre of its radius
_STEP = 2  # metres, within which the land must fall away
_RAYS, _SAMPLES = 16, 16  # the second along a radius
_GENTLEST_STEP, _STEP_SHARE = 0.2, 0.6  # a slope; and a share of the whole way down
_MOST_CANDIDATES = 200  # of each size


class Blunder(NamedTuple):
    middle: np.ndarray  # (2,) in pixels
    box: np.ndarray  # (2, 2) in pixels
    height: float  # in metres; below zero for a pit
    area: float  # in square metres

    @property
    def cost(self) -> float:
        """What it adds to the terrain's squared error. A spike counts as a square metre."""
        return max(self.area, 1) * self.height**2


def find_blunders(z: np.ndarray, is_measured: np.ndarray, metres: float) -> list[Blunder]:
    """The costliest first. `z` is in metres, or NaN, and a pixel's side is `metres`.

    The pixels that hold ground points are `is_measured`.
    """
    found, radius = list[Blunder](), max(round(1 / metres), 2)
    while radius == 2 or radius * metres <= 1.2 * _WIDEST:
        for sign, middles in _candidates(z, radius, metres).items():
            found += _measure(z, is_measured, sign, middles, radius, metres)
        radius *= 2
    return _distinct(sorted(found, key=lambda blunder: -blunder.cost))


def _distinct(blunders: list[Blunder]) -> list[Blunder]:
    """One is found at several sizes. The first stands for those of its kind that it meets."""
    low, high = np.reshape([blunder.box for blunder in blunders], (-1, 2, 2)).transpose(1, 0, 2)
    signs = np.sign([blunder.height for blunder in blunders])
    overlap = ((high[:, None] > low) & (low[:, None] < high)).all(axis=2) & (
        signs[:, None] == signs
    )
    is_kept = np.zeros(len(blunders), bool)
    for number, meets in enumerate(overlap):
        is_kept[number] = not (meets & is_kept).any()
    return list(itertools.compress(blunders, is_kept))


def _candidates(z: np.ndarray, radius: int, metres: float) -> dict[int, np.ndarray]:
    """The middles of what stands above (1) and below (-1) the land `radius` pixels away.

    Each is held against the mean of two opposite sides, so that a slope counts for nothing.
    """
    stride = max(radius // 4, 1)
    z, reach = z[::stride, ::stride], radius // stride
    padded = np.pad(z, reach, constant_values=np.nan)

    def shifted(i: int, j: int) -> np.ndarray:
        return padded[reach + i : reach + i + len(z), reach + j : reach + j + z.shape[1]]

    slant = round(0.75 * reach)
    sides = (reach, 0), (0, reach), (slant, slant), (slant, -slant)
    rises = np.array([z - (shifted(i, j) + shifted(-i, -j)) / 2 for i, j in sides])
    least, found = max(_LEAST_HEIGHT, _LEAST_STEEPNESS * radius * metres), {}
    for sign in (1, -1):
        excess = np.nan_to_num(np.fmin.reduce(sign * rises))
        patches, count = ndimage.label(excess > least)
        if count:
            found[sign] = _middles(patches, excess)[:_MOST_CANDIDATES] * stride
    return found


def _middles(patches: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Of each numbered patch, the pixel nearest to its centre of weight. The weightiest first."""
    pixels = np.argwhere(patches)
    owners, weights = patches[*pixels.T] - 1, excess[*pixels.T] ** 4
    totals = np.bincount(owners, weights)
    centres = np.transpose([np.bincount(owners, weights * axis) / totals for axis in pixels.T])
    order = np.lexsort([np.hypot(*(pixels - centres[owners]).T), owners])
    nearest = order[np.unique(owners[order], return_index=True)[1]]
    return pixels[nearest[np.argsort(-totals, kind="stable")]]


def _measure(
    z: np.ndarray,
    is_measured: np.ndarray,
    sign: int,
    middles: np.ndarray,
    radius: int,
    metres: float,
) -> list[Blunder]:
    """Walk outwards from each candidate, and keep those around which the land steps down."""
    angles = np.arange(_RAYS) * 2 * np.pi / _RAYS
    directions = np.array([np.cos(angles), np.sin(angles)])
    spacing = max(radius / _SAMPLES, 1)
    lag = max(round(_STEP / metres / spacing), 2)
    walk = np.arange(round(2 * radius / spacing) + lag + 1) * spacing
    i, j = middles.T[:, :, None, None] + np.rint(directions[:, None, :, None] * walk).astype(int)
    is_inside, at = (i >= 0) & (i < z.shape[0]) & (j >= 0) & (j < z.shape[1]), i * z.shape[1] + j
    heights = sign * np.where(is_inside, z.take(at, mode="clip"), np.nan)  # by ray and distance

    # The slope of the land is no step. It is that of the plane through the rays' ends.
    ends = heights[:, :, -1]
    across = np.nan_to_num(ends - np.roll(ends, _RAYS // 2, axis=1)) / 2 / walk[-1]
    heights -= (across @ directions.T @ directions * 2 / _RAYS)[:, :, None] * walk

    # Where no ground was measured, as on the rest of a roof, a step goes on to the next that was.
    numbers = np.where(is_measured.take(at, mode="clip"), np.arange(len(walk)), len(walk) - 1)
    landings = np.minimum.accumulate(numbers[:, :, ::-1], axis=2)[:, :, ::-1][:, :, lag:]
    inner, outer = heights[:, :, :-lag], np.take_along_axis(heights, landings, axis=2)
    falls, lengths = inner - outer, (walk[landings] - walk[:-lag]) * metres
    # It must make up most of the way down from the middle, and the land must be gentler after it.
    below = heights[:, :, :1] - outer
    after = outer - np.take_along_axis(heights, np.minimum(landings + lag, len(walk) - 1), axis=2)
    is_step = (falls >= _GENTLEST_STEP * lengths) & (falls >= _STEP_SHARE * below)
    falls = np.where(is_step, np.minimum(falls - np.fmax(after, 0), below), 0)
    drops = falls.max(axis=2)
    last = (falls >= 0.8 * drops[:, :, None]).argmax(axis=2)
    edges = walk[last] + lag * spacing / 2

    # A ray that leaves the data before it finds a step says nothing.
    is_blind = np.isnan(ends) & (drops < _LEAST_HEIGHT)
    is_closed = (is_blind | (drops >= _LEAST_HEIGHT)).all(axis=1)
    found = []
    for number in np.flatnonzero(is_closed & ((~is_blind).sum(axis=1) > _RAYS // 2)):
        has_step = ~is_blind[number]
        rim = middles[number] + 0.5 + (directions * edges[number]).T[has_step]
        box = np.array([rim.min(axis=0), rim.max(axis=0)])
        area = np.pi * np.mean(edges[number][has_step] ** 2) * metres**2
        height = sign * np.median(drops[number][has_step])
        found.append(Blunder(middles[number] + 0.5, box, float(height), float(area)))
    return found
