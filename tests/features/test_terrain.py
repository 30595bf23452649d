"""The height features, and the augmentation that prepares a model for other surveys."""

import numpy as np
import pytest
from helpers import TINY

from kpconv import Cloud, Config
from kpconv.data.augmentation import distort
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulator import CLASSES
from kpconv.features.crop_terrain import height_above_slope, relief

CELL = 0.3


def scene(slope=(0, 0)):
    """Points on a plane with a 6 m house and a 30 cm tuft, and their true heights."""
    xy = np.random.default_rng(0).uniform(-10, 10, (6000, 2))
    heights = 6.0 * (np.abs(xy - 3) < 3).all(axis=1) + 0.3 * (np.abs(xy + 5) < 0.4).all(axis=1)
    return np.column_stack([xy, 100 + heights + xy @ slope]), heights


@pytest.mark.parametrize("slope", [(0, 0), (0.5, -0.3)])
def test_heights_are_true_on_a_hillside(slope):
    points, truth = scene(slope)
    heights = height_above_slope(points, CELL)
    np.testing.assert_allclose(heights, truth, atol=0.03 * 20)  # a slope right to 3%
    narrow, _, wide = relief(points, heights, CELL).T
    np.testing.assert_allclose(wide, truth, atol=0.15)
    np.testing.assert_allclose(narrow[truth == 0.3], 0.3, atol=0.03)
    assert np.median(narrow[truth == 6]) < 0.03


def test_echoes_below_the_ground_move_no_other_point():
    points, _ = scene()
    strays = np.array([[-8, 0, 80.0], [0, -7, 95], [8, -8, 60], [-2, -1, 90]])
    both = np.vstack([points, strays])
    before, after = (relief(p, height_above_slope(p, CELL), CELL) for p in (points, both))
    np.testing.assert_allclose(
        height_above_slope(both, CELL)[:-4], height_above_slope(points, CELL)
    )
    np.testing.assert_allclose(after[:-4], before, atol=0.01)


@pytest.mark.parametrize(
    "points", [[[1, 2, 3]], [[0, 0, 0], [1e5, 1e5, 7]], [[0, 0, 0], [0, 0, 9]]]
)
def test_a_few_points_have_finite_heights(points):
    points = np.array(points, np.float32)
    assert np.isfinite(relief(points, height_above_slope(points, CELL), CELL)).all()


def distorted(tile, **settings):
    config = Config(**TINY, classes=CLASSES, features="one,returns", **settings)
    cells = subsample_source(Source.of_cloud(tile), config, labelled=True)[0]
    crop = cells.crop(0, tile.xyz[tile.fields["return_number"].argmax()], config)
    return cells, crop, [distort(crop, np.random.default_rng(seed), config) for seed in range(100)]


def test_thinning_keeps_each_point_with_its_label(tile):
    cells, crop, crops = distorted(tile, augment_density=0.2)
    shares = np.array([len(thinned) / len(crop) for thinned in crops])
    assert 0.2 <= shares.min() < 0.3 and 30 < (shares == 1).sum() < 70
    for thinned in crops:
        np.testing.assert_array_equal(thinned.labels, cells.labels[thinned.rows])
        np.testing.assert_allclose(thinned.points + thinned.centre, cells.xyz[thinned.rows])


def test_hills_move_points_up_and_down_within_the_slope(tile):
    _, crop, crops = distorted(tile, augment_slope=0.5)
    runs, steepest = np.linalg.norm(crop.points[1:, :2] - crop.points[0, :2], axis=1), []
    for hilly in crops:
        moved = hilly.points - crop.points
        assert not moved[:, :2].any()
        steepest.append((np.abs(moved[1:, 2] - moved[0, 2]) / runs).max())
    assert 0.25 < max(steepest) <= 0.5


def test_return_numbers_are_dropped_from_whole_crops(tile):
    _, crop, crops = distorted(tile, augment_returns_drop=0.3)
    kept = [other.channels for other in crops if other.channels.any()]
    assert 55 < len(kept) < 85
    assert all((channels == crop.channels).all() for channels in kept)


def terrain_heights(xyz):
    config = Config(features="above_terrain", cell_size=CELL)
    return subsample_source(Source.of_cloud(Cloud(xyz)), config, labelled=False)[0].channels


def test_a_gentle_slope_shows_in_the_heights_and_level_water_does_not():
    xy = np.random.default_rng(0).uniform(0, 250, (200_000, 2))
    level, sloping = (terrain_heights(np.c_[xy, slope * xy[:, 0]]) for slope in (0, 0.01))
    assert not level.any()
    assert np.median(sloping[:, -2:], axis=0) == pytest.approx([0.096, 0.384], rel=0.3)


def test_scattered_points_have_finite_heights_above_the_terrain():
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, [300, 300, 1], (9000, 3))
    xyz[::20, 2] -= rng.uniform(5, 100, 450)
    assert np.isfinite(terrain_heights(xyz)).all()
