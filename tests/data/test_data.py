import dataclasses
import logging

import numpy as np
import pytest
import torch
from helpers import TINY, files_in, prepare_tiny

from kpconv import Cloud, Config, prepare, read_cloud, write_cloud
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.cache import CloudSet, cache_files
from kpconv.data.sampling import make_sampler
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.errors import DataError, SettingsError
from kpconv.features.table import CropView, crop_features
from kpconv.io import disk

CONFIG = Config(**TINY, classes=CLASSES)


def cells_of(cloud, config=CONFIG):
    return subsample_source(Source.of_cloud(cloud), config, labelled=True)[0]


def cloud_set(cloud, config, folder):
    write_cloud(folder / "cloud.ply", cloud)
    return CloudSet([Source.of_file(folder / "cloud.ply")], config)


def with_fields(cloud, **fields):
    return dataclasses.replace(cloud, fields=cloud.fields | fields)


def features_of(cloud, features, augmentation=None):
    config = CONFIG.replace(features=features)
    crop = cells_of(cloud, config).crop(0, cloud.xyz[len(cloud) // 2], config)
    return stack_crops([crop], [augmentation or Augmentation()], config).features.numpy()


@pytest.mark.parametrize(("shape", "axes"), [("cylinder", 2), ("sphere", 3)])
def test_a_crop_holds_exactly_the_cells_within_its_radius(tile, shape, axes):
    config = CONFIG.replace(crop_shape=shape)
    cells = cells_of(tile)
    for centre in tile.xyz[::500]:
        inside = np.linalg.norm((cells.xyz - centre)[:, :axes], axis=1) <= config.crop_radius
        crop = cells.crop(0, centre, config)
        assert sorted(crop.rows) == np.flatnonzero(inside).tolist()
        np.testing.assert_allclose(
            crop.points + crop.centre, cells.xyz[crop.rows], rtol=0, atol=1e-6
        )


def test_chunks_blocks_and_spilling_change_no_crop(tile, monkeypatch):
    config = CONFIG.replace(features="one,returns")
    whole = cells_of(tile, config)
    monkeypatch.setattr("kpconv.data.records.BLOCK_IN_BUCKETS", 2)
    monkeypatch.setattr(disk, "_MOST_BYTES_IN_MEMORY", 1000)
    chunks = Source("chunks", (), lambda: (tile[i : i + 700] for i in range(0, len(tile), 700)))
    parts, _ = subsample_source(chunks, config, labelled=True)

    np.testing.assert_array_equal(parts.xyz[parts.point_cells], whole.xyz[whole.point_cells])
    crops = [cells.crop(0, tile.xyz.mean(axis=0), config) for cells in (whole, parts)]
    for name in ("points", "channels", "labels"):
        np.testing.assert_array_equal(*(getattr(crop, name) for crop in crops))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_the_type_of_the_labels_does_not_matter(tile, dtype):
    retyped = with_fields(tile, classification=tile.fields["classification"].astype(dtype))
    np.testing.assert_array_equal(cells_of(retyped).labels, cells_of(tile).labels)


def test_colour_gives_the_same_features_at_any_depth(tile):
    colors = np.random.default_rng(0).integers(0, 256, (3, len(tile)))
    expected, *others = (
        features_of(with_fields(tile, **dict(zip("rgb", colors * scale, strict=True))), "color")
        for scale in (1, 256, 257, 1 / 255)
    )
    assert 0.9 < expected.max() <= 1
    for other in others:
        np.testing.assert_allclose(other, expected, atol=1e-6)


def test_intensity_gives_the_same_features_at_any_gain(tile):
    brighter = with_fields(tile, intensity=tile.fields["intensity"] * 400.0)
    np.testing.assert_allclose(
        features_of(brighter, "intensity"), features_of(tile, "intensity"), atol=1e-5
    )


def test_normals_stay_normal_to_an_augmented_surface():
    rng = np.random.default_rng(0)
    config = CONFIG.replace(augment_rotation="all", augment_scale=(0.5, 2), augment_noise=0)
    augmentation, tangents = Augmentation.draw(rng, 2, config), rng.normal(size=(2, 3))
    view = CropView(tangents[:1], np.zeros(3), augmentation.matrix, 1)
    (normal,) = crop_features(["normals"], view, np.cross(*tangents)[None])
    np.testing.assert_allclose(augmentation.move(tangents) @ normal, 0, atol=1e-6)
    assert np.linalg.norm(normal) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "features", "error", "message"),
    [
        ({}, "color", DataError, "lacks the fields red, green, blue"),
        ({}, "one,Classification", SettingsError, "holds the labels"),
        (
            {"intensity": np.nan},
            "intensity",
            DataError,
            "'intensity' has .* values that are not finite",
        ),
        ({"classification": 2.5}, "one", DataError, "whole numbers"),
    ],
)
def test_unusable_fields_are_named(tile, change, features, error, message):
    cloud = with_fields(tile, **{name: np.full(len(tile), value) for name, value in change.items()})
    with pytest.raises(error, match=message):
        cells_of(cloud, CONFIG.replace(features=features))


def test_non_finite_coordinates_are_counted(tile):
    tile.xyz[:3, 2] = [-np.inf, np.inf, 3e38]
    with pytest.raises(DataError, match=r"simulated tile: 3 points have a coordinate \(z\)"):
        cells_of(tile)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["balanced", "potentials"])
def test_many_crops_leave_the_cloud_unchanged_and_none_is_empty(sampling, tmp_path):
    cloud = Cloud(np.random.default_rng(0).uniform(0, 30, (40, 3)), {"label": np.full(40, 2)})
    config = CONFIG.replace(sampling=sampling, crop_shape="sphere", crop_radius=1)
    clouds, rng = cloud_set(cloud, config, tmp_path), np.random.default_rng(0)
    sampler, before = make_sampler(clouds, config), clouds[0].xyz.copy()
    for _ in range(100_000 if sampling == "balanced" else 5000):
        crop = sampler.draw(rng)
        sampler.accept(crop)
        assert len(crop) > 0
        crop.points[:] = 0
    np.testing.assert_array_equal(clouds[0].xyz, before)


def test_balancing_finds_a_rare_class_and_potentials_cover_evenly(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, [100, 100, 1], (20_000, 3))
    cloud = Cloud(xyz, {"label": np.where((xyz[:, :2] < 10).all(axis=1), 6, 2)})  # 1 in 100
    shares, visits = {}, {}
    for sampling in ("balanced", "potentials"):
        config = CONFIG.replace(sampling=sampling)
        clouds, rng = cloud_set(cloud, config, tmp_path), np.random.default_rng(0)
        sampler, visits[sampling] = make_sampler(clouds, config), np.zeros(len(clouds[0]))
        for _ in range(200):
            sampler.accept(crop := sampler.draw(rng))
            visits[sampling][crop.rows] += 1
        shares[sampling] = np.average(clouds[0].labels == 2, weights=visits[sampling])
    assert shares["balanced"] > 0.2 > 0.03 > shares["potentials"]
    assert visits["potentials"].min() >= 1


@pytest.mark.parametrize("sampling", ["balanced", "potentials"])
def test_batches_keep_to_the_budget_and_depend_only_on_the_step(survey, sampling):
    config, first, _ = prepare_tiny(survey, sampling=sampling, steps_per_epoch=30)
    batches = list(first.epoch(0))
    resumed = list(prepare_tiny(survey, sampling=sampling, steps_per_epoch=30)[1].epoch(0, skip=27))

    assert max(len(batch.features) for batch in batches) <= config.batch_points
    assert np.mean([len(batch.lengths[0]) for batch in batches]) == pytest.approx(3, abs=0.6)
    assert not torch.equal(batches[0].cells, batches[1].cells)
    for batch, again in zip(batches[27:], resumed, strict=True):
        assert torch.equal(batch.points[0], again.points[0])


def test_turned_grids_leave_the_tables_true(survey):
    config, loader, _ = prepare_tiny(survey, turn_grids=True)
    batch = next(iter(loader))
    gaps = (batch.points[1][batch.upsamples[0][:, 0]] - batch.points[0]).norm(dim=1)
    assert gaps.max() < 2 * config.cell_size * 3**0.5


def test_settings_are_proposed_from_airborne_data(survey, caplog):
    with caplog.at_level(logging.INFO):
        config, training, validation = prepare(Config(train_data=survey / "train"))
    assert config.classes == {
        "unclassified": [1],
        "ground": [2],
        "high_vegetation": [5],
        "building": [6],
    }
    assert config.features == ["one", "returns", "above_terrain"]
    assert (config.crop_shape, config.cell_size, config.crop_radius) == ("cylinder", 0.5, 15)
    assert "cell_size=0.5" in caplog.text
    assert "a strip along one side of each training file" in caplog.text

    kept, held_out = (
        np.vstack([part.xyz for part in loader.sources[0].read()])
        for loader in (training, validation)
    )
    assert len(kept) + len(held_out) == len(read_cloud(survey / "train/a.laz"))
    assert len(held_out) / len(kept) == pytest.approx(0.25, abs=0.01)
    assert (kept.max(axis=0) < held_out.min(axis=0)).any()


def test_a_tall_scene_gets_spheres(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, [8, 8, 12], (60_000, 3))
    xyz[:, 2] = xyz[:, 2].round() * 4
    write_cloud(tmp_path / "tower.ply", Cloud(xyz, {"label": (xyz[:, 0] > 4).astype(int)}))
    assert prepare(Config(train_data=tmp_path, crop_radius=2))[0].crop_shape == "sphere"


def test_given_settings_are_kept_and_a_plain_field_is_standardised(tmp_path):
    write_cloud(tmp_path / "a.laz", simulate_survey(0, density=10))
    given = {"cell_size": 0.4, "crop_radius": 20, "features": ["gps_time"]}
    config, training, _ = prepare(Config(train_data=tmp_path, **given))
    assert config.model_dump(include=set(given)) == given
    assert min(config.neighbor_limits) >= 1
    assert 0.5 < training.clouds[0].channels.std() < 1.5


def test_absent_and_unlisted_classes_are_reported(survey, caplog):
    classes = {"ground": 2, "tree": 5, "roof": 6, "water": 9, "bridge": 17}
    with caplog.at_level(logging.INFO):
        prepare_tiny(survey, classes=classes)
    assert "No training point is of the class: water, bridge." in caplog.text
    cars = sum(
        (read_cloud(file).fields["classification"] == 1).sum() for file in survey.glob("train/*")
    )
    assert f"codes 1 ({cars:,} points)" in caplog.text


def test_a_file_in_both_splits_is_refused(survey, tmp_path):
    (tmp_path / "copy.laz").write_bytes((survey / "train/a.laz").read_bytes())
    for val in (survey / "train/a.laz", tmp_path):
        with pytest.raises(DataError, match="both the validation and the training data"):
            prepare_tiny(survey, val_data=val)


def test_the_cache_is_reused_and_rebuilt_when_it_must_be(tile, tmp_path, monkeypatch):
    monkeypatch.setenv("KPCONV_CACHE", str(tmp_path / "cache"))
    path, reads = tmp_path / "data/tile.laz", []
    write_cloud(path, tile)
    source = Source("tile", (path,), lambda: reads.append(1) or [read_cloud(path)])

    def reads_after_opening(config=CONFIG):
        np.testing.assert_array_equal(
            CloudSet([source], config)[0].xyz, cells_of(read_cloud(path), config).xyz
        )
        return len(reads)

    assert reads_after_opening() == reads_after_opening(CONFIG.replace(width=8)) == 1
    (entry,) = cache_files()
    content = entry.read_bytes()
    for count, damaged in enumerate(
        [content[:-9], content[:99] + b"\xff" * 8 + content[107:], b""], 2
    ):
        entry.write_bytes(damaged)
        assert reads_after_opening() == count
    assert reads_after_opening(CONFIG.replace(cell_size=1)) == 5
    write_cloud(path, tile[:500])
    assert reads_after_opening() == 6
    assert files_in(tmp_path / "data") == ["tile.laz"]


def test_only_training_crops_lose_their_colours(tile, tmp_path):
    white = dict.fromkeys(["red", "green", "blue"], np.full(len(tile), 255, np.uint8))
    write_cloud(tmp_path / "a.ply", Cloud(tile.xyz, tile.fields | white))
    settings = {**TINY, "features": "color", "augment_color_drop": 1}
    _, training, validation = prepare(Config(train_data=tmp_path, **settings))
    assert all((batch.features == 0).all() for batch in training)
    assert all(batch.features.min() > 0.99 for batch in validation)
