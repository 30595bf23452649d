"""Makes the tiles of a recipe, and writes them on all cores."""

import multiprocessing
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from kpconv.cloud import Cloud
from kpconv.datasets.simulator import rebuild, simulate_survey
from kpconv.datasets.simulator.real_tiles import RealTile, read_real_tile
from kpconv.datasets.simulator.recipe import EDITS, SIMULATED, Kind, Recipe
from kpconv.errors import DataError
from kpconv.io.formats import write_cloud
from kpconv.runtime import available_cores

_WIDEST = 450  # metres
# Real seas all lie near zero, so a model would learn where they fall in its cells.
_HIGHEST_LIFT = 10  # metres
_SPARE_PULSES = 6  # A square keeps this many times too many, for a sensor's pattern to pick from.
_TILES_PER_JOB = 16  # A job reads its real tile once; smaller jobs share the cores more evenly.


@dataclass(frozen=True)
class PlannedTile:
    name: str  # It gives the seed, so other tiles stay the same when a recipe's count changes.
    source: Path | None  # None for simulated land
    kind: Kind | None  # None for a real tile as it is


def plan_tiles(recipe: Recipe, data: Path) -> list[PlannedTile]:
    """Every tile of the recipe, given the folder that its sources are in."""
    paths = [path for pattern in recipe.sources for path in sorted(data.glob(pattern))]
    planned = [PlannedTile(path.stem, path, None) for path in paths]
    for name, kind in recipe.kinds.items():
        if kind.land == SIMULATED:
            planned += [PlannedTile(f"{name}_{n}", None, kind) for n in range(kind.count)]
            continue
        land = [path for path in paths if _matches(path, recipe.lands[kind.land])]
        if not land:
            raise DataError(f"{data} has no tile of the land {kind.land} in {recipe.sources}.")
        order = np.random.default_rng(_seed(name)).permutation(len(land))
        for number in range(kind.count):
            path = land[order[number % len(land)]]
            planned.append(PlannedTile(f"{name}_{number}_{path.stem}", path, kind))
    return planned


def write_tiles(recipe: Recipe, data: Path, folder: Path, workers: int | None = None) -> list[Path]:
    """Write the tiles that `folder` still lacks, and return the paths of all of them.

    The workers are new processes, so a script must call this under `if __name__ == "__main__"`.
    """
    planned = plan_tiles(recipe, data)
    jobs = _jobs(tile for tile in planned if not _path(folder, tile).exists())
    context = multiprocessing.get_context("spawn")  # A fork would hang in the LAZ reader's threads.
    with ProcessPoolExecutor(workers or available_cores(), context) as pool:
        for future in [pool.submit(_write_job, recipe, job, folder) for job in jobs]:
            future.result()
    return [_path(folder, tile) for tile in planned]


def read_source(recipe: Recipe, path: Path) -> RealTile:
    return read_real_tile(path, _matches(path, recipe.towns), recipe.rivers.get(path.stem))


def make_tile(recipe: Recipe, tile: PlannedTile, real: RealTile | None) -> Cloud:
    """Make one tile. `real` is its source, from `read_source`."""
    kind, seed = tile.kind, _seed(tile.name)
    if kind is None:
        assert real is not None
        return real.cloud
    rng = np.random.default_rng([seed, 1])  # `rebuild` draws from the seed itself.
    land, density = _draw_land(kind, real, recipe.pulses, rng)
    edits = None if kind.edits is None else [EDITS[name] for name in kind.edits]
    strays = [name for name, chance in recipe.stray_faults.items() if rng.random() < chance]
    faults = [EDITS[name] for name in dict.fromkeys(kind.faults + strays)]
    land = replace(land, xyz=land.xyz + np.array([0, 0, rng.uniform(0, _HIGHEST_LIFT)]))
    return rebuild(land, seed, density, edits, faults)


def _draw_land(
    kind: Kind, real: RealTile | None, pulses: int, rng: np.random.Generator
) -> tuple[Cloud, float]:
    """The land to edit, and the density to scan it at."""
    if real is not None and kind.side == "whole":
        return real.cloud, np.inf
    density = float(np.exp(rng.uniform(*np.log(kind.density))))
    density = min(density, real.density) if real else density
    if isinstance(kind.side, float):
        side = kind.side * rng.uniform(0.6, 1.2)
        density = min(density, 3 * pulses / side**2)
    else:
        side = min((pulses / density) ** 0.5, _WIDEST)
    if real is None:
        return simulate_survey(int(rng.integers(1 << 31)), side, density), density
    return real.square(side, _SPARE_PULSES * density, rng), density


def _jobs(tiles: Iterable[PlannedTile]) -> list[list[PlannedTile]]:
    """Tiles of one source together. The largest sources come first, as they take longest."""
    by_source: dict[Path | None, list[PlannedTile]] = {}
    for tile in tiles:
        by_source.setdefault(tile.source, []).append(tile)
    sources = sorted(by_source, key=lambda path: -path.stat().st_size if path else 0)
    jobs = []
    for source in sources:
        count = -(-len(by_source[source]) // _TILES_PER_JOB)
        jobs += [by_source[source][first::count] for first in range(count)]
    return jobs


def _write_job(recipe: Recipe, tiles: Sequence[PlannedTile], folder: Path) -> None:
    source = tiles[0].source
    with threadpool_limits(1):
        real = None if source is None else read_source(recipe, source)
        for tile in tiles:
            try:
                write_cloud(_path(folder, tile), make_tile(recipe, tile, real))
            except Exception as error:
                error.add_note(f"This happened in the tile {tile.name}.")
                raise


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path.stem, pattern) for pattern in patterns)


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())


def _path(folder: Path, tile: PlannedTile) -> Path:
    return folder / f"{tile.name}.laz"
