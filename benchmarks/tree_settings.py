"""Chooses the settings that find trees, and the window of the plain local maxima that they face.

It uses no airborne survey with measured trees, so that `objects.py` can score on the only one.
Its plots are those of objects/trees/train, thinned as an aircraft would see them, and simulated
stands of conifers, of broadleaves and of both.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import shapely
from harness import real_data
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from kpconv import Cloud, read_cloud
from kpconv.products import make_rasters
from kpconv.products.trees import TreeSettings, find_trees

FARTHEST_MATCH = 3  # metres
_DENSITIES = 4, 14  # pulses on a square metre
_SIDE = 70  # metres, of a simulated stand


class Plot(NamedTuple):
    name: str
    chm: np.ndarray  # with x along the rows
    corner: np.ndarray  # in pixels
    side: float
    stems: np.ndarray  # (N, 2) of the trees that count
    lowest: float  # the height from which they do
    area: shapely.Polygon


def f_score(tops: np.ndarray, stems: np.ndarray) -> tuple[float, int]:
    """And the number of pairs: the most that can be made, one to one."""
    is_near = cdist(tops, stems) <= FARTHEST_MATCH
    pairs = int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())
    return 2 * pairs / (len(tops) + len(stems)), pairs


def local_maxima(chm: np.ndarray, side: float, radius: float) -> np.ndarray:
    """The (N, 2) pixels that are the highest within that radius."""
    steps = np.arange(-int(radius / side), int(radius / side) + 1) * side
    disc = np.hypot(*np.meshgrid(steps, steps)) <= radius
    heights = np.nan_to_num(chm) + np.random.default_rng(0).uniform(0, 1e-4, chm.shape)  # for ties
    return np.argwhere((heights == ndimage.maximum_filter(heights, footprint=disc)) & (chm > 2))


def _plot(name: str, xyz: np.ndarray, codes: np.ndarray, *truth: object) -> Plot:
    rasters = make_rasters(Cloud(xyz), codes)
    side, left, top = rasters.transform.a, rasters.transform.c, rasters.transform.f
    corner = np.rint([left / side, top / side - len(rasters.chm)])
    return Plot(name, rasters.chm[::-1].T, corner, side, *truth)


def _scanned_plots() -> Iterator[Plot]:
    """A pulse returns the highest point within its footprint, or the ground."""
    for path in sorted((real_data() / "data/objects/trees/train").glob("*.laz")):
        cloud = read_cloud(path)
        xyz, numbers = cloud.xyz, cloud.fields["instance"]
        trees = [xyz[numbers == number] for number in np.unique(numbers[numbers > 0])]
        crowns = np.array([t[t[:, 2] > 0.7 * t[:, 2].max(), :2].mean(axis=0) for t in trees])
        low, high, tops = xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0), xyz[numbers > 0]
        highest = np.zeros(((high - low) // 0.3 + 1).astype(int))
        np.maximum.at(highest, tuple(((tops[:, :2] - low) // 0.3).astype(int).T), tops[:, 2])
        for density in _DENSITIES:
            count = int(density * np.prod(high - low))
            xy = np.random.default_rng(0).uniform(low, high, (count, 2))
            z = highest[*((xy - low) // 0.3).astype(int).T]
            truth = crowns, 8, shapely.box(*low, *high)
            yield _plot(f"{path.stem} {density}", np.c_[xy, z], np.where(z > 0, 5, 2), *truth)


def _simulated_stand(conifers: float, density: float, rng: np.random.Generator) -> Plot:
    """Trees of many ages on a slope. Conifers are ragged cones, and broadleaves have lobes."""
    xy = rng.uniform(0, _SIDE, (int(density * _SIDE**2), 2))
    canopy, stems, heights = np.zeros(len(xy)), np.empty((0, 2)), []
    ground = 0.4 * xy[:, 0]
    for stem, height in zip(rng.uniform(0, _SIDE, (260, 2)), rng.uniform(6, 30, 260), strict=True):
        if (np.hypot(*(stems - stem).T) < 0.06 * (height + np.array(heights))).any():
            continue
        stems, top = np.vstack([stems, stem]), stem + rng.normal(0, 0.03 * height, 2)
        heights.append(height)
        if rng.random() < conifers:
            away, way = np.hypot(*(xy - top).T), np.arctan2(*(xy - top).T)
            radius = (1 + 0.09 * height) * (1 + 0.2 * np.sin(5 * way + 4 * away + height))
            z = np.where(away < radius, height * (1 - 0.5 * (away / radius) ** 1.3), -np.inf)
        else:
            radius, z = 1 + 0.14 * height, np.full(len(xy), -np.inf)
            for offset in [np.zeros(2), *rng.uniform(-0.6, 0.6, (7, 2))]:
                away = np.hypot(*(xy - top - offset * radius).T) / (radius / 2)
                lobe = height - radius * (offset @ offset + 0.5 * away**2 + rng.uniform(0, 0.1))
                z = np.maximum(z, np.where(away < 1, lobe, -np.inf))
        depth = rng.exponential(np.where(rng.random(len(xy)) < 0.2, 5, 0.4))
        canopy = np.maximum(canopy, z - depth + 0.4 * stem[0] - ground)
    is_plant = (canopy > 1) & (rng.random(len(xy)) > 0.07)
    xyz, area = np.c_[xy, ground + canopy * is_plant], shapely.box(6, 6, _SIDE - 6, _SIDE - 6)
    counted = stems[(np.array(heights) > 15) & shapely.contains_xy(area, *stems.T)]
    name = f"{conifers:.0%} conifers {density}"
    return _plot(name, xyz, np.where(is_plant, 5, 2), counted, 15, area)


def _scores(plots: list[Plot], find: Callable[[Plot], np.ndarray]) -> np.ndarray:
    """`find` gives the pixels of the tops."""
    scores = []
    for plot in plots:
        pixels = find(plot)
        tops = (pixels[plot.chm[*pixels.T] > plot.lowest] + plot.corner + 0.5) * plot.side
        scores.append(f_score(tops[shapely.contains_xy(plot.area, *tops.T)], plot.stems)[0])
    return np.array(scores)


def main() -> None:
    rng = np.random.default_rng(0)
    stands = itertools.product((0, 0.6, 1), _DENSITIES)
    plots = [*_scanned_plots(), *(_simulated_stand(*stand, rng) for stand in stands)]
    print("F-scores on:", ", ".join(plot.name for plot in plots))
    for radius in (1, 1.5, 2, 2.5, 3):
        scores = _scores(plots, lambda p, radius=radius: local_maxima(p.chm, p.side, radius))
        print(f"{scores.mean():.3f} local maxima within {radius} m {scores.round(2)}")

    def ours(settings: TreeSettings) -> np.ndarray:
        return _scores(
            plots, lambda p: find_trees(p.chm, p.side, np.zeros(2), 0, settings).top.astype(int)
        )

    grid = itertools.product((0.25, 0.4, 0.6), (1, 1.5, 2), (0, 0.03, 0.06))
    results = {settings: ours(settings) for settings in map(TreeSettings._make, grid)}
    for settings in sorted(results, key=lambda settings: -results[settings].mean())[:8]:
        print(f"{results[settings].mean():.3f} {tuple(settings)} {results[settings].round(2)}")
    print(f"{ours(TreeSettings()).mean():.3f} as shipped: {TreeSettings()}")


if __name__ == "__main__":
    main()
