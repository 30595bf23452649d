"""Crops that are cut into lines, and crops that are mixed."""

import numpy as np
import pytest

from kpconv import Cloud, Config, prepare
from kpconv.data.augmentation import distort
from kpconv.data.crops import Crop
from kpconv.errors import SettingsError

SETTINGS = Config(classes=list("abcd"), features=["one", "intensity"], cell_size=0.4, crop_radius=8)


def wall(labels, side=30):
    """Cells in the plane y = 0, in upright stripes. A cell's one channel repeats its label."""
    x, z = 0.4 * np.indices((side, side)).reshape(2, -1)
    labels = np.repeat(labels, len(x) // len(labels))
    points, channels = np.column_stack([x, 0 * x, z]), labels[:, None].astype(np.float32)
    return Crop(0, np.arange(len(x)), np.zeros(3), points, channels, labels, np.ones(len(x)), None)


def test_by_default_a_crop_is_kept_and_no_random_number_is_spent():
    """Stored runs resume exactly only if the numbers that follow are the same."""
    crop, rng = wall([0, 1]), np.random.default_rng(0)
    assert distort(crop, rng, SETTINGS) is crop
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("seed", range(5))
def test_a_wall_becomes_level_lines_with_gaps(seed):
    crop = wall([0, 1])
    lines = distort(crop, np.random.default_rng(seed), SETTINGS.replace(augment_lines=1))
    assert 0.2 < len(lines) / len(crop) < 0.75
    np.testing.assert_array_equal(lines.labels, crop.labels[lines.rows])
    assert (np.abs(lines.points - crop.points[lines.rows]) <= [0, 0, 0.2]).all()
    gaps = np.diff(lines.points[lines.points[:, 0] == 0, 2])
    assert 0.6 <= gaps[0] <= 1.6
    np.testing.assert_allclose(gaps, gaps[0])


def test_a_crop_of_a_few_cells_is_not_cut():
    crop = wall([0], side=4)
    assert distort(crop, np.random.default_rng(0), SETTINGS.replace(augment_lines=1)) is crop


@pytest.mark.parametrize(("own", "kept"), [([0, 1, 2], 2), ([0, 1], 2), ([0], 1)])
def test_a_mixed_crop_gains_a_class_and_its_cells_keep_their_features(own, kept):
    settings = SETTINGS.replace(augment_mix=1)
    mixed = distort(wall(own), np.random.default_rng(0), settings, lambda rng: wall([3]))
    assert len(set(mixed.labels) - {3}) == kept
    np.testing.assert_array_equal(mixed.channels[:, 0], mixed.labels)
    shifts = mixed.points[mixed.labels == 3] - wall([3]).points
    np.testing.assert_allclose(shifts - shifts[0], 0, atol=1e-9)
    assert 0 < np.abs(shifts[0]).max() <= 4


def test_shapes_are_not_mixed():
    with pytest.raises(SettingsError, match="augment_mix is for scenes"):
        Config(task="classification", augment_mix=0.5)


def scene():
    xyz = np.random.default_rng(0).uniform(0, [40, 40, 3], (5000, 3))
    return [Cloud(xyz, {"label": xyz[:, 2].astype(int), "intensity": xyz[:, 0]})]


@pytest.mark.parametrize("network", ["kpconvd_local", "kpconvd_context"])
@pytest.mark.parametrize("sampling", ["balanced", "potentials"])
def test_mixed_epochs_repeat_exactly(network, sampling):
    given = Config(cell_size=1, crop_radius=6, network=network, sampling=sampling)

    def points(**settings):
        loader = prepare(given.replace(steps_per_epoch=3, **settings), scene())[1]
        return np.concatenate([batch.points[0] for batch in loader])

    mixed = points(augment_mix=1, augment_lines=0.5)
    np.testing.assert_array_equal(mixed, points(augment_mix=1, augment_lines=0.5))
    assert len(mixed) != len(points())


def test_a_field_that_a_transform_adds_cannot_be_mixed():
    def with_weight(crop, rng):
        return Cloud(crop.xyz, crop.fields | {"weight": np.ones(len(crop))})

    given = Config(cell_size=1, crop_radius=6, augment_mix=1)
    with pytest.raises(SettingsError, match="augment_mix=0"):
        next(iter(prepare(given, scene(), transform=with_weight)[1]))
