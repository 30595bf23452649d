"""Plants and clutter that hide the ground."""

import numpy as np

from kpconv.datasets.simulator.landforms import reshape
from kpconv.datasets.simulator.scene import GROUND, OTHER, UNLABELLED, VEGETATION, Scene

_LOWEST_LABELLED = 0.25  # metres; nobody can tell lower growth from the ground


def add_undergrowth(scene: Scene) -> None:
    """Ferns, heath and scrub, in patches, on ground that may be hummocky."""
    if scene.chance(0.4):
        reshape(scene, scene.waves(scene.draw(4, 15), scene.draw(0.03, 0.25)))
    rng, rows = scene.rng, np.flatnonzero(_reaches_the_ground(scene))
    stopped = rng.uniform(0.2, 0.9) + 0.25 * _patches(scene, scene.xy[rows])
    rows = rows[rng.random(len(rows)) < stopped.clip(max=0.97)]
    tops = scene.draw(0.35, 1.6) * np.exp(0.45 * _patches(scene, scene.xy[rows]))
    heights = tops * rng.random(len(rows)) ** scene.draw(0.4, 1.5)
    scene.xyz[rows, 2] += heights
    scene.codes[rows] = np.where(heights > _LOWEST_LABELLED, VEGETATION, UNLABELLED)


def add_hedges(scene: Scene) -> None:
    """Hedges and shrubs, and the fences and bins that they are so easily taken for."""
    for _ in range(round(scene.side**2 / 90)):
        along, across = np.abs(scene.frame().local(scene.xy)).T
        is_plant, height = scene.chance(0.6), scene.draw(0.5, 2.6)
        half_width = scene.draw(0.3, 1.2) if is_plant else scene.draw(0.06, 0.5)
        inside = (along < half_width + scene.draw(0.2, 10)) & (across < half_width)
        rows = np.flatnonzero(inside & (scene.codes == GROUND))
        # Pulses sink into leaves, and graze the sides of what is thin.
        depths = scene.rng.exponential(scene.draw(0.03, 0.2) / half_width, len(rows))
        depths *= is_plant or half_width < 0.2
        hit = depths < height - _LOWEST_LABELLED
        scene.xyz[rows[hit], 2] += height - depths[hit]
        scene.codes[rows[hit]] = VEGETATION if is_plant else OTHER


def close_canopy(scene: Scene) -> None:
    """Evergreens, or leaves in summer: fewer of the pulses that hit a crown get through it."""
    passes = scene.draw(0.08, 0.6) * np.exp(0.8 * _patches(scene, scene.xy))
    is_shaded = _reaches_the_ground(scene) & (scene.returns[:, 0] > 1)
    scene.keep(~is_shaded | (scene.rng.random(len(passes)) < passes))


def _reaches_the_ground(scene: Scene) -> np.ndarray:
    return np.isin(scene.codes, (GROUND, UNLABELLED)) & scene.is_last


def _patches(scene: Scene, xy: np.ndarray) -> np.ndarray:
    """A smooth random value for each place, with a standard deviation of about 1."""
    values = sum(
        scene.waves(length, 9 / length, 2)(xy) for length in (scene.draw(2, 8), scene.draw(12, 60))
    )
    return np.asarray(values) / 1.4
