"""The published data sets, through the scripts that people run."""

import functools
import json
import logging
import shutil

import numpy as np
import pytest
import yaml
from helpers import ENCODER, ROOT, TINY, as_options, files_in, python

from kpconv import Cloud, Config, Predictor, read_cloud, write_cloud
from kpconv.cli.scripts import score_models, train_benchmark
from kpconv.datasets.registry import BENCHMARKS
from kpconv.datasets.semantic_kitti import label_map
from kpconv.datasets.simulated_layouts import simulated_root, solid
from kpconv.errors import DataError
from kpconv.model.loading import load_checkpoint
from kpconv.model.original import read_parameters

SMALL = {
    "architecture": TINY["architecture"],
    "epochs": 2,
    "steps_per_epoch": 30,
    "test_protocol": "single",
}
SMALL_CLASSIFIER = SMALL | {"architecture": f"{ENCODER},global_average", "crops_per_batch": 8}


def script(name):
    return functools.partial(train_benchmark, name)


def sources_of(name, root, split, **changes):
    config = BENCHMARKS[name].propose(Config(train_data=root, **changes))
    return BENCHMARKS[name].sources(config, split)


@pytest.fixture(scope="module")
def demo_run(cli, tmp_path_factory):
    @functools.cache
    def train(name):
        run = tmp_path_factory.mktemp(name) / "run"
        settings = SMALL_CLASSIFIER if name == "ModelNet40" else SMALL
        if name == "Oakland":  # Its augmentation is strong, and needs more of a network and a run.
            settings = {"epochs": 2, "steps_per_epoch": 150, "test_protocol": "single"}
        if name in ("DALES", "Pointcept"):  # Their networks pool by cell.
            settings = SMALL | {"architecture": "stem,cell_pool,kpconvd,nearest_upsample,unary"}
            settings |= {
                "neighbor_limits": "12,12",
                "cell_size": 0.05 if name == "Pointcept" else 0.4,
            }
        assert "simulated" in cli(run, "--demo", *as_options(settings), program=script(name)).out
        return run

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "score", "log", "columns"),
    [
        ("S3DIS", "mean_accuracy", "val_IoUs.txt", 13),
        ("Toronto3D", "mean_accuracy", "val_IoUs.txt", 8),
        ("SensatUrban", "mean_accuracy", "vote_IoUs.txt", 13),
        ("DALES", "mean_accuracy", "val_IoUs.txt", 8),
        ("Oakland", "mean_accuracy", "val_IoUs.txt", 5),
        ("Pointcept", "mean_accuracy", "val_IoUs.txt", 5),
        ("SemanticKitti", "accuracy", "subpart_IoUs.txt", 19),
        ("ModelNet40", "accuracy", "vote_confs.txt", 9),
        ("ShapeNetPart", "accuracy", "val_IoUs.txt", 16),
    ],
)
def test_each_task_learns_its_simulated_layout(cli, demo_run, tmp_path, name, score, log, columns):
    scores = cli(demo_run(name), "--out", tmp_path, "--json", program=score_models).json
    commonest = np.sum(scores["confusion"], axis=1).max() / np.sum(scores["confusion"])
    assert scores[score] > (commonest + 0.15 if score == "accuracy" else 0.5)
    assert scores["protocol"].startswith("last checkpoint (epoch 2)")
    assert np.loadtxt(demo_run(name) / log).shape == (2, columns)
    assert files_in(tmp_path / "run/predictions") == files_in(tmp_path / "run/probs") != []


@pytest.mark.slow
def test_our_modelnet_recipe_learns_with_its_own_network_and_votes(cli, tmp_path):
    short = as_options({"epochs": 1, "steps_per_epoch": 60, "crops_per_batch": 8})
    cli(run := tmp_path / "run", "--demo", *short, program=script("ModelNet40_fast"))
    assert load_checkpoint(run).config.architecture[:2] == ["stem", "cell_pool"]
    scores = cli(run, "--out", tmp_path / "test", "--json", program=score_models).json
    assert scores["accuracy"] > 0.8
    assert scores["protocol"].startswith("last checkpoint")
    assert "10 votes" in scores["protocol"]


def test_seeds_are_not_trained_without_the_data_to_score_them_on(cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    for file in simulated_root("Oakland").rglob("*part3_a[nm]*"):
        shutil.copy(file, data)
    said = cli(tmp_path / "runs", "--data", data, "--seeds", 2, program=script("Oakland"), status=2)
    assert "has no test data" in said.err and "--split val" in said.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_missing_data_set_gives_its_layout_and_its_home(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    said = cli(program=script(name), status=2).err
    assert f"{name} was not found in datasets/{name}" in said
    assert BENCHMARKS[name].layout in said
    assert BENCHMARKS[name].home in said
    assert f"Train on {name}" in python(ROOT / f"train_scripts/train_{name}.py", "--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "read"),
    [
        ("NPM3D", "ajaccio_2.txt", np.loadtxt),
        ("SensatUrban", "birmingham_block_2.label", functools.partial(np.fromfile, dtype=np.uint8)),
    ],
)
def test_a_hidden_test_set_gets_submission_files(cli, demo_run, tmp_path, name, file, read):
    said = cli(demo_run(name), "--split", "test", "--out", tmp_path, program=score_models)
    (prediction,) = (tmp_path / "run/predictions").iterdir()
    np.testing.assert_array_equal(
        read(tmp_path / "run/submission" / file), read_cloud(prediction).fields["preds"]
    )
    assert "No labels to score" in said.out


@pytest.mark.slow
def test_kitti_label_files_give_the_reported_iou(cli, demo_run, tmp_path):
    run, root = demo_run("SemanticKitti"), simulated_root("SemanticKitti")
    scores = cli(run, "--out", tmp_path, "--no-ply", "--json", program=score_models).json
    assert files_in(tmp_path / "run") == [
        f"submission/sequences/08/predictions/00000{i}.label" for i in range(3)
    ]
    predicted, truth = (
        np.concatenate(
            [np.fromfile(file, "<u4") & 0xFFFF for file in sorted(folder.rglob("*.label"))]
        )
        for folder in (tmp_path, root / "sequences/08")
    )
    for name, raw in {"road": 40, "building": 50, "car": 10}.items():
        both, either = (predicted == raw) & (truth == raw), (predicted == raw) | (truth == raw)
        assert scores["iou"][name] == pytest.approx(both.sum() / either.sum())
    kept = np.load(run / "val_preds/08_0000000.npy")
    assert (kept.dtype, len(kept)) == (
        np.uint8,
        len(read_cloud(root / "sequences/08/velodyne/000000.bin")),
    )


@pytest.mark.slow
def test_earlier_frames_are_merged_in_the_scans_own_frame(cli, tmp_path):
    source = sources_of("SemanticKitti", simulated_root("SemanticKitti"), "val", frames=3)[2]
    (scan,), earlier = source.read(), list(source.halo())
    assert len(earlier) == 2
    for cloud in earlier:
        np.testing.assert_allclose(cloud.xyz.min(axis=0), scan.xyz.min(axis=0), atol=0.02)
    options = as_options(SMALL | {"frames": 2, "epochs": 1, "steps_per_epoch": 2})
    cli(tmp_path, "--demo", *options, program=script("SemanticKitti"))
    assert len(load_checkpoint(tmp_path).config.classes) == 25
    assert len(np.load(tmp_path / "val_preds/08_0000002.npy")) == len(scan)


@pytest.mark.slow
def test_several_runs_give_a_spread_and_folds_are_pooled(cli, demo_run, tmp_path):
    options = as_options(SMALL | {"held_out": "Area_2", "epochs": 1, "steps_per_epoch": 2})
    cli(tmp_path / "fold", "--demo", *options, program=script("S3DIS"))
    runs, out = [demo_run("S3DIS"), tmp_path / "fold"], ["--out", tmp_path, "--no-ply"]
    result = cli(*runs, "--pool", "--json", *out, program=score_models).json
    assert [run["path"] for run in result["runs"]] == list(map(str, runs))
    assert result["runs"][1]["protocol"].endswith("on S3DIS's Area_2 (1 cloud)")
    mious = [run["miou"] for run in result["runs"]]
    assert result["mean"]["miou"] == pytest.approx(np.mean(mious))
    assert result["deviation"]["miou"] == pytest.approx(np.std(mious, ddof=1))
    assert (
        result["pooled"]["confusion"]
        == np.add(*(run["confusion"] for run in result["runs"])).tolist()
    )
    assert "deviation" in cli(*runs, *out, "--pool", program=score_models).out
    assert "not averaged" in cli(*runs, *out, program=score_models).out
    assert "different parts" in cli(runs[0], runs[0], "--pool", program=score_models, status=2).err


def test_damaged_s3dis_lines_are_repaired_in_memory(tmp_path, caplog):
    file = tmp_path / "Area_5/hall/Annotations/stairs_1.txt"
    file.parent.mkdir(parents=True)
    file.write_bytes(content := b"1.5 2 3.0\x10400 4 5 6\r\n7 8 9 185\x00187 182\r\n")
    with caplog.at_level(logging.WARNING):
        (cloud,) = sources_of("S3DIS", tmp_path, "val")[0].read()
    assert cloud.xyz.tolist() == [[1.5, 2, 3.04], [7, 8, 9]]
    assert (cloud.fields["green"].tolist(), cloud.fields["class"].tolist()) == ([5, 187], [12, 12])
    assert "stairs_1.txt has stray control bytes" in caplog.text
    assert file.read_bytes() == content
    file.write_text("1 2 3 4 5 6\n1 2 3\n")
    with pytest.raises(DataError, match=r"stairs_1\.txt must hold rows of 6 numbers"):
        list(sources_of("S3DIS", tmp_path, "val")[0].read())


@pytest.mark.slow
def test_a_folder_for_each_class_trains_a_classifier(cli, tmp_path):
    rng = np.random.default_rng(0)

    def shape(kind):
        return Cloud(solid(kind, 400, rng)[:, :3] * rng.uniform(1, 50) + rng.uniform(0, 1e4, 3))

    for kind in ("ball", "box", "pole"):
        for number in range(10):
            write_cloud(tmp_path / f"shapes/{kind}/{number}.ply", shape(kind))
    options = [
        "--recipe",
        "classification",
        *as_options(SMALL_CLASSIFIER | {"width": 16, "epochs": 3}),
    ]
    said = cli("train", tmp_path / "shapes", "--out", tmp_path / "run", *options).err
    assert "Training on 24 shapes: ball 33.3%" in said and "6 held-out shapes" in said
    scores = cli("test", tmp_path / "run", "--json").json
    assert (list(scores["iou"]), np.sum(scores["confusion"])) == (["ball", "box", "pole"], 6)
    assert scores["accuracy"] > 0.8
    assert set(Predictor(tmp_path / "run").predict(shape("pole")).labels) == {2}


@pytest.mark.parametrize(
    ("frames", "file"), [(1, "semantic-kitti.yaml"), (2, "semantic-kitti-all.yaml")]
)
def test_the_built_in_kitti_classes_are_the_data_sets_own(real_data, tmp_path, frames, file):
    root = real_data / "data/SemanticKitti"
    built_in, theirs = label_map(tmp_path, frames), yaml.safe_load((root / file).read_bytes())
    assert {raw: built_in.from_raw[raw] for raw in theirs["learning_map"]} == theirs["learning_map"]
    assert dict(enumerate(built_in.to_raw)) == theirs["learning_map_inv"]
    assert label_map(root, frames).classes == built_in.classes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "accuracy", "tolerance"),
    [("s3dis_rigid", 0.731, 0.03), ("s3dis_deformable", 0.635, 0.05)],
)
def test_the_originals_runs_reach_their_own_accuracy(real_data, tmp_path, run, accuracy, tolerance):
    arguments = [real_data / "reference/logs" / run, "--data", real_data / "data/S3DIS", "--json"]
    said = python(ROOT / "test_scripts/test_models.py", *arguments, cwd=tmp_path)
    assert json.loads(said.stdout)["accuracy"] == pytest.approx(accuracy, abs=tolerance)
    prediction = tmp_path / "results/test" / run / "predictions/Area_5.ply"
    assert "ceiling" in python(ROOT / "utils/inspect_ply.py", prediction).stdout


def test_the_originals_runs_predict_and_fine_tune(cli, real_data, survey, tmp_path):
    logs = real_data / "reference/logs"
    shutil.copytree(logs / "modelnet40", tmp_path / "published", copy_function=shutil.copyfile)
    (tmp_path / "published/checkpoints").chmod(0o755)
    (tmp_path / "published/checkpoints/current_chkp.tar").rename(
        tmp_path / "published/checkpoints/chkp_0500.tar"
    )
    cli(
        "predict",
        tmp_path / "published",
        real_data / "data/shapes/modelnet/chair_0001.ply",
        "--out",
        tmp_path / "chair.ply",
    )
    assert len(set(read_cloud(tmp_path / "chair.ply").fields["preds"])) == 1

    options = as_options({"epochs": 1, "steps_per_epoch": 2, "val_steps": 1})
    said = cli(
        "train",
        survey / "train",
        "--finetune",
        logs / "s3dis_rigid",
        "--out",
        tmp_path / "run",
        *options,
    )
    assert "3 new (blocks.0.conv.weights, head.2.weight, head.2.bias)" in said.err


def test_other_peoples_parameter_files_are_understood(real_data):
    logs = real_data / "reference/logs"
    s3dis = read_parameters(logs / "public_s3dis/parameters.txt", classes=13)
    assert (s3dis.crop_radius, s3dis.deform_radius, next(iter(s3dis.classes))) == (
        1.5,
        6,
        "ceiling",
    )
    own = read_parameters(logs / "public_npm3d/parameters.txt", classes=11)
    assert (own.kernel_size, own.conv_radius, own.features) == (19, 2, ["one"])
    assert list(own.classes.values()) == [[code] for code in range(1, 12)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["S3DIS", "SemanticKitti"])
def test_the_published_recipes_learn_the_real_samples(cli, real_data, tmp_path, name):
    short = {"width": 16, "crops_per_batch": 2, "epochs": 1, "steps_per_epoch": 50, "val_steps": 1}
    cli(tmp_path, "--data", real_data / "data" / name, *as_options(short), program=script(name))
    losses = np.loadtxt(tmp_path / "training.txt", skiprows=1)[:, 2]
    assert losses[-10:].mean() < 0.75 * losses[:10].mean()
