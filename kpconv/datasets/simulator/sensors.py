"""How a survey differs from the next over the same land: its pattern, its errors, its noise."""

import numpy as np

from kpconv.datasets.simulator.scene import GROUND, HIGH_NOISE, LOW_NOISE, Scene, square_numbers


def scan_again(scene: Scene) -> None:
    if scene.density > 3 and scene.chance(0.12):
        match_images(scene)
    elif scene.chance(0.3):
        scan_in_strips(scene)
    if scene.chance(0.3):  # Older sensors keep two returns, and are less precise.
        scene.keep(scene.is_last | (scene.returns[:, 0] == 1))
        scene.xyz[:, 2] += scene.rng.normal(0, scene.draw(0.02, 0.1), len(scene.xyz))
    if scene.chance(0.5):
        add_low_noise(scene)
    if scene.chance(0.4):
        add_high_noise(scene)


def thin(scene: Scene, density: float) -> None:
    """At random, or in the even pattern of a sensor with a slower pulse."""
    share = min(density / scene.density, 1)
    if share < 0.2 and scene.chance(0.6):
        stretch = scene.draw(1, 1.8)
        places = scene.frame().local(scene.xy) * [stretch, 1 / stretch] * density**0.5
        scene.keep((places % 1 < share**0.5).all(axis=1))
    else:
        scene.keep(scene.rng.random(len(scene.xyz)) < share)
    scene.density *= share


def scan_in_strips(scene: Scene) -> None:
    """Scan lines, from two flight strips that overlap and disagree a little."""
    along, across = scene.frame().local(scene.xy).T
    spacing, width = scene.draw(1, 3) / scene.density**0.5, scene.rng.uniform(0.3, 0.5)
    overlap = scene.side * scene.rng.uniform(0.05, 0.5)
    first = (along / spacing % 1 < width) & (across < overlap)
    second = ((along + 0.05 * across) / spacing % 1 > 1 - width) & (across > -overlap) & ~first
    scene.xyz[second] += scene.rng.normal(0, [0.1, 0.1, 0.05])
    scene.keep(first | second)


def match_images(scene: Scene) -> None:
    """Photogrammetry sees the top surface alone, so there is no ground under trees."""
    squares = square_numbers(scene.xy, scene.rng.uniform(1, 2) / scene.density**0.5)
    _, square = np.unique(squares, return_inverse=True)
    tops = np.full(square.max() + 1, -np.inf)
    np.maximum.at(tops, square, scene.xyz[:, 2])
    _, patch = np.unique(square_numbers(scene.xy, 2), return_inverse=True)
    leafy = np.bincount(patch, ~scene.is_last) > 0.2 * np.bincount(patch)
    shaded = leafy[patch] & (scene.xyz[:, 2] < scene.terrain(scene.xy) + 0.5)
    scene.keep((scene.xyz[:, 2] > tops[square] - 0.3) & ~shaded)
    scene.xyz[:, 2] += scene.waves(3, scene.rng.uniform(0, 0.2))(scene.xy)
    scene.returns[:] = 1


def add_low_noise(scene: Scene) -> None:
    """Echoes that took a detour, and so seem to come from below the ground."""
    ground = scene.xyz[scene.codes == GROUND]
    xyz = _strays(scene, ground, -1.0, -scene.draw(5, 300))
    scene.add(xyz[xyz[:, 2] < scene.terrain(xyz[:, :2]) - 0.8], LOW_NOISE)


def add_high_noise(scene: Scene) -> None:
    """Birds, haze and stray light, well above anything that stands."""
    ground = scene.xyz[scene.codes == GROUND]
    returns = (1, 2) if scene.chance(0.5) else (1, 1)
    scene.add(_strays(scene, ground, 50, scene.draw(70, 600)), HIGH_NOISE, returns)


def _strays(scene: Scene, anchors: np.ndarray, nearest: float, farthest: float) -> np.ndarray:
    """Lone points and a few clumps, above or below some of the anchors."""
    rng, count = scene.rng, round(len(scene.xyz) * scene.draw(2e-4, 1e-2)) * (len(anchors) > 0)
    xyz = anchors[rng.integers(max(len(anchors), 1), size=count)]
    evenly = scene.chance(0.5)
    shares = rng.random(count)
    xyz[:, 2] += (
        nearest + shares * (farthest - nearest)
        if evenly
        else nearest * (farthest / nearest) ** shares
    )
    clumps = xyz[: rng.integers(6)].repeat(rng.integers(3, 30), axis=0)
    spread = scene.draw(0.5, 3) / scene.density**0.5
    return np.vstack([xyz, clumps + rng.normal(0, [spread, spread, 0.3], clumps.shape)])
