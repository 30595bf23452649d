"""Roads that cross a river or a valley, on a deck that runs from ground to ground."""

from dataclasses import dataclass

import numpy as np

from kpconv.datasets.simulator.clutter import vehicle_heights
from kpconv.datasets.simulator.landforms import reshape
from kpconv.datasets.simulator.scene import BRIDGE, GROUND, OTHER, Field, Frame, Scene
from kpconv.datasets.simulator.surfaces import central_frame, smooth_terrain
from kpconv.datasets.simulator.waters import Bank, Basin, dig, fill_with_calm_water, river_shore

_LEAST_CLEARANCE = 0.6  # metres; a road that is any lower lies on the ground
_SIDE_SLOPE = 0.6


@dataclass(frozen=True)
class _Road:
    along: Field  # from the middle of the valley
    across: Field  # from the centre line
    surface: Field
    half_width: float
    abutment: float  # how far along the deck ends
    end: float  # how far along the approach ends

    def aside(self, xy: np.ndarray) -> np.ndarray:
        return np.abs(self.across(xy)) - self.half_width


def add_river_bridge(scene: Scene) -> None:
    """A short one that is level with the land, so that little but the water gives it away."""
    bank = Bank(scene.draw(1.2, 5), scene.rng.uniform(25, 85), overhang=scene.rng.uniform(0, 4))
    lift = scene.draw(0.3, 2) * scene.chance(0.5)
    _cross(scene, scene.draw(2, 16), bank, lift, scene.draw(1.5, 10), is_wet=scene.chance(0.9))


def add_long_bridge(scene: Scene) -> None:
    """High over a wide river and its banks, between two embankments."""
    bank = Bank(scene.draw(0.7, 6), scene.rng.uniform(15, 85), overhang=2)
    half_floor = scene.side * scene.rng.uniform(0.08, 0.35)
    _cross(scene, half_floor, bank, scene.draw(2, 14), scene.draw(3, 18), scene.chance(0.8))


def add_viaduct(scene: Scene) -> None:
    """From rim to rim of a deep valley."""
    depth = min(scene.draw(8, 60), 0.2 * scene.side)
    bank = Bank(depth, scene.rng.uniform(25, 60))
    _cross(scene, scene.draw(3, 30), bank, 0, scene.draw(2.5, 15), is_wet=scene.chance(0.6))


def _cross(
    scene: Scene, half_floor: float, bank: Bank, lift: float, half_width: float, is_wet: bool
) -> None:
    """Cut a valley, and lead a road over it whose deck ends `lift` metres above the land."""
    valley, land = central_frame(scene), smooth_terrain(scene)
    if not is_wet:
        bank = Bank(bank.height, bank.degrees, gradient=0.01)
    basin = dig(scene, river_shore(scene, valley, half_floor), bank)
    abutment = half_floor + basin.run + lift * scene.rng.uniform(0, 5)
    road = _lay_out_road(scene, valley, land, abutment, lift, half_width)
    _build_approaches(scene, road)

    # The deck is hit by the pulses that the water is about to lose.
    deck = scene.xy[_under_deck(scene, road) & scene.is_last]
    if is_wet:
        fill_with_calm_water(scene, basin)
    _shade(scene, road)
    _lay_deck(scene, road, deck)
    _add_piers(scene, road, deck, basin)


def _lay_out_road(
    scene: Scene, valley: Frame, land: Field, abutment: float, lift: float, half_width: float
) -> _Road:
    rng = scene.rng
    skew, curve = rng.uniform(-0.6, 0.6), rng.normal(0, 0.001) * scene.chance(0.4)
    end = abutment + max(lift / rng.uniform(0.03, 0.08), 25)

    def centre_line(along: np.ndarray) -> np.ndarray:
        return skew * along + curve * along**2

    stations = np.linspace(abutment, end, 5)
    stations = np.concatenate([-stations[::-1], stations])
    levels = land(valley.world(np.column_stack([centre_line(stations), stations])))
    levels += np.interp(np.abs(stations), [abutment, end], [lift, 0])
    camber = abutment * rng.uniform(0, 0.025)

    def along(xy: np.ndarray) -> np.ndarray:
        return valley.local(xy)[:, 1]

    def across(xy: np.ndarray) -> np.ndarray:
        return (valley.local(xy)[:, 0] - centre_line(along(xy))) / np.hypot(1, skew)

    def surface(xy: np.ndarray) -> np.ndarray:
        arch = camber * (1 - (along(xy) / abutment) ** 2).clip(min=0)
        return np.interp(along(xy), stations, levels) + arch - 0.02 * np.abs(across(xy))

    return _Road(along, across, surface, half_width, abutment, end)


def _build_approaches(scene: Scene, road: _Road) -> None:
    land, front_slope = smooth_terrain(scene), scene.draw(0.6, 10)

    def embankment(xy: np.ndarray) -> np.ndarray:
        along = np.abs(road.along(xy))
        drop = _SIDE_SLOPE * np.maximum(road.aside(xy), along - road.end).clip(min=0)
        drop += front_slope * (road.abutment - along).clip(min=0)
        return (road.surface(xy) - drop - land(xy)).clip(min=0)

    is_near = (road.aside(scene.xy) < scene.draw(1, 8)) & (np.abs(road.along(scene.xy)) < road.end)
    scene.clear(is_near)
    reshape(scene, embankment)
    is_road = (road.aside(scene.xy) < 0) & (np.abs(road.along(scene.xy)) < road.end)
    scene.cover(is_road & ~_under_deck(scene, road), road.surface, GROUND)
    scene.fit_terrain()


def _under_deck(scene: Scene, road: _Road) -> np.ndarray:
    is_below = scene.xyz[:, 2] < road.surface(scene.xy) - _LEAST_CLEARANCE
    return is_below & (road.aside(scene.xy) < 0) & (np.abs(road.along(scene.xy)) < road.abutment)


def _shade(scene: Scene, road: _Road) -> None:
    """Slanting beams cast the deck's shadow aside, and a second strip sees into it."""
    clearance = road.surface(scene.xy) - scene.xyz[:, 2]
    slants = scene.rng.uniform(-0.3, 0.3, scene.rng.integers(1, 3))
    across = road.across(scene.xy) + clearance * scene.rng.choice(slants, len(clearance))
    is_below = (clearance > _LEAST_CLEARANCE) & (np.abs(road.along(scene.xy)) < road.abutment)
    scene.keep(~(is_below & (np.abs(across) < road.half_width)))


def _lay_deck(scene: Scene, road: _Road, xy: np.ndarray) -> None:
    """With parapets and traffic. Some wide ones have a slot between their carriageways."""
    rng = scene.rng
    if road.half_width > 9 and scene.chance(0.4):
        xy = xy[np.abs(road.across(xy)) > rng.uniform(0.3, 2)]
    places = np.column_stack([road.along(xy), road.across(xy)])
    traffic = np.zeros(len(xy))
    for _ in range(rng.poisson(road.abutment * road.half_width * scene.draw(0.0005, 0.01))):
        centre = rng.uniform(-1, 1, 2) * [road.abutment, max(road.half_width - 2, 0)]
        traffic = np.maximum(traffic, vehicle_heights(scene, places - centre))
    is_parapet = (road.aside(xy) > -0.35) & (rng.random(len(xy)) < rng.random())
    parapets = is_parapet * rng.uniform(0.7, 1.3) * rng.random(len(xy)) ** 0.3
    xyz = np.column_stack([xy, road.surface(xy) + np.maximum(traffic, parapets)])
    scene.add(xyz[traffic == 0], BRIDGE)
    scene.add(xyz[traffic > 0], OTHER)


def _add_piers(scene: Scene, road: _Road, deck: np.ndarray, basin: Basin) -> None:
    """The few echoes from the piers, and from the side of the girder."""
    rng, side = scene.rng, scene.rng.choice([-1, 1])
    is_at_pier = road.along(deck) % scene.draw(15, 70) < 1.5
    piers = deck[is_at_pier & (road.aside(deck) > -2) & (rng.random(len(deck)) < rng.random())]
    feet = np.maximum(scene.terrain(piers), basin.level) + 0.3
    z = feet + rng.random(len(piers)) * (road.surface(piers) - feet)
    scene.add(np.column_stack([piers, z]), BRIDGE)

    girder = deck[side * road.across(deck) > road.half_width - rng.uniform(0, 0.3)]
    z = road.surface(girder) - rng.uniform(0, scene.draw(0.5, 3), len(girder))
    scene.add(np.column_stack([girder, z])[z > scene.terrain(girder) + 0.3], BRIDGE)
