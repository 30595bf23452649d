"""How benchmarks are tested, and what their tests write."""

import functools
import logging
import zipfile

import numpy as np
import plyfile
import pytest
import torch
from helpers import TINY, as_options, files_in

from kpconv import Cloud, Config, ModelTester, prepare, read_cloud, write_cloud
from kpconv.cli.scripts import score_models, train_benchmark
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.registry import BENCHMARKS
from kpconv.datasets.simulated_layouts import simulated_root
from kpconv.inference.voting import plan_voting
from kpconv.inference.windows import Windows
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.model.original import read_parameters


@pytest.mark.parametrize("shape", ["sphere", "cylinder"])
def test_the_originals_protocol_gives_about_ten_votes_from_the_inner_part(shape):
    plain = {"augment_scale": (1, 1), "augment_noise": 0, "architecture": "unary"}
    config = Config(**plain, crop_shape=shape, crop_radius=3, test_protocol="original")
    cloud = Cloud(np.random.default_rng(0).uniform(0, 6, (2000, 3)))
    cells = subsample_source(Source.of_cloud(cloud), config, labelled=False)[0]
    votes = np.zeros(len(cells))
    for job in Windows(plan_voting(None, config), torch.device("cpu")).jobs("", cells):
        batch, weights, _ = job()
        reach = batch.points[0][:, : 3 if shape == "sphere" else 2].norm(dim=1).numpy()
        assert reach[weights > 0].max() < 2.1001 and reach[weights == 0].min() > 2.0999
        np.add.at(votes, batch.cells.numpy(), weights)
    assert votes.min() >= 7 and votes.mean() == pytest.approx(10, abs=0.7)


def test_new_runs_take_the_protocol_and_explicit_votes_keep_their_meaning(caplog):
    data = {"dataset": "Toronto3D", "train_data": simulated_root("Toronto3D")}
    config, _, loader = prepare(Config(**data, **TINY | {"crop_radius": 9}))
    net = build_network(config)
    with caplog.at_level(logging.INFO):
        assert "about 10 votes from the inner 0.7" in ModelTester(net, config).test(loader).protocol
    assert "14 times the work" in caplog.text
    explicit = ModelTester(net, config).test(loader, 1)
    old = ModelTester(net, config.replace(test_protocol="single")).test(loader)
    assert explicit.protocol == old.protocol and old.protocol.endswith(", 1 vote")
    np.testing.assert_array_equal(explicit.confusion, old.confusion)


def test_stored_runs_keep_their_protocol_and_their_split(real_data, tmp_path):
    reference = real_data / "reference"
    assert load_checkpoint(reference / "release-1/kpconvd").config.test_protocol == "single"
    assert load_checkpoint(reference / "logs/s3dis_rigid").config.test_protocol == "original"
    theirs = (reference / "logs/s3dis_rigid/parameters.txt").read_text()
    (tmp_path / "p.txt").write_text(theirs.replace("S3DIS", "SensatUrban"))
    assert "birmingham_block_4" in read_parameters(tmp_path / "p.txt", 13).held_out
    assert BENCHMARKS["SensatUrban"].recipe["held_out"] == [
        *("birmingham_block_1", "birmingham_block_5", "cambridge_block_7", "cambridge_block_10")
    ]


def sources_of(name, root, split, **changes):
    config = BENCHMARKS[name].propose(Config(train_data=root, **changes))
    return {source.name: source for source in BENCHMARKS[name].sources(config, split)}, config


def test_dales_is_read_from_ply_and_las_and_its_code_7_is_a_pole(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 9, (90, 3))
    codes = np.arange(90, dtype=np.uint8) % 9
    for number in range(12):
        write_cloud(tmp_path / f"train/t{number:02d}.las", Cloud(xyz, {"classification": codes}))
    rows = np.rec.fromarrays([*xyz.T, codes, codes], names="x,y,z,ins_class,sem_class")
    (tmp_path / "test").mkdir()
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "testing")]).write(tmp_path / "test/u.ply")
    assert list(sources_of("DALES", tmp_path, "val")[0]) == ["t01", "t11"]
    for split, count in (("train", 10), (None, 1)):
        sources, config = sources_of("DALES", tmp_path, split)
        counts = subsample_source(next(iter(sources.values())), config, labelled=True)[1]
        assert (len(sources), counts.class_points) == (count, [10] * 8)


def test_pointcepts_folders_give_their_arrays_and_their_classes(tmp_path):
    for area in ("Area_1", "Area_5"):
        (room := tmp_path / area / "office_1").mkdir(parents=True)
        arrays = {name: np.eye(3) for name in ("coord", "color", "normal")}
        arrays |= {"segment": np.array([[-1], [0], [4]]), "instance": np.arange(3)}
        for name, values in arrays.items():
            np.save(room / name, values)
    sources, config = sources_of("Pointcept", tmp_path, "val", held_out="Area_5")
    (cloud,) = sources["Area_5_office_1"].read()
    assert set(cloud.fields) == {"red", "green", "blue", "nx", "ny", "nz", "label", "instance"}
    assert (len(config.classes), cloud.fields["label"].tolist()) == (5, [-1, 0, 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("ScanNet", ["scene0004_00.txt"]),
        ("SensatUrban", ["birmingham_block_2.label"]),
        (
            "SemanticKitti",
            ["sequences/", "sequences/11/", "sequences/11/predictions/"]
            + [f"sequences/11/predictions/00000{n}.label" for n in range(3)],
        ),
    ],
)
def test_a_submission_is_zipped_as_its_server_wants(cli, tmp_path, name, entries):
    settings = {"network": "kpconvd", "epochs": 1, "steps_per_epoch": 1, "val_steps": 1}
    run, out = tmp_path / "run", tmp_path / "test/run"
    cli(run, "--demo", *as_options(settings), program=functools.partial(train_benchmark, name))
    (out / "submission").mkdir(parents=True)
    (out / "submission/stale.label").touch()
    cli(run, "--split", "test", "--votes", 1, "--out", out.parent, program=score_models)
    with zipfile.ZipFile(out / "submission.zip") as archive:
        assert archive.namelist() == entries
        if name == "ScanNet":
            ids = np.array([*range(1, 13), 14, 16, 24, 28, 33, 34, 36, 39])
            codes = read_cloud(out / "predictions/scene0004_00.ply").fields["preds"]
            np.testing.assert_array_equal(np.loadtxt(archive.open(entries[0])), ids[codes])


def test_clouds_are_written_alike_in_any_parts(cli, trained, survey, tmp_path, monkeypatch):
    write_cloud(tmp_path / "c.ply", read_cloud(survey / "val/c.laz"))
    arguments = trained, "--data", tmp_path / "c.ply", "--out"
    cli(*arguments, tmp_path / "whole", program=score_models)
    monkeypatch.setattr("kpconv.io.ply._POINTS_AT_ONCE", 1000)
    cli(*arguments, tmp_path / "parts", program=score_models)
    names = [name for name in files_in(tmp_path / "whole") if name.endswith(".ply")]
    assert len(names) == 2
    for name in names:
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
