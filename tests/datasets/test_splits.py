"""No file of a held-out split is ever trained on, however the data is laid out."""

import shutil

import numpy as np
import pytest
import torch
from helpers import TINY

from kpconv import Cloud, Config, Predictor, prepare, read_cloud, write_cloud
from kpconv.data.subsampler import subsample_source
from kpconv.datasets import user
from kpconv.datasets.registry import dataset_for, recipe_settings
from kpconv.datasets.simulated_layouts import simulated_root
from kpconv.errors import DataError, SettingsError
from kpconv.model.loading import build_network, load_checkpoint, save_model

SHAPES = {"task": "classification", "cell_size": 0.2, "width": 16}


def write_shapes(root, layout):
    rng = np.random.default_rng(0)
    for name, stretch in (("chair", 1), ("train", 4)):  # ShapeNet has such a class.
        for split, count in (("train", 4), ("test", 2)):
            for number in range(count):
                folder = root / layout.format(name=name, split=split)
                cloud = Cloud(rng.normal(size=(200, 3)) * [1, 1, stretch])
                write_cloud(folder / f"{name}_{split}_{number}.ply", cloud)


def names(loader):
    return sorted(source.name.rpartition("_")[0] for source in loader.sources)


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}"])
def test_the_folders_of_shapes_are_their_splits(tmp_path, layout):
    write_shapes(tmp_path, layout)
    config, training, validation = prepare(Config(**SHAPES, train_data=tmp_path))
    assert list(config.classes) == ["chair", "train"]
    assert names(training) == ["chair_train"] * 4 + ["train_train"] * 4
    assert names(validation) == ["chair_test"] * 2 + ["train_test"] * 2
    assert validation.clouds.class_points.tolist() == [400, 400]


def test_split_folders_may_be_named_one_by_one(tmp_path):
    write_shapes(tmp_path, "{name}/{split}")
    data = {
        "train_data": sorted(tmp_path.glob("*/train")),
        "val_data": list(tmp_path.glob("*/test")),
    }
    config, _, validation = prepare(Config(**SHAPES, **data))
    assert list(config.classes) == ["chair", "train"]
    assert validation.clouds.class_points.tolist() == [400, 400]


def test_test_shapes_neither_choose_the_weights_nor_are_scored_with_the_rest(cli, tmp_path):
    write_shapes(root := tmp_path / "data", "{name}/{split}")
    short = ["--epochs", 4, "--set", "steps_per_epoch=2", "--set", "val_steps=1"]
    said = cli("train", root, "--recipe", "classification", "--out", tmp_path / "run", *short)
    assert load_checkpoint(tmp_path / "run").describe() == "last checkpoint (epoch 4)"
    assert "(best)" not in said.err
    for data in ([], [root]):
        assert np.sum(cli("test", tmp_path / "run", *data, "--json").json["confusion"]) == 4


def test_the_folders_of_scenes_are_their_splits_too(survey, tile, tmp_path):
    root = shutil.copytree(survey, tmp_path / "data")
    write_cloud(root / "test/d.laz", tile)
    _, training, validation = prepare(Config(**TINY, train_data=root))
    assert [[s.name for s in each.sources] for each in (training, validation)] == [
        ["a", "b"],
        ["c"],
    ]
    assert len(prepare(Config(**TINY, train_data=root, val_folders="none"))[1].sources) == 4


def test_files_of_one_size_are_each_read_once_to_find_copies(tmp_path, monkeypatch):
    files, read = [tmp_path / str(number) for number in range(200)], []
    for file in files:
        file.write_text(f"{file.name:9}")
    monkeypatch.setattr(user, "digest_of", lambda file: read.append(file) or file.read_text())
    user.refuse_shared_files(files[:100], files[100:])
    assert sorted(read) == sorted(files)
    shutil.copy(files[5], files[150])
    with pytest.raises(DataError, match="as its copy"):
        user.refuse_shared_files(files[:100], files[100:])


def benchmark(name, root, **changes):
    config = Config(**recipe_settings(name) | {"train_data": root} | changes)
    config = dataset_for(config).propose(config)
    return config, lambda split: dataset_for(config).sources(config, split)


def labelled(count=50):
    xyz = np.random.default_rng(count).uniform(size=(count, 3))
    return Cloud(xyz, {"class": np.ones(count, np.uint8)})


def test_npm3d_takes_only_its_own_files_in_ten_classes(tmp_path):
    for name in ("Lille1_1", "Lille1_2", "Lille2", "Paris"):
        write_cloud(tmp_path / f"training_10_classes/{name}.ply", labelled())
    for name in ("Lille1", "Lille2", "Paris"):
        write_cloud(tmp_path / f"a/training_50_classes/{name}.ply", labelled())
        write_cloud(tmp_path / f"training_50_classes/{name}.ply", labelled())
    write_cloud(tmp_path / "Lille1.ply", labelled())
    files = [source.files[0] for source in benchmark("NPM3D", tmp_path)[1]("train")]
    assert files == [
        tmp_path / f"training_10_classes/{n}.ply" for n in ("Lille1_1", "Lille2", "Paris")
    ]


def test_the_blocks_that_sensaturban_published_cut_short_are_read(tmp_path, caplog):
    for number in (1, 2):
        write_cloud(file := tmp_path / f"train/cambridge_block_{number}.ply", labelled())
        file.write_bytes(file.read_bytes()[:-60])
    known, other = benchmark("SensatUrban", tmp_path)[1]("train")
    (cloud,) = known.read()
    assert np.array_equal(cloud.xyz, labelled().xyz[:47]) and "47 of its 50" in caplog.text
    with pytest.raises(DataError, match="cut short"):
        list(other.read())


def test_pointcept_splits_go_by_prefix_at_either_depth_with_the_first_label(tmp_path):
    folders = ["train/a", "train_grid1mm/a_0", "val/s/room", "val_grid1mm/b_0", "test_grid1mm/c"]
    for folder in map(tmp_path.joinpath, folders):
        folder.mkdir(parents=True)
        np.save(folder / "coord.npy", labelled().xyz)
        np.save(folder / "segment.npy", np.tile([2, 90, -1], (50, 1)))
    config, sources = benchmark("Pointcept", tmp_path)
    found = {split: [s.name for s in sources(split)] for split in ("train", "val", "test")}
    assert found == {"train": ["a", "a_0"], "val": ["s_room", "b_0"], "test": ["c"]}
    assert len(config.classes) == 3
    assert next(sources("val")[0].read()).fields["label"].tolist() == [2] * 50


@pytest.mark.parametrize(
    ("name", "held_out"),
    [("S3DIS", "all"), ("S3DIS", "Area_5,Aera_1"), ("ModelNet40", "all"), ("DALES", "all")],
)
def test_a_held_out_part_that_does_not_exist_is_named(name, held_out):
    with pytest.raises(SettingsError, match=f"names '{held_out.split(',')[-1]}', which is no part"):
        benchmark(name, simulated_root(name), held_out=held_out)[1]("train")


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_of_modelnet_turns_a_shape_as_its_training_did(tmp_path, version):
    root = simulated_root("ModelNet40")
    config, sources = benchmark("ModelNet40", root, width=16, features="one,normals")
    save_model(build_network(config), config, model := tmp_path / "model.tar")
    if version == 1:
        content = torch.load(model)
        del content["config"]["swap_up"], content["config"]["check_up"]
        content["config"]["up"] = "z"
        torch.save(content | {"format_version": 1}, model)
    source, predictor = sources("val")[0], Predictor(model)
    shape = read_cloud(source.files[0], ["x", "y", "z", "nx", "ny", "nz"])
    cells = subsample_source(source, predictor.config, False)[0]
    np.testing.assert_allclose(np.ptp(cells.xyz, axis=0), np.ptp(shape.xyz, axis=0)[[0, 2, 1]], 0.1)
    swapped = Cloud(
        shape.xyz[:, [0, 2, 1]], shape.fields | {"ny": shape.fields["nz"], "nz": shape.fields["ny"]}
    )
    upright = Predictor(model, settings={"up": "z"}).predict(swapped)
    np.testing.assert_array_equal(predictor.predict(shape).probabilities, upright.probabilities)
