"""Scores a delivery's objects: python benchmarks/objects.py outlines trees pits time memory

Each score is given with the supplier's classes and with the built-in model's. `trees` scores on a
test survey, so choose nothing by it: `tree_settings.py` is for that.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import laspy
import numpy as np
import rasterio
import shapely
from command_cases import kpconv
from harness import real_data
from rasterio import features
from scale_cases import peak_of
from scale_cases import write_survey as write_simulated
from scipy import ndimage
from survey_cases import write_survey
from tree_settings import f_score, local_maxima

from kpconv import read_cloud
from kpconv.io.geopackage import read_shapes
from kpconv.products import make_rasters
from kpconv.products.masks import opened, without_small_holes

DATA = real_data() / "data"
_BEST_RADIUS = 2  # metres: that of plain local maxima, by `tree_settings.py`
_FORESTS = "fr_forest_houses us_steep_forest_2 fi_rocky_park"
# `deliver` with no objects, no level lakes and no filled pits.
_WITHOUT = """
from kpconv.cli import main
from kpconv.products import remaking, scene, surfaces, survey
surfaces.without_pits = lambda heights, *_: heights
scene.Scene.find_water = scene.Scene.keep_objects = remaking.write_objects = lambda *_: None
survey.Survey._shores = lambda _: {}
main()
"""


def deliveries(tile: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Where a supplier does not tell plants from the rest, all that rest counts as plants."""
    las = laspy.read(tile)
    las.classification[np.isin(las.classification, (70, 71))] = 5
    las.write(supplied := folder / tile.name)
    for name, path, keep in (("supplied", supplied, "all"), ("model", tile, "none")):
        kpconv("deliver", path, "--out", out := folder / f"{tile.stem}_{name}", "--keep", keep)
        yield name, out


def _truth(name: str) -> shapely.Geometry:
    found = json.loads((DATA / f"objects/canal_town_{name}.geojson").read_text())["features"]
    return shapely.union_all([shapely.geometry.shape(each["geometry"]) for each in found])


def _iou(first: shapely.Geometry, second: shapely.Geometry, area: shapely.Geometry) -> float:
    return (first & second & area).area / ((first | second) & area).area


def _corners(polygons: np.ndarray, area: shapely.Geometry) -> int:
    rings = shapely.get_rings(shapely.simplify(polygons, 1e-6))
    xy = np.vstack([shapely.get_coordinates(ring)[1:] for ring in rings])
    return int(shapely.contains_xy(area, *xy.T).sum())


def outlines(folder: Path) -> None:
    """On a tile that the model was trained on. The blocks are the map's houses and their yards."""
    tile = DATA / "surveys/train/nl_canal_town.laz"
    with laspy.open(tile) as reader:
        box = shapely.box(*reader.header.mins[:2], *reader.header.maxs[:2])
    houses, canals = _truth("buildings"), _truth("water")
    # The map has only the houses between its two canals.
    blocks = max(shapely.get_parts(box - canals), key=lambda land: (land & houses).area)
    blocks &= houses.convex_hull.buffer(2)
    for name, out in deliveries(tile, folder):
        ours, water = (read_shapes(out / "objects.gpkg", n)[0] for n in ("buildings", "water"))
        with rasterio.open(out / f".kpconv/{tile.stem}.tif") as tiff:
            codes = tiff.read(1)
            traced = features.shapes(codes, codes == 6, transform=tiff.transform)
            pixels = np.array([shapely.geometry.shape(shape) for shape, _ in traced])
        # Specks and pinholes would flatter the count.
        pixels = [without_small_holes(shape, 8) for shape in pixels if shape.area >= 5]
        counts = _corners(ours, blocks), _corners(pixels, blocks)
        scores = [_iou(shapely.union_all(each), houses, blocks) for each in (ours, pixels)]
        print(
            f"{name}: buildings' IoU {scores[0]:.3f} (pixels {scores[1]:.3f}), {counts[0]} corners "
            f"for the pixels' {counts[1]} ({counts[0] / counts[1]:.1%}); "
            f"water's IoU {_iou(shapely.union_all(water), canals, box):.3f}"
        )


def trees(folder: Path) -> None:
    """Trees over 15 m, on both sides. The plot is the hull of all its stems, and 1 m around."""
    field = np.loadtxt(
        DATA / "objects/alpine_forest_trees.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2)
    )
    plot, stems = shapely.MultiPoint(field[:, :2]).convex_hull.buffer(1), field[field[:, 2] > 15]
    for name, out in deliveries(DATA / "surveys/test/fr_alpine_forest.laz", folder):
        found = read_shapes(out / "objects.gpkg", "trees")[1]
        with rasterio.open(next(out.glob("chm/*"))) as tiff:
            chm = tiff.read(1)
            peaks = local_maxima(chm, tiff.res[0], _BEST_RADIUS).T
            plain = np.c_[*tiff.xy(*peaks), chm[*peaks]]
        ours = np.c_[found["x"], found["y"], found["height"]]
        for method, tops in (("kpconv", ours), ("local maxima", plain)):
            tops = tops[(tops[:, 2] > 15) & shapely.contains_xy(plot, *tops[:, :2].T)]
            score, pairs = f_score(tops[:, :2], stems[:, :2])
            print(f"{name}, {method}: F {score:.3f}, {pairs} of {len(tops)} tops and {len(stems)}")


def pits(folder: Path) -> None:
    """A canopy pixel is one whose 3 by 3 has a median over 2 m, so a hole to the ground counts."""
    for tile in _FORESTS.split():
        for name, out in deliveries(DATA / f"surveys/val/{tile}.laz", folder):
            cloud = read_cloud(next(out.glob("laz/*")))
            with rasterio.open(next(out.glob("chm/*"))) as tiff:
                after, side = tiff.read(1, masked=True).filled(0), tiff.res[0]
            with mock.patch("kpconv.products.surfaces.without_pits", lambda heights, *_: heights):
                before = np.nan_to_num(make_rasters(cloud, resolution=side).chm)
            shares = []
            for chm in (before, after):
                median = ndimage.median_filter(chm, 3)
                shares.append(np.mean((chm < median - 2)[median > 2]))
            gaps = opened(before < 2, max(round(2 / side), 2))
            print(
                f"{tile}, {name}: pits {shares[0]:.1%} -> {shares[1]:.2%}; "
                f"{np.mean(after[gaps] < 2):.1%} of the gaps of 2 m and more are kept"
            )


def time(folder: Path) -> None:
    """In seconds of the processor."""
    points = write_survey(folder)
    for name, keep in (("model", "none"), ("supplied", "all")):
        seconds = []
        for program in (["-m", "kpconv"], ["-c", _WITHOUT]):
            out, before = folder / f"{name}{program[0]}", sum(os.times()[2:4])
            command = ["deliver", folder / "tiles", "--out", out, "--keep", keep]
            subprocess.run([sys.executable, *program, *command], check=True, capture_output=True)
            seconds.append(sum(os.times()[2:4]) - before)
        print(
            f"{name}, {points:,} points: {seconds[0]:.1f} s, against {seconds[1]:.1f} s without "
            f"objects: {seconds[0] / seconds[1]:.2f} times"
        )


def memory(folder: Path) -> None:
    """With the supplied classes, so that the model's peak does not hide that of the objects."""
    for millions in (5, 50):
        write_simulated(tile := folder / f"{millions}.laz", millions * 1_000_000)
        out = folder / f"{millions}"
        peak = peak_of("deliver", tile, "--out", out, "--keep", "all", cache=folder)
        count = len(read_shapes(out / "objects.gpkg", "trees")[0])
        print(f"{millions} M points, {count:,} trees: {peak:.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (outlines, trees, pits, time, memory)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
