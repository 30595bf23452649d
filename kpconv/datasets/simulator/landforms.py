"""Changes to the ground. Most are a profile, swept along a wavy line or around a wavy ring."""

import numpy as np
from scipy import ndimage

from kpconv.datasets.simulator.scene import BUILDING, GROUND, WATER, Field, Frame, Scene

_BARE_SLOPE = 1.5  # Little grows on anything steeper.


def reshape(scene: Scene, rise: Field) -> None:
    """Raise everything with its ground. A building moves as a whole, and keeps its shape."""

    def slopes() -> np.ndarray:
        here = rise(scene.xy)
        return np.hypot(*(rise(scene.xy + step) - here for step in 0.2 * np.eye(2))) / 0.2

    if scene.chance(0.8):
        scene.clear(slopes() > _BARE_SLOPE)
    steepness = slopes()
    scene.codes[(scene.codes == WATER) & (steepness > 0.01)] = GROUND
    # A slanting beam meets a steep face more often than its width on the map suggests.
    hits = scene.rng.poisson(np.maximum(steepness - 1, 0) * max(scene.rng.uniform(-0.1, 0.25), 0))
    more = scene.xyz.repeat(hits * (scene.codes == GROUND), axis=0)
    scene.add(more + scene.rng.normal(0, 0.2, more.shape) * [1, 1, 0], GROUND)

    lift, roofs = rise(scene.xy), np.flatnonzero(scene.codes == BUILDING)
    kept = np.ones(len(lift), bool)
    if len(roofs):
        squares = (scene.xy[roofs].clip(min=0) / max(1, scene.density**-0.5)).astype(int).T
        built = np.zeros(squares.max(axis=1) + 1, bool)
        built[tuple(squares)] = True
        building = ndimage.label(built, np.ones((3, 3)))[0][tuple(squares)] - 1
        mean, square = (
            np.bincount(building, lift[roofs] ** power) / np.bincount(building) for power in (1, 2)
        )
        whole = (mean + np.sqrt(np.abs(square - mean**2)))[building]
        ground = scene.terrain(scene.xy[roofs]) + lift[roofs]
        kept[roofs], lift[roofs] = scene.xyz[roofs, 2] + whole > ground + 0.3, whole
    scene.xyz[:, 2] += lift
    scene.keep(kept)
    scene.fit_terrain()


def _wobble(scene: Scene, longest: float) -> Field:
    """One outline in five is ruled, as an engineer's is."""
    return scene.waves(longest, 0 if scene.chance(0.2) else scene.rng.uniform(0.1, 1), 6)


def _from_line(scene: Scene, frame: Frame | None = None) -> Field:
    line, wobble = frame or scene.frame(), _wobble(scene, scene.draw(40, 300))
    return lambda xy: line.local(xy)[:, 1] + wobble(xy)


def _from_ring(scene: Scene, radius: float) -> Field:
    """Negative inside."""
    frame, squash = scene.frame(), [1, scene.rng.uniform(1, 2)]
    wobble = scene.waves(3 * radius + 10, scene.rng.uniform(0.2, 0.8), 5)
    return lambda xy: np.hypot(*(frame.local(xy) * squash).T) - radius + wobble(xy)


def _steps(distance: Field, heights: np.ndarray, degrees: float, treads: np.ndarray) -> Field:
    runs = np.column_stack([heights / np.tan(np.radians(degrees)), treads]).ravel()
    rises = np.column_stack([heights, 0 * heights]).ravel()
    edges, levels = np.append(0, runs.cumsum()), np.append(0, rises.cumsum())
    return lambda xy: np.interp(distance(xy), edges, levels)


def add_clearing(scene: Scene) -> None:
    scene.clear(_from_ring(scene, scene.draw(20, 300))(scene.xy) < 0)


def level(scene: Scene) -> None:
    """Bare ground that is as flat as water."""
    tilt = scene.rng.normal(0, 0.02, 2) * scene.chance(0.5)
    scene.cover(np.ones(len(scene.xy), bool), lambda xy: xy @ tilt, GROUND)
    scene.fit_terrain()


def normalize_heights(scene: Scene) -> None:
    """As in a file whose z is the height above the ground."""
    scene.xyz[:, 2] -= scene.terrain(scene.xy)
    scene.codes[scene.codes == WATER] = GROUND
    scene.xyz[scene.codes == GROUND, 2] *= scene.chance(0.4)
    scene.fit_terrain()


def add_hills(scene: Scene) -> None:
    reshape(scene, scene.waves(scene.draw(80, 600), scene.rng.uniform(0.1, 0.6)))


def add_terraces(scene: Scene) -> None:
    count = scene.rng.integers(2, 14)
    heights, treads = scene.rng.uniform(0.6, 4, count), scene.rng.uniform(5, 30, count)
    reshape(scene, _steps(_from_line(scene), heights, scene.rng.uniform(55, 89), treads))


def add_cliff(scene: Scene) -> None:
    """Some have the sea at their foot."""
    line, crags = _from_line(scene), scene.waves(scene.draw(4, 20), scene.rng.uniform(0, 1))
    height, degrees = np.array([scene.draw(5, 80)]), scene.rng.uniform(45, 87)
    if scene.chance(0.5):
        scene.clear(np.abs(line(scene.xy)) < scene.draw(10, 150))
    reshape(scene, _steps(lambda xy: line(xy) + crags(xy), height, degrees, np.ones(1)))
    if scene.chance(0.3):
        beach = scene.draw(3, 40)
        flood(scene, lambda xy: line(xy) + beach, beach)


def add_quarry(scene: Scene) -> None:
    count = scene.rng.integers(1, 6)
    heights = scene.rng.uniform(3, 14) * scene.rng.uniform(0.8, 1.2, count)
    treads = scene.draw(4, 35) * scene.rng.uniform(0.7, 1.3, count)
    distance = _from_line(scene) if scene.chance(0.5) else _from_ring(scene, scene.draw(10, 70))
    if scene.chance(0.8):
        scene.clear(distance(scene.xy) < treads.sum() + scene.draw(5, 100))
    reshape(scene, _steps(distance, heights, scene.rng.uniform(55, 83), treads))


def add_embankment(scene: Scene) -> None:
    """Or a cutting, or a ditch."""
    line, half = _from_line(scene), scene.draw(1, 14)
    height = scene.draw(1, 12) * scene.rng.choice([-1, 1])
    foot = half + abs(height) / np.tan(np.radians(scene.rng.uniform(25, 50)))
    scene.clear(np.abs(line(scene.xy)) < scene.rng.choice([half, foot]))
    reshape(scene, lambda xy: np.interp(np.abs(line(xy)), [half, foot], [height, 0]))


def add_heap(scene: Scene) -> None:
    """A stockpile, a spoil tip or a knoll of rock."""
    ring, height = _from_ring(scene, scene.draw(1, 30)), scene.draw(2, 25)
    foot = height / np.tan(np.radians(scene.rng.uniform(25, 60)))
    if scene.chance(0.7):
        scene.clear(ring(scene.xy) < foot)
    reshape(scene, lambda xy: np.interp(ring(xy), [0, foot], [height, 0]))


def add_pits(scene: Scene) -> None:
    """Sinkholes, craters or excavations. However sheer, they make no roof of the land around."""
    rings = [_from_ring(scene, scene.draw(1.5, 12)) for _ in range(round(scene.draw(2, 20)))]
    depths = [scene.draw(1.5, 12) for _ in rings]
    slope = np.tan(np.radians(scene.rng.uniform(45, 85)))

    def rise(xy: np.ndarray) -> np.ndarray:
        pits = zip(rings, depths, strict=True)
        return np.min([np.interp(ring(xy), [0, d / slope], [-d, 0]) for ring, d in pits], axis=0)

    reshape(scene, rise)


def add_water(scene: Scene) -> None:
    """A lake or a river."""
    line, half = _from_line(scene), scene.draw(3, 30)
    lake = _from_ring(scene, scene.draw(10, 90))
    shore = lake if scene.chance(0.7) else lambda xy: np.abs(line(xy)) - half
    flood(scene, shore, scene.draw(2, 25))


def add_lake(scene: Scene) -> None:
    """From a pond to one that fills half the scene."""
    flood(scene, _from_ring(scene, scene.side * scene.draw(0.08, 0.5)), scene.draw(2, 25))


def add_playing_field(scene: Scene) -> None:
    """Sunk like a lake, but it slopes a little so as to drain, and sends every pulse back."""
    edge = _from_ring(scene, scene.side * scene.draw(0.1, 0.5))
    if (level := _dig(scene, edge, scene.draw(2, 25))) is None:
        return
    frame, fall = scene.frame(), scene.draw(0.002, 0.015)
    bumps = scene.waves(scene.draw(20, 80), scene.draw(0.002, 0.01))
    inside = edge(scene.xy) < 0
    highest = frame.local(scene.xy[inside])[:, 0].max(initial=0)
    scene.cover(
        inside, lambda xy: level + fall * (frame.local(xy)[:, 0] - highest) + bumps(xy), GROUND
    )
    scene.fit_terrain()


def _dig(scene: Scene, shore: Field, bank: float) -> float | None:
    """Slope a bank down to the shore, and give the height there; None if it has no ground."""
    near = (shore(scene.xy) < bank) & np.isin(scene.codes, (GROUND, WATER))
    if not near.any():
        return None
    level = np.quantile(scene.xyz[near, 2], 0.002) - scene.draw(0.1, 1.5)
    bank = max(bank, float(np.median(scene.xyz[near, 2]) - level))
    scene.clear((scene.codes == BUILDING) & (shore(scene.xy) < bank))
    rows = np.flatnonzero(shore(scene.xy) < bank)
    lowered = np.interp(shore(scene.xy[rows]), [0, bank], [1, 0])
    scene.xyz[rows, 2] -= lowered * (scene.terrain(scene.xy[rows]) - level)
    return float(level)


def flood(scene: Scene, shore: Field, bank: float) -> None:
    """Fill what lies below 0 from the shore."""
    if (level := _dig(scene, shore, bank)) is None:
        return
    ripples = scene.waves(scene.draw(2, 15), scene.draw(0.002, 0.06))
    scene.cover(shore(scene.xy) < 0, lambda xy: level + ripples(xy), WATER)
    scene.fit_terrain()
    # Water mirrors the beam away, except in patches and straight below the aircraft.
    echoes = scene.draw(0.06, 1.5) * np.exp(scene.waves(120, scene.draw(0.01, 0.2))(scene.xy))
    scene.keep((shore(scene.xy) >= 0) | (scene.rng.random(len(echoes)) < echoes))
