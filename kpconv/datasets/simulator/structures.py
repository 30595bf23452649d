"""What people build: houses, halls, bridges, and lines on poles and pylons."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from kpconv.datasets.simulator.landforms import flood, reshape
from kpconv.datasets.simulator.scene import (
    BRIDGE,
    BUILDING,
    GROUND,
    OTHER,
    PYLON,
    WIRE,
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


def add_street_wires(scene: Scene) -> None:
    rng, height = scene.rng, scene.rng.uniform(6, 14)
    arm = rng.uniform(0.4, 1.4) * np.linspace(-1, 1, rng.integers(1, 5))
    below = [[0, -drop] for drop in rng.uniform(0.5, 0.45 * height, rng.integers(5))]
    offsets = np.array([[side, 0] for side in arm] + below)
    width = scene.draw(0.04, 0.4)
    frame, tops = _add_line(scene, height, rng.uniform(25, 60), offsets, width)
    for top in tops:
        pole = [top - [0, 0, height], top]
        crossarm = [top + np.append(frame.world(np.array([0, s])) - frame.origin, 0) for s in arm]
        _add_rods(scene, np.array([pole, [crossarm[0], crossarm[-1]]]), 0.08, PYLON)
    # Service drops, which run down to the houses on either side.
    starts = tops.repeat(rng.poisson(rng.uniform(0, 2), len(tops)), axis=0) - [0, 0, 0.2 * height]
    ends = starts[:, :2] + rng.normal(0, 16, (len(starts), 2))
    drops = np.stack([starts, np.column_stack([ends, scene.terrain(ends) + 4])], axis=1)
    _hang(scene, _hits(scene, drops, 0.7 * width), np.arange(len(scene.xyz)))
    # Lamp posts, so that not everything thin and tall passes for a line.
    for xy in scene.xy[rng.integers(len(scene.xy), size=4)]:
        foot = np.append(xy, scene.terrain(xy[None]))
        _add_rods(
            scene, np.array([[foot, foot + np.array([0, 0, rng.uniform(3, 9)])]]), 0.08, OTHER
        )


def add_power_line(scene: Scene) -> None:
    rng, height = scene.rng, scene.rng.uniform(22, 60)
    drops = height * rng.uniform(0.1, 0.15) * np.arange(1, rng.integers(2, 5))
    arms = [[side * rng.uniform(3, 10), -drop] for drop in drops for side in (-1, 1)]
    offsets = np.array([[0, 0], *arms])
    frame, tops = _add_line(scene, height, rng.uniform(120, 300), offsets, scene.draw(0.1, 0.6))
    corners = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    for top in tops:
        here = Frame(top[:2], frame.angle)
        storeys = [
            np.column_stack([here.world(corners * (0.4 + drop / 11)), np.full(4, top[2] - drop)])
            for drop in np.linspace(0, height, 9)
        ]
        rods = [
            [upper[corner], lower[(corner + turn) % 4]]
            for upper, lower in itertools.pairwise(storeys)
            for corner in range(4)
            for turn in (-1, 0, 1)
        ]
        for side, drop in arms:
            tip = np.append(here.world(np.array([0, side])), top[2] + drop)
            rods += [[tip, top + np.array([0, 0, drop + lift])] for lift in (0, 2)]
        _add_rods(scene, np.array(rods), 0.08, PYLON)


def _add_line(
    scene: Scene, height: float, span: float, offsets: np.ndarray, width: float
) -> tuple[Frame, np.ndarray]:
    """Hang a wire at each offset (across, up) from the tops of supports, and return those tops."""
    rng, frame, count = scene.rng, scene.frame(), int(min(scene.side, 250) // span) + 1
    along = span * (np.arange(-count, count + 1) + rng.uniform(-0.15, 0.15, 2 * count + 1))
    feet = frame.world(np.column_stack([along, 0 * along]))
    tops = np.column_stack([feet, scene.terrain(feet) + height])
    sag, wires = span * rng.uniform(0.008, 0.03), []
    for side, up in offsets:
        hits = rng.poisson(np.ptp(along) * scene.density * width * rng.uniform(0.4, 1))
        at = rng.uniform(along[0], along[-1], hits)
        between = np.interp(at, along, np.arange(len(along))) % 1
        z = np.interp(at, along, tops[:, 2]) + up - 4 * sag * between * (1 - between)
        wires.append(np.column_stack([frame.world(np.column_stack([at, 0 * at + side])), z]))
    xyz = np.vstack(wires) + rng.normal(0, scene.draw(0.01, 0.06), (sum(map(len, wires)), 3))
    near = np.flatnonzero(np.abs(frame.local(scene.xy)[:, 1]) < np.abs(offsets[:, 0]).max() + 2)
    _hang(scene, xyz, near)
    return frame, tops[~_under_a_roof(scene, near, tops - [0, 0, height])]


def _hang(scene: Scene, xyz: np.ndarray, near: np.ndarray) -> None:
    """Add the echoes of wires, except in a crown or a building. `near` has the rows to look at."""
    others = KDTree(scene.xyz[near], balanced_tree=False)
    touches = others.query(xyz, distance_upper_bound=scene.draw(0.4, 1))[0] < np.inf
    xyz = xyz[~touches & (xyz[:, 2] > scene.terrain(xyz[:, :2]) + 3)]
    xyz = xyz[~_under_a_roof(scene, near, xyz)]
    goes_on = scene.rng.random(len(xyz)) < scene.rng.uniform(0.6, 1.2)
    scene.add(xyz[goes_on], WIRE, (1, 2))
    scene.add(xyz[~goes_on], WIRE)


def _under_a_roof(scene: Scene, near: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    last = scene.xyz[near[scene.is_last[near]]]
    if len(last) == 0:
        return np.zeros(len(xyz), bool)
    return last[KDTree(last[:, :2], balanced_tree=False).query(xyz[:, :2])[1], 2] > xyz[:, 2] + 1.5


def _add_rods(scene: Scene, rods: np.ndarray, width: float, code: int) -> None:
    scene.add(_hits(scene, rods, width), code, (1, 2))


def _hits(scene: Scene, rods: np.ndarray, width: float) -> np.ndarray:
    """Where pulses meet thin straight things. `rods` is (R, 2, 3): both ends of each."""
    lengths = np.linalg.norm(rods[:, 1] - rods[:, 0], axis=1)
    hit = rods.repeat(scene.rng.poisson(lengths * width * scene.density), axis=0)
    share = scene.rng.random((len(hit), 1))
    xyz = hit[:, 0] + share * (hit[:, 1] - hit[:, 0])
    return xyz + scene.rng.normal(0, 0.06, xyz.shape)
