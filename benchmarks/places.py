"""How many of 20 mistakes, planted in validation tiles, are among the first 30 places of `test`.

python benchmarks/places.py [SEED...]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from command_cases import kpconv
from harness import real_data

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.io.geopackage import read_points

# The true code and the wrong one. 70 is anything but ground and water.
_KINDS = [(6, 2), (2, 6), (5, 6), (2, 5), (6, 5), (5, 2), (2, 9), (70, 2), (2, 1), (14, 5)]
_MISTAKES, _PLACES, _FEWEST_POINTS = 20, 30, 20
_RADII = 2, 6  # metres


def plant(clouds: dict[str, Cloud], rng: np.random.Generator) -> list[tuple]:
    """Each mistake gives the wrong code to the points of one class in a disc."""
    planted = []
    present = {
        code for cloud in clouds.values() for code in np.unique(cloud.fields["classification"])
    }
    kinds = itertools.cycle(kind for kind in _KINDS if kind[0] in present)
    for right, wrong in itertools.islice(kinds, _MISTAKES):
        while True:
            name = rng.choice(list(clouds))
            xy, codes = clouds[name].xyz[:, :2], clouds[name].fields["classification"]
            if len(own := np.flatnonzero(codes == right)) == 0:
                continue
            middle, radius = xy[rng.choice(own)], rng.uniform(*_RADII)
            rows = own[np.linalg.norm(xy[own] - middle, axis=1) < radius]
            is_apart = all(np.linalg.norm(middle - other[1]) > 2 * _RADII[1] for other in planted)
            if len(rows) >= _FEWEST_POINTS and is_apart:
                codes[rows] = wrong
                planted.append((name, middle, radius, f"{right} as {wrong}"))
                break
    return planted


def count_found(tiles: Path, seed: int) -> str:
    clouds = {path.name: read_cloud(path) for path in sorted(tiles.glob("*.laz"))}
    planted = plant(clouds, np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as name:
        for file, cloud in clouds.items():
            write_cloud(Path(name, "tiles", file), cloud)
        kpconv("test", "asprs", Path(name, "tiles"), "--places", Path(name, "places.gpkg"))
        _, places = read_points(Path(name, "places.gpkg"), "places")
    xy = np.column_stack([places["x"], places["y"]])
    missed = [
        f"{kind} in {file}"
        for file, middle, radius, kind in planted
        if np.linalg.norm(xy[:_PLACES] - middle, axis=1).min() > radius
    ]
    return f"{_MISTAKES - len(missed)} of {_MISTAKES}, among {len(xy):,} places. Missed: {missed}"


if __name__ == "__main__":
    if (data := real_data()) is None:
        sys.exit("KPCONV_TEST_DATA must name the folder of real data.")
    for seed in map(int, sys.argv[1:] or ["0"]):
        for folder in ("aerial/val", "surveys/val"):
            print(f"{folder}, seed {seed}: {count_found(data / 'data' / folder, seed)}", flush=True)
