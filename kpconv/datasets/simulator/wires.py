"""Overhead lines, and the poles and pylons that carry them."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from kpconv.datasets.simulator.scene import OTHER, PYLON, WIRE, Frame, Scene
from kpconv.datasets.simulator.surfaces import central_frame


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
    for top in tops:
        _add_pylon(scene, Frame(top[:2], frame.angle), top[2], height, arms, 0.08)


def add_power_corridor(scene: Scene) -> None:
    """Lines side by side in a felled strip, each with its three phases in a row."""
    rng, frame, height = scene.rng, central_frame(scene), scene.rng.uniform(13, 55)
    reach, span = height * rng.uniform(0.12, 0.35), height * rng.uniform(5, 9)
    lines = np.arange(rng.integers(1, 4)) * (2 * reach + rng.uniform(8, 30))
    across = frame.local(scene.xy)[:, 1]
    margin = reach + scene.draw(3, 25)
    if height < 35 or scene.chance(0.6):
        scene.clear((across > -margin) & (across < lines[-1] + margin))

    arms = [[side * reach, -0.15 * height] for side in (-1, 0, 1)]
    earth_wires = [[side * 0.6 * reach, 0] for side in (-1, 1)]
    bundle = 0.45 * np.array([[0, 0], [1, 0], [0, -1], [1, -1]])[: rng.choice([1, 2, 4])]
    conductors = [np.add(arm, place) for arm in arms for place in bundle]
    offsets = np.array(conductors + earth_wires[: rng.integers(3)])
    width, steel = scene.draw(0.12, 0.7) / len(bundle) ** 0.5, scene.draw(0.04, 0.2)
    for line in lines:
        own = Frame(frame.world(np.array([rng.uniform(-30, 30), line])), frame.angle)
        for top in _add_line(scene, height, span, offsets, width, own)[1]:
            here = Frame(top[:2], frame.angle)
            if height > 22:
                _add_pylon(scene, here, top[2], height, arms + earth_wires, steel)
            else:
                _add_portal(scene, here, top[2], height, reach)


def _add_pylon(
    scene: Scene, here: Frame, top: float, height: float, arms: list[list[float]], width: float
) -> None:
    """A lattice tower, with an arm out to each (across, up) from its top."""
    corners = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    storeys = [
        np.column_stack([here.world(corners * (0.4 + drop / 11)), np.full(4, top - drop)])
        for drop in np.linspace(0, height, 9)
    ]
    rods = [
        [upper[corner], lower[(corner + turn) % 4]]
        for upper, lower in itertools.pairwise(storeys)
        for corner in range(4)
        for turn in (-1, 0, 1)
    ]
    for side, up in arms:
        tip = np.append(here.world(np.array([0, side])), top + up)
        rods += [[tip, np.append(here.origin, top + (up + lift))] for lift in (0, 2)]
    _add_rods(scene, np.array(rods), width, PYLON)


def _add_portal(scene: Scene, here: Frame, top: float, height: float, reach: float) -> None:
    """Two poles and a beam."""

    def point(side: float, drop: float) -> np.ndarray:
        return np.append(here.world(np.array([0, side * reach])), top - drop * height)

    poles = [[point(side, 0), point(side, 1)] for side in (-0.6, 0.6)]
    _add_rods(scene, np.array([*poles, [point(-1, 0.12), point(1, 0.12)]]), 0.2, PYLON)


def _add_line(
    scene: Scene,
    height: float,
    span: float,
    offsets: np.ndarray,
    width: float,
    frame: Frame | None = None,
) -> tuple[Frame, np.ndarray]:
    """Hang a wire at each offset (across, up) from the tops of supports, and return those tops."""
    rng, frame, count = scene.rng, frame or scene.frame(), int(min(scene.side, 250) // span) + 1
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
