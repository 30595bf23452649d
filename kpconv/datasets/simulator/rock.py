"""Bare rock, which is as steep as a wall and as high as a roof, but is ground."""

import numpy as np
from scipy.spatial import KDTree

from kpconv.datasets.simulator.landforms import reshape
from kpconv.datasets.simulator.scene import BUILDING, Field, Scene
from kpconv.datasets.simulator.surfaces import (
    central_frame,
    from_ragged_line,
    from_ragged_ring,
    texture,
)
from kpconv.datasets.simulator.waters import Bank, dig, fill_with_sea


def add_sea_cliff(scene: Scene) -> None:
    """With a rocky platform at its foot, and at times a stack."""
    shore = from_ragged_line(scene, scene.draw(4, 25))
    if scene.chance(0.4):
        coast, stack = shore, from_ragged_ring(scene, scene.draw(8, 30))

        def shore(xy: np.ndarray) -> np.ndarray:
            return np.maximum(coast(xy), -stack(xy))

    _add_rocky_coast(scene, shore, scene.draw(5, 70), scene.draw(1, 50))


def add_islet(scene: Scene) -> None:
    radius = scene.side * scene.draw(0.12, 0.45)
    ring = from_ragged_ring(scene, radius)
    dome, knolls = scene.rng.uniform(0.05, 0.6), texture(scene, radius, radius / 8)
    reshape(scene, lambda xy: dome * ((-ring(xy)).clip(min=0) + 0.1 * radius * knolls(xy)))
    _add_rocky_coast(scene, lambda xy: -ring(xy), scene.draw(2, 20), radius * scene.draw(0.03, 0.3))


def _add_rocky_coast(scene: Scene, shore: Field, height: float, platform: float) -> None:
    bank = Bank(height, scene.rng.uniform(38, 80), platform, scene.draw(0.7, 3) / platform)
    crags, face = _crags(scene), scene.draw(1, 3)
    run = height / np.tan(np.radians(bank.degrees))

    def worn_crags(xy: np.ndarray) -> np.ndarray:
        return crags(xy) * np.interp(shore(xy), [-30, platform, platform + 3], [0.2, 0.4, face])

    bare = run * scene.rng.uniform(0.4, 1) + scene.draw(1, 60) * scene.chance(0.5)
    scene.clear(shore(scene.xy) < platform + bare)
    fill_with_sea(scene, dig(scene, shore, bank, worn_crags))


def add_rock_face(scene: Scene) -> None:
    """A crag with gullies, buttresses and ledges."""
    line, gullies = from_ragged_line(scene, scene.draw(2, 15)), texture(scene, 25, 1.5)
    height, depth, crags = scene.draw(4, 70), scene.draw(0.3, 3), _crags(scene)
    run = height / np.tan(np.radians(scene.rng.uniform(42, 78)))
    ledges, apron = _ledges(scene), scene.draw(8, 50)
    scree, brow = apron * scene.rng.uniform(0.05, 0.5, 2)
    levels = np.cumsum([0, scree, height, brow])

    def rise(xy: np.ndarray) -> np.ndarray:
        inward = line(xy) + depth * gullies(xy)
        rocky = np.interp(inward, [-apron, 0, run, run + apron], [0, 1, 1, 0])
        # Scree below and a rounded brow above tell it from a wall.
        profile = np.interp(inward, [-apron, 0, run, run + apron], levels)
        return ledges(profile) + rocky * crags(xy)

    margin = apron * scene.rng.uniform(0, 1.5)
    _strip(scene, np.abs(line(scene.xy) - run / 2) < run / 2 + margin)
    reshape(scene, rise)


def add_outcrops(scene: Scene) -> None:
    """Knolls and tors, many of them the size of a house."""
    size, crags, ledges = scene.draw(20, 90), _crags(scene), _ledges(scene)
    knolls, threshold = texture(scene, size, size / 8, scene.draw(1, 2)), scene.rng.uniform(0, 1.2)
    height = size * scene.draw(0.06, 0.25)

    def rise(xy: np.ndarray) -> np.ndarray:
        above = (knolls(xy) - threshold).clip(min=0)
        return ledges(height * np.tanh(1.5 * above)) + crags(xy) * np.minimum(3 * above, 1)

    _strip(scene, knolls(scene.xy) > threshold - scene.rng.uniform(0, 0.5))
    reshape(scene, rise)


def add_ridge(scene: Scene) -> None:
    """Or a gorge. Its flanks are of 30 to 62 degrees, and keep what grows on them."""
    frame, bends = central_frame(scene), scene.waves(scene.draw(80, 400), scene.draw(0.02, 0.5))
    slopes = np.tan(np.radians(scene.rng.uniform(30, 62) - scene.rng.uniform(0, 8, 2)))
    crest, foot = scene.draw(0.5, 12), scene.draw(20, 200)
    sign = 1 if scene.chance(0.8) else -1
    crags, roughness = _crags(scene), scene.rng.random() * scene.chance(0.5)

    def rise(xy: np.ndarray) -> np.ndarray:
        across = frame.local(xy)[:, 1] + bends(xy)
        drop = np.where(across < 0, *slopes) * (np.hypot(across, crest) - crest)
        return -sign * np.minimum(drop, foot) + roughness * crags(xy)

    is_bare = np.abs(frame.local(scene.xy)[:, 1]) < scene.draw(5, 150) * scene.chance(0.5)
    _strip(scene, is_bare)
    reshape(scene, rise)


def add_boulders(scene: Scene) -> None:
    """A field of blocks, from 1 to 8 m across."""
    field = from_ragged_ring(scene, scene.side * scene.draw(0.15, 0.5))
    _strip(scene, field(scene.xy) < 0)
    size, rng = scene.draw(0.6, 2.2), scene.rng
    places = scene.xy[field(scene.xy) < 0]
    count = round(len(places) / scene.density / size**2 * scene.draw(0.01, 0.2))
    if count == 0:
        return
    centres = rng.choice(places, count)
    radii = size * rng.lognormal(0, 0.35, count).clip(max=2)
    heights, tilts = radii * rng.uniform(0.4, 1.1, count), rng.normal(0, 0.25, (count, 2))
    nearest = KDTree(centres).query(scene.xy)[1]
    offsets = (scene.xy - centres[nearest]) / radii[nearest, None]
    dome = np.sqrt((1 - (offsets**2).sum(axis=1) ** 1.5).clip(min=0))
    scene.xyz[:, 2] += heights[nearest] * dome * (1 + (offsets * tilts[nearest]).sum(axis=1))
    scene.fit_terrain()


def _strip(scene: Scene, is_rock: np.ndarray) -> None:
    """Clear the rock, and take away the buildings, of which parts would otherwise be left."""
    scene.clear(is_rock | (scene.codes == BUILDING))


def _crags(scene: Scene) -> Field:
    """Rough heights about 0, with sharp crests or with clefts."""
    length = scene.draw(6, 30)
    joints, grain = texture(scene, length, length / 8, scene.draw(1, 3)), texture(scene, 4, 0.6)
    height = length * scene.draw(0.02, 0.09) * scene.rng.choice([-1, 1])
    roughness = scene.draw(0.03, 0.2)
    return lambda xy: height * (np.abs(joints(xy)) - 0.8) + roughness * grain(xy)


def _ledges(scene: Scene) -> Field:
    """Turns an even slope's heights into those of bedded rock."""
    rate, strength = 2 * np.pi / scene.draw(2, 12), scene.rng.uniform(0, 0.85)
    return lambda heights: heights - strength * np.sin(rate * heights) / rate
