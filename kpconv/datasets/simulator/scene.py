"""A labelled cloud that is being edited, and the shapes that edits are drawn with."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from kpconv.cloud import Cloud

UNLABELLED, OTHER, GROUND, VEGETATION, BUILDING, LOW_NOISE, WATER = 0, 1, 2, 5, 6, 7, 9
WIRE, PYLON, BRIDGE, HIGH_NOISE = 14, 15, 17, 18

Field = Callable[[np.ndarray], np.ndarray]  # from (N, 2) places to (N,) metres

_MOST_GROUND_SAMPLES = 100_000


class Scene:
    """Positions are metres from the cloud's corner. Codes other than those above pass through."""

    def __init__(self, cloud: Cloud, rng: np.random.Generator) -> None:
        self.rng, self._corner = rng, cloud.xyz.min(axis=0)
        self.xyz, self.codes = cloud.xyz - self._corner, cloud.fields["classification"].copy()
        self.returns = np.column_stack(
            [cloud.fields["return_number"], cloud.fields["number_of_returns"]]
        ).clip(min=1)
        self.side = float(np.sqrt(np.prod(self.xyz[:, :2].max(axis=0))))
        self.range_noise = self.draw(0.003, 0.04)
        self._covered = np.unique(square_numbers(self.xy, 5))
        self.density = self.is_last.sum() / (25 * len(self._covered))  # of pulses
        self.fit_terrain()

    @property
    def xy(self) -> np.ndarray:
        return self.xyz[:, :2]

    @property
    def is_last(self) -> np.ndarray:
        return self.returns[:, 0] >= self.returns[:, 1]

    def draw(self, low: float, high: float) -> float:
        """Each order of size is as likely as the next."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def chance(self, share: float) -> bool:
        return bool(self.rng.random() < share)

    def fit_terrain(self) -> None:
        """Call it after the ground has moved. Ground that a roof hides is remembered until then."""
        ground = self.xyz[np.isin(self.codes, (GROUND, WATER))]
        if len(ground) >= 3:
            self._ground = ground[:: 1 + len(ground) // _MOST_GROUND_SAMPLES]
            self._tree = KDTree(self._ground[:, :2], balanced_tree=False)

    def terrain(self, xy: np.ndarray) -> np.ndarray:
        distances, rows = self._tree.query(xy, 3)
        weights = 1 / (distances + 0.1) ** 2
        return (self._ground[rows, 2] * weights).sum(axis=1) / weights.sum(axis=1)

    def keep(self, kept: np.ndarray) -> None:
        self.xyz, self.codes, self.returns = self.xyz[kept], self.codes[kept], self.returns[kept]

    def add(self, xyz: np.ndarray, code: int, returns: tuple[int, int] = (1, 1)) -> None:
        """Points that fall outside the survey are left out."""
        xyz = xyz[np.isin(square_numbers(xyz[:, :2], 5), self._covered)]
        self.xyz = np.vstack([self.xyz, xyz + self.rng.normal(0, self.range_noise, xyz.shape)])
        self.codes = np.append(self.codes, np.full(len(xyz), code, self.codes.dtype))
        self.returns = np.vstack([self.returns, np.full((len(xyz), 2), returns, np.uint8)])

    def cover(self, inside: np.ndarray, surface: Field, code: int) -> None:
        """Stop the pulses in a region at a solid surface, in place of all that was there."""
        rows = np.flatnonzero(inside & self.is_last)
        noise = self.rng.normal(0, self.range_noise, len(rows))
        self.xyz[rows, 2] = surface(self.xy[rows]) + noise
        self.codes[rows], kept = code, ~inside | self.is_last
        self.returns[rows] = 1
        self.keep(kept)

    def clear(self, inside: np.ndarray) -> None:
        """Leave bare ground."""
        self.cover(inside & ~np.isin(self.codes, (GROUND, WATER)), self.terrain, GROUND)

    def frame(self) -> "Frame":
        """Turned at random, about a random point of the scene."""
        return Frame(self.xy[self.rng.integers(len(self.xy))].copy(), self.rng.uniform(0, 6.283))

    def waves(self, longest: float, slope: float, octaves: int = 3) -> Field:
        """A smooth random surface, about as steep as `slope` at each of its scales."""
        lengths = longest / 1.8 ** np.arange(0, octaves, 0.5)
        angles, phases = self.rng.uniform(0, 2 * np.pi, (2, len(lengths)))
        rates = 2 * np.pi / lengths * np.array([np.cos(angles), np.sin(angles)])
        heights = slope * lengths / (2 * np.pi * octaves**0.5)
        return lambda xy: np.sin((xy @ rates + phases).astype(np.float32)) @ heights

    def as_cloud(self) -> Cloud:
        fields = {
            "return_number": self.returns[:, 0],
            "number_of_returns": self.returns[:, 1],
            "classification": self.codes,
        }
        xyz = (self.xyz + self._corner).round(3)
        return Cloud(xyz, fields, name="the simulated tile", las_codes=True)


class Frame:
    """Two axes on the map: along, and across."""

    def __init__(self, origin: np.ndarray, angle: float) -> None:
        self.origin, self.angle = origin, angle
        self._axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])

    def local(self, xy: np.ndarray) -> np.ndarray:
        return (xy - self.origin) @ self._axes.T

    def world(self, places: np.ndarray) -> np.ndarray:
        return places @ self._axes + self.origin


def square_numbers(xy: np.ndarray, side: float) -> np.ndarray:
    """One number for each square of a grid."""
    return np.floor(xy / side).astype(np.int64) @ [1 << 31, 1]
