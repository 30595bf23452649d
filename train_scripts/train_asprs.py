"""Rebuilds the built-in model from the data. Run it again to resume. See docs/built-in.md."""

import argparse
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.cloud import join_clouds
from kpconv.datasets.simulator import rebuild, rescan, simulate_landscape
from kpconv.datasets.simulator.growth import add_undergrowth, close_canopy
from kpconv.datasets.simulator.landforms import (
    add_clearing,
    add_cliff,
    add_embankment,
    add_heap,
    add_hills,
    add_lake,
    add_playing_field,
    add_quarry,
    add_terraces,
    level,
    normalize_heights,
)
from kpconv.datasets.simulator.scene import Scene
from kpconv.datasets.simulator.structures import (
    add_bridges,
    add_factory,
    add_hall,
    add_house,
    add_large_hall,
    add_mansard_hall,
    add_street_wires,
)
from kpconv.model.catalogue import BUILT_IN
from kpconv.model.loading import load_checkpoint
from kpconv.model.settings_file import read_settings
from kpconv.training.runs import resume_run, start_run

_REBUILT, _SIMULATED, _PULSES = 150, 24, 70_000  # tiles of each kind, and the pulses in one
_FIELDS = ("return_number", "number_of_returns", "classification")
_OTHER, _GROUND, _VEGETATION, _VEGETATION_OR_OTHER, _GROUND_OR_WATER = 1, 2, 5, 71, 72
_WITHOUT_WIRES = {70: 73, 71: 74}
_RIVER_AS_GROUND = "us_river_bluffs_town"
_TOWNS = ("suburb_", "city_")
# Kinds of land, by words in the tiles' names.
_FLAT = ("bl_", "farmland", "field", "lowland", "mediterranean", "town", "village", "nl_ci")
_FLAT += ("gardens", "power_line", "slope", "street", "wetland", "industry", "pine", *_TOWNS)
_WOODED = ("forest", "woodland", "wetland")
_STREETS = ("bl_", "canal", "gardens", "industry", "pine", "suburb_", "lowland", "nl_farmland")
_WIRES = (add_street_wires,) * 4
# What chance makes too seldom: the number of tiles, their land, edits, side and lowest density.
_STAGED = [
    (26, _FLAT, (add_large_hall, add_house, add_street_wires), 320, 0.3),
    (8, _FLAT, (level, add_large_hall), 300, 0.3),
    (10, _FLAT, (level, add_quarry), 150, 0.3),
    (12, _FLAT, (add_quarry, add_heap, add_terraces), 260, 0.15),
    (14, _FLAT, (add_cliff, add_house), 200, 0.3),
    (16, _FLAT, (add_bridges, add_embankment, add_street_wires), 200, 0.3),
    (16, _FLAT, (add_house, add_house, add_house, add_hills, add_terraces), 240, 0.3),
    (14, _FLAT, (level, add_quarry), 110, 4),
    (6, _FLAT, (add_cliff,), 120, 4),
    (44, _WOODED, (close_canopy, add_undergrowth), 110, 3),
    (16, _WOODED, (add_hills, add_undergrowth), 130, 1.5),
    (24, _WOODED, (add_undergrowth, add_lake, add_lake), 260, 0.4),
    (14, _FLAT, (add_lake, add_house), 220, 0.4),
    (8, _WOODED, (add_cliff, add_undergrowth, add_house), 130, 2),
    (30, _STREETS, _WIRES, 120, 3),
    (10, _STREETS, (normalize_heights, *_WIRES), 160, 1),
    (4, _WOODED, (normalize_heights,), 160, 1),
    (28, _FLAT, (add_factory,), 340, 0.8),
    (10, _STREETS, (add_mansard_hall,) * 3, 150, 1),
    (16, _FLAT, (level, add_hall), 200, 0.4),
    (8, _FLAT, (level, add_large_hall), 280, 0.6),
    (8, _FLAT, (level, add_quarry), 150, 0.6),
    (24, _STREETS, (add_hills, add_terraces, add_hall, *[add_house] * 4), 380, 0.15),
    (16, _WOODED, (add_clearing, add_hills, add_quarry, add_terraces), 380, 0.15),
    (16, _FLAT, (add_bridges, add_embankment, add_embankment, add_hall), 380, 0.15),
    (24, _FLAT, (add_playing_field, add_house, add_hall), 220, 0.4),
    (8, _WOODED, (add_playing_field, add_playing_field), 220, 0.4),
    (10, _FLAT, (add_lake, add_playing_field), 260, 0.4),
    (20, _STREETS, (add_house, normalize_heights, *_WIRES), 130, 3),
    (10, _FLAT, (add_house, normalize_heights), 220, 0.4),
    (8, _FLAT, (level, add_quarry), 170, 0.5),
]


@cache
def read_tile(path: Path) -> tuple[Cloud, float]:
    """The tile and its pulses a square metre."""
    cloud = read_cloud(path)
    cloud = replace(cloud, fields={name: cloud.fields[name] for name in _FIELDS})
    scene, codes = Scene(cloud, np.random.default_rng(0)), cloud.fields["classification"]
    in_town = path.name.startswith(("bl_", "br_", *_TOWNS))
    # If a partial label let any point be a wire, the twigs of bare trees would be taken for wires.
    for partial_label, without_wires in () if in_town else _WITHOUT_WIRES.items():
        rows = np.flatnonzero(codes == partial_label)
        codes[rows[~lie_in_a_line(scene.xyz[rows], 10)]] = without_wires
    # IGN's "other" includes wires and poles, and in any town some wires are labelled vegetation.
    rows = np.flatnonzero((codes == _OTHER) | (codes == _VEGETATION) & in_town)
    rows = rows[scene.xyz[rows, 2] > scene.terrain(scene.xy[rows]) + 4.5]
    codes[rows[(codes[rows] == _OTHER) | lie_in_a_line(scene.xyz[rows])]] = _VEGETATION_OR_OTHER
    return cloud, scene.density


def lie_in_a_line(xyz: np.ndarray, neighbors: int = 6) -> np.ndarray:
    if len(xyz) < neighbors:
        return np.zeros(len(xyz), bool)
    around = xyz[KDTree(xyz).query(xyz, neighbors)[1]]
    around -= around.mean(axis=1, keepdims=True)
    _, second, first = np.linalg.eigvalsh(around.swapaxes(1, 2) @ around).T
    return second < 0.15 * first


def as_it_is(path: Path) -> Cloud:
    cloud, _ = read_tile(path)
    codes = cloud.fields["classification"].copy()
    if path.stem == _RIVER_AS_GROUND:
        codes[codes == _GROUND] = _GROUND_OR_WATER
    return replace(cloud, fields=cloud.fields | {"classification": codes})


def square_of(path: Path, side: float, density: float, rng: np.random.Generator) -> Cloud:
    """A square of the tile, with about that density. A small tile is mirrored at its edges."""
    cloud, own_density = read_tile(path)
    xy = cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)
    extent, parts = xy.max(axis=0), []
    # Around a point, since a tile that is clipped to a lot has empty corners.
    corner = (rng.choice(xy) - side / 2).clip(0, np.maximum(extent - side, 0))
    for place in itertools.product(*(range(int(side // length) + 1) for length in extent)):
        moved = np.where(np.array(place) % 2, extent - xy, xy) + place * extent - corner
        kept = ((moved >= 0) & (moved < side)).all(axis=1)
        kept &= rng.random(len(xy)) < density / own_density
        parts.append(replace(cloud[kept], xyz=np.column_stack([moved[kept], cloud.xyz[kept, 2]])))
    return join_clouds(parts)


def rescanned(path: Path, seed: int, density: float) -> Cloud:
    side = np.ptp(read_tile(path)[0].xyz[:, :2], axis=0).min()
    side = np.clip(side, (0.4 * _PULSES / density) ** 0.5, (3 * _PULSES / density) ** 0.5)
    square = square_of(path, min(side, 400), 6 * density, np.random.default_rng(seed))
    return rescan(square, seed, density)


def rebuilt(path: Path, seed: int) -> Cloud:
    rng, own_density = np.random.default_rng(seed), read_tile(path)[1]
    density = min(own_density, np.exp(rng.uniform(np.log(0.15), np.log(14))))
    square = square_of(path, min((_PULSES / density) ** 0.5, 450), 6 * density, rng)
    return rebuild(square, seed, density)


def staged(path: Path, seed: int, edits: tuple, side: float, sparsest: float) -> Cloud:
    rng, own_density = np.random.default_rng(seed), read_tile(path)[1]
    side *= rng.uniform(0.6, 1.2)
    density = min(
        own_density, np.exp(rng.uniform(np.log(sparsest), np.log(12))), 3 * _PULSES / side**2
    )
    return rebuild(square_of(path, side, 6 * density, rng), seed, density, edits)


def simulated(seed: int) -> Cloud:
    density = np.exp(np.random.default_rng(seed).uniform(np.log(0.3), np.log(6)))
    return simulate_landscape(seed, (1.5 * _PULSES / density) ** 0.5 // 1.2, density)


def training_tiles(data: Path) -> Iterator[tuple[str, Callable[[], Cloud]]]:
    """Each real tile as it is, then sparser, then with new land and objects; then simulations."""
    rng, seeds = np.random.default_rng(0), itertools.count()
    fully_labelled = sorted(data.glob("aerial/train/*.laz"))
    paths = sorted(data.glob("surveys/train/*.laz")) + fully_labelled
    for path in paths:
        yield path.stem, partial(as_it_is, path)
        if "sparse" not in path.stem:
            density = np.exp(rng.uniform(np.log(0.2), np.log(3)))
            yield f"{path.stem}_sparse", partial(rescanned, path, next(seeds), density)
    # Only these have cars, fences and low growth labelled in a town.
    for number, path in enumerate(fully_labelled * 3):
        tile = read_tile(path)[0]
        yield f"{path.stem}_again_{number}", partial(rescan, tile, next(seeds))
    whole = [path for path in paths if path.stem != _RIVER_AS_GROUND]
    for number in range(_REBUILT):
        path = whole[number % len(whole)]
        yield f"{path.stem}_rebuilt_{number}", partial(rebuilt, path, next(seeds))
    for number in range(_SIMULATED):
        yield f"simulated_{number}", partial(simulated, next(seeds))
    for number, (land, *staging) in enumerate(s[1:] for s in _STAGED for _ in range(s[0])):
        suitable = [path for path in whole if any(word in path.stem for word in land)]
        path = suitable[number % len(suitable)]
        yield f"{path.stem}_staged_{number}", partial(staged, path, next(seeds), *staging)
    for number, path in enumerate(fully_labelled * 11):
        yield f"{path.stem}_once_more_{number}", partial(rescan, read_tile(path)[0], next(seeds))


def train(run: Path, tiles: Path, data: Path) -> None:
    settings = read_settings(Path(__file__).with_name("asprs.yaml"))
    settings |= {"train_data": tiles, "val_data": [data / "surveys/val", data / "aerial/val"]}
    if run.exists():
        resume_run(run, {}, None, None)
    else:
        start_run(settings, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the training tiles and the run")
    parser.add_argument("--data", type=Path, required=True, help="with aerial/ and surveys/ in it")
    parser.add_argument("--install", action="store_true", help="make the result the built-in")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    data, tiles, run = arguments.data, arguments.work / "tiles", arguments.work / "run"

    def write(name: str, make: Callable[[], Cloud]) -> None:
        if not (tiles / f"{name}.laz").exists():
            write_cloud(tiles / f"{name}.laz", make())

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(write, *zip(*training_tiles(data), strict=True)))
    read_tile.cache_clear()
    train(run, tiles, data)
    if arguments.install:
        load_checkpoint(run, last=True).without_paths().save(BUILT_IN["asprs"].weights)


if __name__ == "__main__":
    main()
