"""From points to cells, in C++ and in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kpconv.geometry import grid_subsample, native, portable

CELL, SIDE, PATCH = 0.25, 16, 0.5


@st.composite
def clouds(draw):
    """Positions on a lattice full of ties, perhaps far away; channels; and labels, some ignored."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.sampled_from([0, 1, 7, 900]))
    size = draw(st.sampled_from([1, 9]))
    xyz = rng.uniform(-size, size, (count, 3)).round(2) + draw(st.sampled_from([0, -70, 6e6]))
    channels = rng.random((count, draw(st.sampled_from([0, 3]))), np.float32)
    return xyz, channels, rng.integers(-1, 3, count).astype(np.int16)


def assert_same(name, *arguments):
    results = [getattr(engine, name)(*arguments) for engine in (native, portable)]
    for ours, twin in zip(*(r if type(r) is tuple else [r] for r in results), strict=True):
        np.testing.assert_array_equal(ours, twin, strict=True)
    return results[0]


@given(clouds())
def test_rows_are_grouped_by_square_in_their_old_order(cloud):
    xyz, channels, labels = cloud
    rows, squares = assert_same("rows_by_square", xyz, [xyz, channels, labels], CELL, SIDE)
    assert rows.shape == (len(xyz), 26 + 4 * channels.shape[1])
    for x, y, start, end in squares:
        inside = (xyz[:, :2] // (CELL * SIDE) == [x, y]).all(axis=1)
        np.testing.assert_array_equal(rows[start:end, :24].copy().view(np.float64), xyz[inside])


@given(clouds(), st.sampled_from([0, 1e6]))
def test_cells_are_those_of_grid_subsampling(cloud, steps):
    xyz, channels, labels = cloud
    means, values, votes, inverse, _ = assert_same(
        "cells_by_square", xyz, channels, labels, CELL, SIDE, steps
    )
    expected = grid_subsample(xyz, CELL, channels, labels, ignore_label=-1)
    assert len(means) == len(expected.points)
    np.testing.assert_allclose(means[inverse], expected.points[expected.inverse], 0, 1e-8)
    np.testing.assert_array_equal(values[inverse], expected.features[expected.inverse])
    np.testing.assert_array_equal(votes[inverse], expected.labels[expected.inverse])


def test_a_box_of_too_many_columns_is_refused():
    xyz, channels = np.array([[0, 0, 0], [2e5, 2e5, 0]]), np.zeros((2, 0), np.float32)
    with pytest.raises(ValueError, match="too far apart"):
        native.cells_by_square(xyz, channels, None, CELL, SIDE, 0)


def test_the_order_of_the_points_changes_no_digit_of_a_cell():
    rng = np.random.default_rng(0)
    xyz, channels = (6e6 + rng.random((5000, 3))).round(3), np.zeros((5000, 0), np.float32)
    first, second = (
        native.cells_by_square(points, channels, None, CELL, SIDE, 1e6)[0]
        for points in (xyz, rng.permutation(xyz))
    )
    np.testing.assert_array_equal(first, second)


@given(clouds().filter(lambda cloud: len(cloud[0])))
def test_a_cell_stands_on_the_lowest_point_of_its_patch(cloud):
    xyz, channels, _, _, buckets = native.cells_by_square(*cloud, CELL, SIDE, 0)
    lows = assert_same("patch_lows", xyz, buckets, PATCH)
    low = buckets[:, :2].min(axis=0)
    raster = np.zeros((*(8 * (buckets[:, :2].max(axis=0) + 1 - low)), 2), np.float32)
    for (x, y), patches in zip(8 * (buckets[:, :2] - low), lows, strict=True):
        raster[x : x + 8, y : y + 8] = patches[..., None]
    *own, heights, floors = assert_same(
        "sample_rasters", xyz, buckets, PATCH, channels, [(raster, 1)], low
    ).T
    patch = xyz[:, :2] // PATCH @ [1, 1j]
    z = xyz[:, 2].astype(np.float32)
    np.testing.assert_array_equal(floors, [z[patch == place].min() for place in patch])
    np.testing.assert_array_equal(heights, z - floors)
    np.testing.assert_array_equal(np.reshape(own, channels.T.shape), channels.T)


def test_a_coordinate_that_no_cell_could_number_is_refused():
    xyz = np.array([[0.0, 0, 0], [1e9, 0, 0]])
    with pytest.raises(ValueError, match="too large"):
        native.rows_by_square(xyz, [xyz], 1e-12, SIDE)
