"""The heights above two filters' ground, and the densities and gaps."""

import numpy as np
import pytest

from kpconv import Cloud, Config
from kpconv.data import records
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulator import simulate_landscape
from kpconv.features.table import with_channels

SMRF, CONNECTED, BASIN, DENSITIES, GAPS = 0, 1, 2, slice(3, 6), slice(6, 8)


def channels_of(xyz, features="ground_and_gaps"):
    config = Config(features=features, cell_size=0.3)
    cells, _ = subsample_source(Source.of_cloud(Cloud(xyz)), config, labelled=False)
    return cells.channels[cells.point_cells]


def plane(side, density=2.0):
    xy = np.random.default_rng(0).uniform(0, side, (round(side * side * density), 2))
    return np.column_stack([xy, np.full(len(xy), 100.0)])


def within(xyz, centre, half_sides):
    return (np.abs(xyz[:, :2] - centre) < half_sides).all(axis=1)


def test_the_ground_is_interpolated_under_a_house_on_a_hillside():
    xyz = plane(120)
    xyz[:, 2] += 0.2 * xyz[:, 0]
    terrain, on_roof = xyz[:, 2].copy(), within(xyz, 60, 8)
    xyz[on_roof, 2] = 120
    errors = channels_of(xyz)[:, [SMRF, CONNECTED]] - (xyz[:, 2] - terrain)[:, None]
    assert np.quantile(np.abs(errors[~on_roof]), 0.99) < 0.2
    assert np.abs(errors[on_roof]).max() < 0.2 * 6  # Ground up to 6 m away may be on one side only.


def test_a_bridge_is_connected_to_the_ground_and_smrf_removes_it():
    xyz = plane(160)
    in_valley, on_road = np.abs(xyz[:, 0] - 80) < 20, np.abs(xyz[:, 1] - 80) < 5
    xyz[in_valley & ~on_road, 2] -= 6
    on_deck = channels_of(xyz)[within(xyz, 80, [12, 4])]
    assert np.median(on_deck[:, [SMRF, CONNECTED, BASIN]], axis=0) == pytest.approx(
        [6, 0, 6], abs=1.5
    )


def test_a_lake_is_thin_and_a_gap_and_the_edge_of_the_survey_is_not():
    xyz = plane(240, density=4)
    xyz = xyz[~within(xyz, 120, 40) | (np.arange(len(xyz)) % 50 == 0)]
    channels = channels_of(xyz)
    lake, edge = channels[within(xyz, 120, 8)], channels[~within(xyz, 120, 116)]
    assert lake[:, DENSITIES].mean(axis=0).max() < 0.15 and lake[:, GAPS].min() > 0.9
    assert np.abs(edge[:, 4:6] - 1).max() < 0.25 and not edge[:, GAPS].any()


@pytest.mark.parametrize("density", [1, 20])
def test_densities_are_relative(density):
    densities = channels_of(plane(80, density))[:, DENSITIES]
    assert np.median(densities, axis=0) == pytest.approx(1, abs=0.15)


def test_the_size_of_the_blocks_changes_no_digit(monkeypatch):
    xyz = simulate_landscape(3, 620, 0.5).xyz
    usual = channels_of(xyz)
    monkeypatch.setattr(records, "BLOCK_IN_BUCKETS", 19)
    np.testing.assert_array_equal(channels_of(xyz), usual)


@pytest.mark.parametrize("points", [1, 3, 9000])
def test_scattered_points_have_finite_values(points):
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, [300, 300, 1], (points, 3))
    xyz[::20, 2] -= rng.uniform(5, 100, len(xyz[::20]))
    assert np.isfinite(channels_of(xyz)).all()


@pytest.mark.parametrize("order", [1, -1])
def test_each_feature_of_the_world_keeps_its_channels_beside_another(order):
    xyz = simulate_landscape(0, 60, 1).xyz
    names = ["above_terrain", "z", "ground_and_gaps"][::order]
    together = channels_of(xyz, names)
    for feature, own in with_channels(names):
        np.testing.assert_array_equal(together[:, own], channels_of(xyz, feature.name))
