"""What people build: houses, halls and short bridges."""

import numpy as np

from kpconv.datasets.simulator.landforms import flood, reshape
from kpconv.datasets.simulator.scene import (
    BRIDGE,
    BUILDING,
    GROUND,
    Field,
    Frame,
    Scene,
)


def add_house(scene: Scene) -> None:
    """Or a short row of them."""
    frame = scene.frame()
    for place in range(scene.rng.integers(1, 5)):
        own = Frame(frame.world(np.array([22.0 * place, 0])), frame.angle)
        _add_building(scene, own, scene.rng.uniform([3.5, 2.5], [9, 6]), scene.draw(2.3, 12))


def add_hall(scene: Scene) -> None:
    """Up to 240 m long, with wings. The edge of the tile may cut it."""
    half_length = scene.draw(14, min(120, 0.45 * scene.side + 14))
    halves = half_length * np.array([1, scene.rng.uniform(0.3, 1)])
    frame, height = scene.frame(), scene.draw(3, 25)
    for _ in range(scene.rng.integers(3)):
        wing = Frame(frame.world(halves * scene.rng.uniform(-1, 1, 2)), frame.angle)
        _add_building(scene, wing, halves * scene.rng.uniform(0.2, 0.6, 2), scene.draw(3, 25))
    _add_building(scene, frame, halves, height)


def add_large_hall(scene: Scene) -> None:
    """Too wide to see across. One in three stands at the tile's edge, or in its corner."""
    extent, before = scene.xy.max(axis=0), np.count_nonzero(scene.codes == BUILDING)
    for _ in range(10):
        half_length = scene.rng.uniform(30, max(min(140, 0.45 * scene.side), 35))
        halves = half_length * np.array([1, scene.rng.uniform(0.6, 1)])
        place = scene.rng.uniform(0.3, 0.7, 2)
        place = np.where(scene.rng.random(2) < 0.2, (place > 0.5) * 0.8 + 0.1, place)
        angle = scene.rng.uniform(0, 6.283) * scene.chance(0.7)
        _add_building(scene, Frame(place * extent, angle), halves, scene.draw(4, 20))
        if np.count_nonzero(scene.codes == BUILDING) != before:
            return


def add_factory(scene: Scene) -> None:
    """Halls of several heights that fill a corner or a side of the tile, and run on beyond it."""
    rng, extent, angle = scene.rng, scene.xy.max(axis=0), scene.rng.uniform(0, 6.283)
    place = np.array([rng.choice([0.05, 0.95]), rng.choice([0.05, 0.5, 0.95])]) * extent
    frame, height = Frame(place, angle), scene.draw(5, 14)
    halves = scene.side * rng.uniform([0.4, 0.25], [0.75, 0.5])
    _add_building(scene, frame, halves, height)
    for _ in range(rng.integers(4)):
        wing = Frame(frame.world(halves * rng.uniform(-0.6, 0.6, 2)), angle)
        _add_building(scene, wing, halves * rng.uniform(0.15, 0.5, 2), height + scene.draw(1, 6))


def add_mansard_hall(scene: Scene) -> None:
    """Two of its sides slope from the roof almost to the ground, as an embankment's would."""
    frame, halves = scene.frame(), scene.rng.uniform([15, 8], [45, 30])
    pitch, top = scene.rng.uniform(0.7, 3), scene.rng.uniform(4, 12)

    def roof(places: np.ndarray) -> np.ndarray:
        return np.minimum(pitch * (halves[0] - np.abs(places[:, 0])), top)

    _add_building(scene, frame, halves, scene.draw(1, 3), roof)


def add_high_rise(scene: Scene) -> None:
    """So that not everything far above the ground passes for a cloud."""
    _add_building(scene, scene.frame(), scene.rng.uniform([10, 7], [30, 18]), scene.draw(25, 160))


def _add_building(
    scene: Scene, frame: Frame, halves: np.ndarray, height: float, roof: Field | None = None
) -> None:
    rng, places = scene.rng, np.abs(frame.local(scene.xy))
    inside = (places < halves).all(axis=1)
    if inside.sum() < 3 or inside.mean() > 0.7:
        return
    ground = scene.terrain(scene.xy[inside][:: 1 + inside.sum() // 500])
    if np.ptp(ground) > 6 + 0.15 * halves[0]:  # Nobody builds across a cliff.
        return
    eaves = max(np.median(ground) + height, ground.max() + 1)
    shape = roof or _roof(scene, halves)
    if halves.min() > 15 and scene.chance(0.2):
        inside &= (places > halves * rng.uniform(0.2, 0.6, 2)).any(axis=1)  # a courtyard
    scene.cover(inside, lambda xy: eaves + shape(frame.local(xy)), BUILDING)

    for axis in range(2):
        seen = scene.density * 2 * halves[1 - axis] * height * max(rng.uniform(-0.15, 0.2), 0)
        wall = rng.uniform(-halves, halves, (rng.poisson(seen), 2))
        wall[:, axis] = halves[axis] * rng.choice([-1, 1])
        xy = frame.world(wall)
        z = rng.uniform(np.minimum(scene.terrain(xy) + 0.5, eaves), eaves)
        scene.add(np.column_stack([xy, z]), BUILDING)


def _roof(scene: Scene, halves: np.ndarray) -> Field:
    """The height above the eaves: flat, gabled, hipped, vaulted or sawtooth, with plant on top."""
    rng, kind = scene.rng, scene.rng.choice(5, p=[0.45, 0.25, 0.15, 0.05, 0.1])
    pitch = min(rng.uniform(0.2, 1), rng.uniform(2, 8) / halves[1])
    tooth, parapet = rng.uniform(5, 15), rng.uniform(0.3, 1.2) * (kind == 0) * scene.chance(0.4)
    boxes = rng.poisson(min(np.prod(halves) / 100, 15)) * scene.chance(0.6)
    centres = rng.uniform(-halves, halves, (boxes, 2))
    sizes = np.exp(rng.uniform(-0.5, np.log([*(1 + halves / 4), 5]), (boxes, 3)))

    def heights(places: np.ndarray) -> np.ndarray:
        inward = halves - np.abs(places)
        z = [
            parapet * (inward.min(axis=1) < 0.5),
            pitch * inward[:, 1],
            pitch * inward.min(axis=1),
            pitch * halves[1] * (1 - (places[:, 1] / halves[1]) ** 2),
            places[:, 0] % tooth * 0.3,
        ][kind]
        for centre, size in zip(centres, sizes, strict=True):
            z = z + size[2] * (np.abs(places - centre) < size[:2]).all(axis=1)
        return z

    return heights


def add_bridges(scene: Scene) -> None:
    """Roads that cross a valley on the level, or climb ramps to cross open land."""
    rng, valley = scene.rng, scene.frame()
    clearance, half_span = scene.draw(3, 14), scene.draw(5, 45)
    is_overpass = scene.chance(0.35)
    abutment = half_span + clearance / np.tan(np.radians(rng.uniform(30, 88)))
    ramp = clearance * rng.uniform(10, 20)

    def across(xy: np.ndarray) -> np.ndarray:
        return np.abs(valley.local(xy)[:, 1])

    def gap(xy: np.ndarray) -> np.ndarray:
        return np.interp(across(xy), [half_span, abutment], [clearance, 0])

    decks = []
    scene.clear(across(scene.xy) < abutment * scene.chance(0.7))
    for place in np.arange(rng.integers(1, 4)) * rng.uniform(45, 90):
        road = Frame(valley.world(np.array([place, 0])), valley.angle + rng.uniform(-0.5, 0.5))
        half_width = scene.draw(1.5, 13)

        def aside(xy: np.ndarray, road: Frame = road, half: float = half_width) -> np.ndarray:
            return np.abs(road.local(xy)[:, 0]) - half

        def embankment(xy: np.ndarray, aside: Field = aside) -> np.ndarray:
            top = np.interp(across(xy), [abutment, abutment + ramp], [clearance, 0]) - gap(xy)
            return (top - 0.7 * aside(xy).clip(min=0)).clip(min=0)

        scene.clear((aside(scene.xy) < 1) & (across(scene.xy) < abutment + ramp))
        if is_overpass:
            reshape(scene, embankment)
        decks.append((road, aside))
    if not is_overpass:
        reshape(scene, lambda xy: -gap(xy))
    pulses = scene.xy[(across(scene.xy) < abutment) & scene.is_last]
    if not is_overpass and scene.chance(0.5):
        flood(scene, lambda xy: across(xy) - 0.8 * half_span, 1)
    for road, aside in decks:
        on_deck = pulses[(aside(pulses) < 0) & (gap(pulses) > 0.8)]
        hidden = (aside(scene.xy) < -rng.uniform(0, 1.5)) & (gap(scene.xy) > 0.8)
        _lay_deck(scene, road, abutment / np.cos(road.angle - valley.angle), on_deck, aside, hidden)


def _lay_deck(
    scene: Scene, road: Frame, half_length: float, xy: np.ndarray, aside: Field, hidden: np.ndarray
) -> None:
    rng, ends = scene.rng, np.array([-1, 1]) * (half_length + 1)
    levels = scene.terrain(road.world(np.column_stack([[0, 0], ends])))
    along = road.local(xy)[:, 1]
    z = np.interp(along, ends, levels) + rng.uniform(0, 0.02) * (ends[1] - along**2 / ends[1])
    z += rng.uniform(0.5, 1.2) * (aside(xy) > -0.3) * (rng.random(len(z)) < rng.random())  # rails
    is_clear = z > scene.terrain(xy) + 0.5
    if is_clear.sum() > 0.7 * len(z):  # Otherwise the land between its ends is in the way.
        scene.keep(~hidden)
        scene.add(np.column_stack([xy, z])[is_clear], BRIDGE)
    else:
        scene.add(np.column_stack([xy, scene.terrain(xy)])[~is_clear], GROUND)
