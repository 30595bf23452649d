"""Times delivering again, after an edit of 50 points in one of 25 tiles."""

import os
import shutil
import tempfile
from pathlib import Path

import laspy
import numpy as np
from command_cases import kpconv
from survey_cases import write_survey

from kpconv import read_cloud

_EDITED, _ROUNDS = 50, 3


def timed(*command: object) -> np.ndarray:
    """The seconds of the cores, and of the clock."""
    before = np.array(os.times())
    kpconv(*command)
    *_, user, system, clock = os.times() - before
    return np.array([user + system, clock])


def edit(laz: Path, is_scattered: bool, rng: np.random.Generator) -> None:
    """Some of the ground becomes building: in one place, or all over the tile."""
    las = laspy.read(laz)
    codes = np.array(las.classification)
    ground = rng.permutation(np.flatnonzero(codes == 2))
    if not is_scattered:
        ground = ground[np.linalg.norm(las.xyz[ground] - las.xyz[ground[0]], axis=1).argsort()]
    codes[ground[:_EDITED]] = 6
    las.classification = codes
    las.write(laz)


def is_same(ours: Path, theirs: Path) -> bool:
    if ours.suffix == ".tif":
        return ours.read_bytes() == theirs.read_bytes()
    first, second = (read_cloud(path).fields for path in (ours, theirs))
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name], equal_nan=True) for name in first
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        points, out, fresh = write_survey(folder), folder / "out", folder / "fresh"
        command = "deliver", folder / "tiles", "--out", out
        first = timed(*command)
        print(f"{points:,} points, first: {first[0]:.1f} s of the cores, {first[1]:.1f} s in all")
        for is_scattered in (False, True):
            for tile in rng.choice(sorted((out / "laz").iterdir()), _ROUNDS, replace=False):
                edit(tile, is_scattered, rng)
                cores, clock = (again := timed(*command)) / first
                how = "all over" if is_scattered else "in one place of"
                shares = f"{again[0]:.1f} s ({cores:.1%}), {again[1]:.1f} s ({clock:.1%})"
                print(f"{how} {tile.name}: {shares}", flush=True)
        shutil.copytree(out / "laz", folder / "corrected")
        kpconv("deliver", folder / "corrected", "--out", fresh, "--keep", "all")
        files = list(fresh.glob("[!.]*/*"))
        same = sum(is_same(file, out / file.relative_to(fresh)) for file in files)
        print(f"{same} of {len(files)} files equal those of a fresh --keep all")


if __name__ == "__main__":
    main()
