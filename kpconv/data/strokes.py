"""One drag of the viewer's lasso or brush, and the points that it took.

A stroke lists the positions of its points. So it finds them again in any file that has them,
whatever their order, their tile or their classes there.
"""

import base64
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import Field

from kpconv.geometry import nearest_neighbors

_Triple = tuple[float, float, float]
_Range = tuple[float, float]
_FARTHEST = 1e30
_ROUNDING = 2.0**-22  # of float32, with room to spare


def _as_positions(text: Any) -> np.ndarray:
    if not isinstance(text, str):
        raise ValueError("Positions are stored as text")
    xyz = np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(-1, 3)
    if not (np.abs(xyz) < _FARTHEST).all():
        raise ValueError("A position is not finite")
    return xyz.astype(np.float64)


# (N, 3) in the page's frame, stored as base64 of little-endian float32.
_Positions = Annotated[np.ndarray, pydantic.PlainValidator(_as_positions)]


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Outline(Strict):
    """A stroke's shape on the screen, for the points that a thinned page did not hold.

    viewer_strokes.js must cover the very same points.
    """

    axes: tuple[_Triple, _Triple, _Triple]  # to the right, up and ahead
    eye: _Triple
    perspective: bool
    depths: _Range
    heights: _Range
    path: Annotated[list[_Range], Field(min_length=1, max_length=10_000)]
    radius: float | None  # of a brush; None closes the path into a lasso
    # The lowest and highest x and y of what was viewed. Other tiles lie beyond it.
    box: tuple[_Range, _Range] = ((-_FARTHEST, -_FARTHEST), (_FARTHEST, _FARTHEST))
    sources: list[str | None]  # the classes that it changes; None is for points with none
    spared: _Positions = np.empty((0, 3))  # the page's points within it that it did not take

    def covers(self, xyz: np.ndarray) -> np.ndarray:
        """The rows of the points (N, 3), in the page's frame, that lie within it."""
        x, y, z = (xyz - self.eye).T
        u, v, depth = (x * a + y * b + z * c for a, b, c in self.axes)
        lowest, highest = np.column_stack([self.box, self.heights])
        near = (depth >= self.depths[0]) & (depth <= self.depths[1])
        rows = np.flatnonzero(near & _within(xyz, lowest, highest))
        uv = np.array([u[rows], v[rows]]) / (depth[rows] if self.perspective else 1)
        low, high = np.min(self.path, axis=0), np.max(self.path, axis=0)
        boxed = (np.abs(uv.T - (low + high) / 2) <= (high - low) / 1.99 + (self.radius or 0)).all(1)
        (u, v), inside = uv[:, boxed], np.zeros(boxed.sum(), bool)
        before = [self.path[-1 if self.radius is None else 0], *self.path]
        for (au, av), (bu, bv) in zip(before, self.path, strict=False):
            du, dv = bu - au, bv - av
            if self.radius is None:
                inside ^= ((av > v) != (bv > v)) & (u < au + (v - av) * du / (dv or 1))
            else:
                along = np.clip(((u - au) * du + (v - av) * dv) / (du * du + dv * dv or 1), 0, 1)
                inside |= np.hypot(u - au - along * du, v - av - along * dv) <= self.radius
        return rows[boxed][inside]


class Stroke(Strict):
    target: str  # the name of the class that its points become
    viewed: str  # the fingerprint of what the page showed, which tells one round from the next
    origin: _Triple  # A point is at (xyz - origin) * units in the page's frame.
    units: _Triple
    tolerance: Annotated[float, Field(ge=0)] = 0  # within which two positions are one point
    taken: _Positions = np.empty((0, 3))
    takes_noise: bool = False  # whether it was told to change a class of noise
    outline: Outline | None = None

    @np.errstate(over="ignore")
    def in_frame(self, xyz: np.ndarray) -> np.ndarray:
        """A file's positions as the page had them."""
        return ((xyz - self.origin) * self.units).astype(np.float32).astype(np.float64)

    def may_reach(self, corners: np.ndarray) -> bool:
        """Whether it could have a point within a box (2, 3) of a file."""
        ends = self.taken[:, :2] if self.outline is None else np.array(self.outline.box)
        low, high = self.in_frame(corners)[:, :2]
        slack = self.tolerance + _ROUNDING * np.abs(ends)
        return bool((ends + slack >= low).any(0).all() and (ends - slack <= high).any(0).all())

    def rows_in(self, xyz: np.ndarray, kinds: np.ndarray, sources: list[int]) -> np.ndarray:
        """The rows of its points among `xyz` (N, 3), which are in the page's frame.

        `kinds` (N, 2) has each point's class and its true one. A point that a thinned page lacked
        follows the nearest of its own kind that the page had. If the outline has none, the point
        is taken if its class is among the `sources`.
        """
        taken = self._find(self.taken, xyz)
        if self.outline is None:
            return taken
        seen = np.union1d(taken, self._find(self.outline.spared, xyz))
        unseen = np.setdiff1d(self.outline.covers(xyz), seen)
        follows = np.isin(kinds[unseen, 0], sources)
        for kind in np.unique(kinds[seen], axis=0):
            leaders, are_alike = seen[(kinds[seen] == kind).all(1)], (kinds[unseen] == kind).all(1)
            nearest = nearest_neighbors(xyz[unseen[are_alike]], xyz[leaders])[:, 0]
            follows[are_alike] = np.isin(leaders[nearest], taken)
        return np.union1d(taken, unseen[follows])

    def _find(self, listed: np.ndarray, xyz: np.ndarray) -> np.ndarray:
        if len(listed) == 0:
            return np.empty(0, np.intp)
        slack = self.tolerance + _ROUNDING * np.abs(listed)
        low, high = (listed - slack).min(axis=0), (listed + slack).max(axis=0)
        rows = np.flatnonzero(_within(xyz, low, high))
        nearest = nearest_neighbors(xyz[rows], listed)[:, 0]
        return rows[(np.abs(xyz[rows] - listed[nearest]) <= slack[nearest]).all(axis=1)]


def _within(xyz: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    is_within = np.ones(len(xyz), bool)
    for column, least, most in zip(xyz.T, low, high, strict=True):
        is_within &= (column >= least) & (column <= most)
    return is_within
