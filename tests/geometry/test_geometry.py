import logging
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import python
from hypothesis import given
from hypothesis import strategies as st

from kpconv import geometry, read_cloud
from kpconv.geometry import (
    build_pyramid,
    farthest_points,
    grid_subsample,
    kernel_points,
    lengths_from_batch,
    nearest_neighbors,
    radius_neighbors,
)
from kpconv.geometry.extension import extension


def use_engine(name, patch):
    extension.cache_clear()
    if name == "portable":
        patch.setitem(sys.modules, "kpconv.geometry.native", None)
    assert extension().__name__ == f"kpconv.geometry.{name}"


@pytest.fixture(params=["native", "portable"])
def either_engine(request, monkeypatch):
    use_engine(request.param, monkeypatch)
    yield
    extension.cache_clear()


@st.composite
def stacks(draw, items=3):
    """Points with their lengths: scattered, or on a lattice full of ties; perhaps far away."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    lengths = draw(st.lists(st.sampled_from([0, 1, 3, 40, 260]), min_size=items, max_size=items))
    points = rng.uniform(-1, 1, (sum(lengths), 3))
    if draw(st.booleans()):
        points = np.round(points * 4) / 4
    if len(points) and draw(st.booleans()):
        points[-1] += draw(st.sampled_from([1e6, -1e7]))
    return points.astype(draw(st.sampled_from([np.float32, np.float64]))), lengths


def brute_force(queries, query_lengths, supports, support_lengths, radius, width):
    gaps = queries[:, None].astype(float) - supports.astype(float)
    squared = gaps[..., 0] ** 2 + gaps[..., 1] ** 2 + gaps[..., 2] ** 2
    query_items, support_items = (
        np.repeat(range(len(n)), n) for n in (query_lengths, support_lengths)
    )
    near = (squared <= radius**2) & (query_items[:, None] == support_items)
    table = np.full((len(queries), width or near.sum(axis=1).max(initial=0)), len(supports))
    for row in range(len(queries)):
        found = sorted(np.flatnonzero(near[row]), key=lambda j: (squared[row, j], j))[
            : table.shape[1]
        ]
        table[row, : len(found)] = found
    return table


@given(stack=stacks(), cell=st.sampled_from([1e-3, 0.25, 0.7, 50]))
def test_subsampling_matches_brute_force(either_engine, stack, cell):
    points, lengths = stack
    rng = np.random.default_rng(0)
    features, labels = rng.random((len(points), 2)), rng.integers(-1, 3, len(points))
    items = np.repeat(range(3), lengths)
    keys = [(i, *np.floor(p.astype(float) / cell)) for i, p in zip(items, points, strict=True)]
    cells = sorted(set(keys))

    result = grid_subsample(points, cell, features, labels, lengths)

    assert result.inverse.tolist() == [cells.index(key) for key in keys]
    assert result.lengths.tolist() == [sum(key[0] == item for key in cells) for item in range(3)]
    assert result.points.dtype == points.dtype
    for row in range(len(cells)):
        members = result.inverse == row
        np.testing.assert_allclose(
            result.points[row], points[members].astype(float).mean(0), 1e-6, 1e-12
        )
        np.testing.assert_allclose(result.features[row], features[members].mean(0))
        counts = Counter(labels[members])
        assert result.labels[row] == min(counts, key=lambda label: (-counts[label], label))


@given(
    a=stacks(),
    b=stacks(),
    radius=st.sampled_from([0.25, 0.6, 4]),
    limit=st.sampled_from([None, 1, 9]),
)
def test_radius_search_matches_brute_force(either_engine, a, b, radius, limit):
    table = radius_neighbors(a[0], b[0], radius, limit, a[1], b[1])
    assert table.dtype == np.int32
    np.testing.assert_array_equal(table, brute_force(*a, *b, radius, limit))


@given(a=stacks(), b=stacks(), k=st.sampled_from([1, 3, 50]))
def test_nearest_search_matches_brute_force(either_engine, a, b, k):
    table = nearest_neighbors(a[0], b[0], k, a[1], b[1])
    np.testing.assert_array_equal(table, brute_force(*a, *b, np.inf, k))


@given(stack=stacks(), count=st.sampled_from([0, 1, 30, 1000]), in_order=st.booleans())
def test_farthest_points_match_brute_force(either_engine, stack, count, in_order):
    points, lengths = stack
    points = points[points[:, 0].argsort()] if in_order else points
    expected = []
    for first, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        xyz, taken = points[first : first + length].astype(float), [0]
        gaps = xyz[:, None] - xyz
        squared = gaps[..., 0] ** 2 + gaps[..., 1] ** 2 + gaps[..., 2] ** 2
        np.fill_diagonal(squared, -1)
        while len(taken) < min(count, length):
            taken.append(squared[taken].min(axis=0).argmax())
        expected += [first + index for index in taken[: min(count, length)]]
    assert farthest_points(points, count, lengths).tolist() == expected


@given(stack=stacks(), pool_radius=st.sampled_from([2.5, 4]))
def test_pyramid_matches_its_definition(either_engine, stack, pool_radius):
    limits = [7, 9, 11]
    pyramid = build_pyramid(
        stack[0], 0.1, 3, lengths=stack[1], neighbor_limits=limits, pool_radius=pool_radius
    )
    levels = list(zip(pyramid.points, pyramid.lengths, strict=True))
    for level, fine in enumerate(levels):
        cell, limit = 0.1 * 2**level, limits[level]
        np.testing.assert_array_equal(
            pyramid.neighbors[level], brute_force(*fine, *fine, 2.5 * cell, limit)
        )
        for coarse in levels[level + 1 : level + 2]:
            np.testing.assert_array_equal(
                coarse[0], grid_subsample(fine[0], 2 * cell, lengths=fine[1]).points
            )
            np.testing.assert_array_equal(
                pyramid.pools[level], brute_force(*coarse, *fine, pool_radius * cell, limit)
            )
            np.testing.assert_array_equal(
                pyramid.upsamples[level], brute_force(*fine, *coarse, np.inf, 1)
            )


@pytest.mark.slow
def test_threads_and_engines_agree_on_a_large_cloud(monkeypatch):
    points = np.random.default_rng(0).uniform(0, [40, 40, 2], (80_000, 3)).astype(np.float32)

    def tables(threads):
        pyramid = build_pyramid(points, 0.1, 3, threads=threads)
        return [array for part in vars(pyramid).values() for array in part]

    alone, together = tables(1), tables(5)
    use_engine("portable", monkeypatch)
    portable = tables(1)
    extension.cache_clear()
    for expected, *others in zip(alone, together, portable, strict=True):
        for other in others:
            np.testing.assert_array_equal(other, expected)


def test_a_stray_point_changes_nothing_else(either_engine):
    # A dense grid over this box would have 1e22 cells.
    points = np.random.default_rng(0).random((2000, 3))
    with_stray = np.vstack([points, [1e6, 1e6, 1e6]])
    np.testing.assert_array_equal(
        grid_subsample(with_stray, 0.04).points[:-1], grid_subsample(points, 0.04).points
    )
    assert radius_neighbors(with_stray, with_stray, 0.1, 3)[-1].tolist() == [2000, 2001, 2001]


def test_tensors_are_answered_with_tensors():
    points = torch.rand(50, 3, requires_grad=True)
    lengths = lengths_from_batch(torch.tensor([0] * 20 + [2] * 30))
    assert lengths.tolist() == [20, 0, 30]
    result = grid_subsample(points, 0.5, labels=torch.zeros(50, dtype=torch.uint8), lengths=lengths)
    assert (result.points.dtype, result.labels.dtype) == (torch.float32, torch.uint8)
    assert radius_neighbors(points, points, 0.2).dtype == torch.int32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: grid_subsample(p[:, :2], 1), r"points must have shape \(N, 3\)"),
        (lambda p: grid_subsample(p, 0), "cell_size must be positive"),
        (lambda p: grid_subsample(p * np.nan, 1), "4 of 4 points"),
        (lambda p: grid_subsample(p * 1e30, 1), "too large"),
        (lambda p: grid_subsample(p, 1, features=p[:2]), "features must have shape"),
        (lambda p: grid_subsample(p, 1, labels=p[:, 0] / 2), "whole numbers"),
        (lambda p: grid_subsample(p, 1, lengths=[5, -1]), "lengths must be counts"),
        (lambda p: radius_neighbors(p, p, np.inf), "radius must be positive and finite"),
        (lambda p: radius_neighbors(p, p, 1, limit=0), "limit must be at least 1"),
        (lambda p: radius_neighbors(p, p, 1, query_lengths=[2, 2]), "the same items"),
        (lambda p: build_pyramid(p, 1, 3, neighbor_limits=[4, 4]), "each of 3 levels"),
        (lambda p: lengths_from_batch(np.array([1, 0])), "ascending"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((4, 3)))


def test_a_missing_extension_warns_once(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING):
        use_engine("portable", monkeypatch)
        grid_subsample(np.ones((2, 3)), 1)
    extension.cache_clear()
    assert caplog.text.count("C++ extension is not available") == 1


@pytest.mark.parametrize("fixed", ["center", "verticals", "none"])
def test_kernel_points_are_spread_at_the_stated_size(fixed):
    points = kernel_points(15, fixed)
    distances = np.linalg.norm(points, axis=1)
    assert distances[distances > 0.1].mean() == pytest.approx(0.66)
    assert (np.linalg.norm(points[:, None] - points, axis=2) + np.eye(15)).min() > 0.5
    assert fixed == "none" or not points[0].any()
    assert fixed != "verticals" or not points[1:3, :2].any()


def test_kernel_points_have_the_original_arrangement(real_data):
    def gaps(points):
        return np.sort(np.linalg.norm(points[:, None] - points, axis=2).ravel())

    theirs = read_cloud(real_data / "reference/k_015_center_3D.ply").xyz
    np.testing.assert_allclose(gaps(geometry.kernel_points()), gaps(theirs), atol=0.01)


def test_geometry_does_not_import_torch():
    code = "import sys, kpconv.geometry, kpconv.cli; print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"
