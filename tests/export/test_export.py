"""Exported models, through the commands."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_matches, batch_of

from kpconv import Config, Predictor, read_cloud
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network, load_checkpoint, network_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(cli, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    cli("export", trained, "--out", folder / "float.onnx")
    cli("export", trained, "--out", folder / "int8.onnx", "--int8")
    return folder


def test_an_export_is_one_standard_file_that_names_no_folder(exported, survey):
    assert sorted(file.name for file in exported.glob("[!.]*")) == ["float.onnx", "int8.onnx"]
    for file in exported.glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
        assert {node.domain for node in onnx.load(file).graph.node} == {""}
        for folder in (survey, sys.prefix):
            assert str(folder).encode() not in file.read_bytes()


@pytest.mark.parametrize("points", [1, 2, None])
def test_it_gives_the_models_own_labels_to_any_number_of_points(exported, trained, tile, points):
    ours, theirs = (Predictor(m).predict(tile[:points]) for m in (trained, exported / "float.onnx"))
    assert_matches(theirs.probabilities, ours.probabilities)


def test_int8_keeps_the_score_and_touches_only_products_with_weights(
    cli, exported, trained, survey
):
    exact, narrow = (
        cli("test", m, survey / "val", "--json").json for m in (trained, exported / "int8.onnx")
    )
    assert narrow["miou"] >= exact["miou"] - 0.01
    graph = onnx.load(exported / "int8.onnx").graph
    stored = {tensor.name for tensor in graph.initializer}
    restored = {
        n.output[0]: n.input[0] in stored for n in graph.node if n.op_type == "DequantizeLinear"
    }
    users = [node for node in graph.node if restored.keys() & set(node.input)]
    assert len(users) > 5
    assert all(node.op_type in ("MatMul", "Gemm") and restored[node.input[1]] for node in users)


def test_a_folder_is_predicted_again_when_the_export_changes(cli, exported, survey, tmp_path):
    command = [tmp_path / "m.onnx", survey / "val", "--out", tmp_path / "out"]
    for name, said in [("float", "1 written"), ("float", "1 already done"), ("int8", "1 written")]:
        shutil.copy(exported / f"{name}.onnx", tmp_path / "m.onnx")
        assert said in cli("predict", *command).out


def test_what_cannot_be_exported_or_read_is_explained(cli, exported, trained, tmp_path):
    out, checkpoint = ["--out", tmp_path / "m.onnx"], load_checkpoint(trained)
    replace(checkpoint, weights=torch.nn.Linear(2, 2).state_dict()).save(tmp_path / "own.tar")
    checkpoint.without_paths().save(tmp_path / "lone.tar")
    (tmp_path / "cut.onnx").write_bytes((exported / "float.onnx").read_bytes()[:999])
    for arguments, message in [
        (["export", tmp_path / "own.tar", *out], "a network of your own"),
        (["export", exported / "float.onnx", *out], "already exported"),
        (["export", tmp_path / "lone.tar", *out, "--int8"], "needs clouds to calibrate on"),
        (["export", trained, "--out", tmp_path / "m.pt"], "ends in .onnx"),
        (["export", trained, "--out", tmp_path / "cut.onnx"], "no record of it"),
        (["test", tmp_path / "cut.onnx"], "is damaged"),
    ]:
        assert message in cli(*arguments, status=2).err
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("command", ["export", "test"])
def test_a_missing_extra_is_named(cli, exported, trained, tmp_path, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    arguments = (
        [trained, "--out", tmp_path / "m.onnx"]
        if command == "export"
        else [exported / "float.onnx"]
    )
    assert "pip install '.[export]'" in cli(command, *arguments, status=2).err


@pytest.mark.parametrize(
    ("task", "architecture"),
    [
        ("classification", "simple_deformable,max_pool,global_average"),
        ("classification", "abstraction,global_abstraction"),
        ("classification", "stem_paper,kpconvx,cell_pool_paper,kpconvx_paper,global_average"),
        ("cloud_segmentation", "abstraction_msg,interpolate,propagation"),
    ],
)
def test_the_other_kinds_of_block_are_exported(cli, tmp_path, task, architecture):
    config = Config(task=task, architecture=architecture, classes=list("abc"), width=16)
    net, rng = build_network(config), np.random.default_rng(0)
    batches = [
        batch_of([rng.random((n, 3)) for n in sizes], config) for sizes in ([200, 1, 90, 50], [1])
    ]
    for _ in range(20):  # so that the norms' statistics make the output depend on the input
        net(batches[0])
    Checkpoint(config, net.state_dict()).save(tmp_path / "m.tar")
    cli("export", tmp_path / "m.tar", "--out", tmp_path / "m.onnx")
    exported = network_for(load_checkpoint(tmp_path / "m.onnx"))
    for batch in batches:
        assert_matches(exported(batch), net.eval()(batch), 1e-3)


def test_the_built_in_model_keeps_its_labels_and_its_score(cli, real_data, tmp_path):
    data = real_data / "data/aerial"
    cli("export", "aerial", "--out", tmp_path / "float.onnx")
    cli("export", "aerial", data / "train", "--out", tmp_path / "int8.onnx", "--int8")
    tile = read_cloud(data / "val/city_4.laz")
    ours, theirs = (Predictor(m).predict(tile).labels for m in ("aerial", tmp_path / "float.onnx"))
    assert (ours == theirs).mean() >= 0.999
    exact, narrow = (
        cli("test", m, data / "val", "--json").json for m in ("aerial", tmp_path / "int8.onnx")
    )
    assert narrow["miou"] >= exact["miou"] - 0.01
