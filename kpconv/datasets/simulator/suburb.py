"""A simulated suburb: sloping terrain, houses, trees and cars, with LAS class codes."""

from dataclasses import dataclass

import numpy as np
import pyproj

from kpconv.cloud import Cloud
from kpconv.datasets.simulator.scene import BUILDING, GROUND, OTHER, VEGETATION

CLASSES = {"ground": [GROUND], "vegetation": [VEGETATION], "building": [BUILDING], "car": [OTHER]}

_UTM_31_NORTH = 32631
_CORNER = (650_000.0, 5_400_000.0)
_PLOT = 20.0  # Each square of this side gets a house or none, so houses never overlap.
_RANGE_NOISE = 0.02
_MOST_CANOPY_RETURNS = 3


@dataclass(frozen=True)
class _Pulses:
    """Vertical laser pulses, and the solid surface that stops each."""

    xy: np.ndarray  # (N, 2), sorted by x
    terrain: np.ndarray
    solid: np.ndarray
    codes: np.ndarray
    crown: np.ndarray  # (N, 2): the bottom and the top of the foliage above; NaN for none

    def near(self, centre: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """The pulses in a square about `centre`, and their offsets from it."""
        first, last = np.searchsorted(self.xy[:, 0], [centre[0] - reach, centre[0] + reach])
        rows = first + np.flatnonzero(np.abs(self.xy[first:last, 1] - centre[1]) < reach)
        return rows, self.xy[rows] - centre


def simulate_survey(
    seed: int, size: float = 80.0, density: float = 12.0, corner: tuple[float, float] = _CORNER
) -> Cloud:
    """A square tile of `size` metres, with `density` pulses on each square metre."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, size, (round(size * size * density), 2))
    xy = np.asfortranarray(xy[xy[:, 0].argsort()])
    terrain = _terrain(xy, rng)
    codes, no_crowns = np.full(len(xy), GROUND, np.uint8), np.full((len(xy), 2), np.nan)
    pulses = _Pulses(xy, terrain, terrain.copy(), codes, no_crowns)

    plots = np.arange(_PLOT / 2, size, _PLOT)
    for x in plots:
        for y in plots:
            if rng.random() < 0.6:
                _add_house(pulses, np.array([x, y]) + rng.uniform(-2, 2, 2), rng)
    for centre in rng.uniform(0, size, (round(size * size / 200), 2)):
        _add_car(pulses, centre, rng)
    for centre in rng.uniform(0, size, (round(size * size / 160), 2)):
        _add_tree(pulses, centre, rng)
    return _record(pulses, corner, rng)


def _terrain(xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    z = rng.uniform(50, 400) + xy @ rng.uniform(-0.12, 0.12, 2)
    for wavelength in (90, 35, 11):
        phase = xy @ rng.normal(size=2) * (2 * np.pi / wavelength) + rng.uniform(0, 2 * np.pi)
        z += 0.008 * wavelength * np.sin(phase)
    return z


def _box(
    pulses: _Pulses, centre: np.ndarray, half_sides: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The pulses in a turned rectangle, and their places in it, from 0 at an axis to 1."""
    rows, offsets = pulses.near(centre, float(np.hypot(*half_sides)))
    angle = rng.uniform(0, np.pi)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    places = np.abs(offsets @ turn) / half_sides
    inside = (places < 1).all(axis=1)
    return rows[inside], places[inside]


def _add_house(pulses: _Pulses, centre: np.ndarray, rng: np.random.Generator) -> None:
    half_sides = rng.uniform([4, 3], [6.5, 4.5])
    rows, places = _box(pulses, centre, half_sides, rng)
    if len(rows) == 0:
        return
    eaves = pulses.terrain[rows].max() + rng.uniform(2.5, 7)
    pitch = rng.choice([0, rng.uniform(0.3, 0.9)], p=[0.3, 0.7])
    z = eaves + pitch * half_sides[1] * (1 - places[:, 1])
    on_wall = (places > 1 - 0.12 / half_sides).any(axis=1)
    z[on_wall] = rng.uniform(pulses.terrain[rows[on_wall]], z[on_wall])
    pulses.solid[rows], pulses.codes[rows] = z, BUILDING


def _add_car(pulses: _Pulses, centre: np.ndarray, rng: np.random.Generator) -> None:
    rows, places = _box(pulses, centre, rng.uniform([1.9, 0.85], [2.4, 0.95]), rng)
    if (pulses.codes[rows] == GROUND).all():
        cabin = np.clip((0.65 - places[:, 0]) * 4, 0, 1)
        pulses.solid[rows] += rng.uniform(0.8, 1.0) + rng.uniform(0.45, 0.7) * cabin
        pulses.codes[rows] = OTHER


def _add_tree(pulses: _Pulses, centre: np.ndarray, rng: np.random.Generator) -> None:
    radius = rng.uniform(1, 4.5)
    rows, offsets = pulses.near(centre, radius)
    spread = (offsets**2).sum(axis=1) / radius**2
    rows, spread = rows[spread < 1], spread[spread < 1]
    if (pulses.codes[rows[spread < 0.5]] == BUILDING).any():
        return
    half_height = radius * rng.uniform(0.8, 1.5)
    middle = pulses.terrain[rows] + half_height + radius * rng.uniform(0.1, 1)
    half_depth = half_height * np.sqrt(1 - spread)
    pulses.crown[rows, 0] = np.fmin(pulses.crown[rows, 0], middle - half_depth)
    pulses.crown[rows, 1] = np.fmax(pulses.crown[rows, 1], middle + half_depth)


def _record(pulses: _Pulses, corner: tuple[float, float], rng: np.random.Generator) -> Cloud:
    """Each pulse returns from some of the foliage, and from the solid if it gets that far."""
    count = len(pulses.xy)
    depths = rng.exponential(1.2, (count, _MOST_CANOPY_RETURNS)).cumsum(axis=1)
    leaves = pulses.crown[:, 1:] - depths
    hits_leaf = leaves > np.fmax(pulses.crown[:, 0], pulses.solid + 0.3)[:, None]
    hits_solid = rng.random(count) < 0.65 ** hits_leaf.sum(axis=1)
    hits = np.column_stack([hits_leaf, hits_solid])

    pulse, echo = np.nonzero(hits)
    z = np.column_stack([leaves, pulses.solid])[pulse, echo]
    codes = np.where(echo < _MOST_CANOPY_RETURNS, VEGETATION, pulses.codes[pulse]).astype(np.uint8)
    xyz = np.column_stack([pulses.xy[pulse] + corner, z + rng.normal(0, _RANGE_NOISE, len(z))])
    brightness = np.where(codes == VEGETATION, 400, 1000) * rng.lognormal(0, 0.4, len(z))
    fields = {
        "intensity": brightness.astype(np.uint16),
        "return_number": hits.cumsum(axis=1, dtype=np.uint8)[pulse, echo],
        "number_of_returns": hits.sum(axis=1, dtype=np.uint8)[pulse],
        "classification": codes,
        "gps_time": 3e8 + pulse * 1e-5,
    }
    crs = pyproj.CRS.from_epsg(_UTM_31_NORTH).to_wkt()
    return Cloud(xyz.round(3), fields, name="the simulated tile", crs=crs, las_codes=True)
