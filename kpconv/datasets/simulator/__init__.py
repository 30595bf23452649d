"""Simulated airborne surveys, and simulated land and objects put into real ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets.simulator import growth, landforms, sensors, structures, wires
from kpconv.datasets.simulator.scene import PYLON, WIRE, Scene
from kpconv.datasets.simulator.suburb import CLASSES, simulate_survey

__all__ = ["CLASSES", "simulate_survey"]

DEMO_CLASSES = CLASSES | {"wire": [WIRE, PYLON]}

# In this order, each with how often it comes in a square of 200 m.
_ADDITIONS = [
    (landforms.add_clearing, 0.3),
    (landforms.add_hills, 0.45),
    (landforms.add_terraces, 0.25),
    (landforms.add_cliff, 0.35),
    (landforms.add_quarry, 0.3),
    (landforms.add_embankment, 0.5),
    (landforms.add_heap, 0.4),
    (landforms.add_water, 0.35),
    (growth.add_undergrowth, 0.2),
    (structures.add_bridges, 0.45),
    (structures.add_hall, 1.5),
    (structures.add_house, 2.5),
    (wires.add_street_wires, 1.3),
    (wires.add_power_line, 0.12),
]


def rebuild(
    cloud: Cloud,
    seed: int,
    density: float = np.inf,
    edits: Sequence[Callable[[Scene], None]] | None = None,
    faults: Sequence[Callable[[Scene], None]] = (),
) -> Cloud:
    """Reshape a labelled tile, build on it, and `rescan` it. Its own labels stay true.

    Without `edits`, they are drawn at random. `faults` are edits to the finished scan.
    """
    scene = Scene(cloud, np.random.default_rng(seed))
    sensors.thin(scene, density)
    for edit in _draw_edits(scene) if edits is None else edits:
        edit(scene)
    sensors.scan_again(scene)
    for add_fault in faults:
        add_fault(scene)
    return scene.as_cloud()


def _draw_edits(scene: Scene) -> Iterator[Callable[[Scene], None]]:
    if scene.chance(0.1):
        yield landforms.level
    busyness = scene.rng.uniform(0.3, 1.2) * max(scene.side / 200, 0.8)
    for add, rate in _ADDITIONS:
        yield from [add] * scene.rng.poisson(rate * busyness)


def rescan(cloud: Cloud, seed: int, density: float = np.inf) -> Cloud:
    """The same land from another sensor, with at most `density` pulses on a square metre."""
    scene = Scene(cloud, np.random.default_rng(seed))
    sensors.thin(scene, density)
    sensors.scan_again(scene)
    return scene.as_cloud()


def simulate_landscape(seed: int, size: float = 200, density: float = 4) -> Cloud:
    """A suburb, rebuilt at random."""
    suburb = simulate_survey(seed, size, density)
    return replace(rebuild(suburb, seed), crs=suburb.crs)


def simulate_demo(seed: int) -> Cloud:
    """A suburb with a hall and street wires. `DEMO_CLASSES` names its codes."""
    suburb = simulate_survey(seed, size=120, density=8)
    scene = Scene(suburb, np.random.default_rng(seed))
    for edit in (structures.add_hall, wires.add_street_wires, wires.add_street_wires):
        edit(scene)
    return replace(scene.as_cloud(), crs=suburb.crs)


def rehearsal_sources() -> list[Source]:
    """Towns for a model to rehearse on. None has water, and every second one has gardens."""
    bare = structures.add_hall, structures.add_house
    gardens = *bare, growth.add_hedges
    edits = [(landforms.add_hills, *bare), (*gardens, growth.add_undergrowth), bare, gardens]

    def source(seed: int, size: float, density: float) -> Source:
        return Source(
            f"simulated town {seed}",
            (Path(__file__),),  # They are cached for as long as this file stays the same.
            lambda: [rebuild(simulate_survey(seed, size, density), seed, edits=edits[seed % 4])],
            f"{seed} {size} {density}",
        )

    towns = (0, 120, 2), (1, 50, 12), (2, 50, 14), (3, 50, 25), (4, 60, 8), (5, 80, 3)
    return [source(*each) for each in towns]
