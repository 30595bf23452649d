"""Class scores beside other outputs."""

import numpy as np
import pytest
import torch
from helpers import CLASS_OPTIONS, SMALL, TINY, assert_matches, prepare_tiny

import kpconv
from kpconv import Config, ModelTester, ModelTrainer, Predictor, read_cloud, write_cloud
from kpconv.datasets.simulator import CLASSES
from kpconv.errors import SettingsError
from kpconv.model.loading import build_network
from kpconv.nn import KPCNN, KPFCNN
from kpconv.nn.plan import Plan
from kpconv.ops import use_backend

HEADS = {"offset": 3, "echoes": 1}


def echoes(outputs, batch):
    errors = outputs["echoes"][:, 0] - batch.fields["number_of_returns"]
    return {"echoes": errors.square().mean(), "offset": (outputs["offset"] - 2).square().mean()}


@pytest.fixture(scope="module")
def run(survey, trained, tmp_path_factory):
    """The trained run, fine-tuned with two more heads."""
    config = kpconv.load_model(trained)[1]
    config = config.replace(batch_fields="number_of_returns", epochs=1, steps_per_epoch=30)
    config, *loaders = kpconv.prepare(config)
    out = tmp_path_factory.mktemp("heads") / "run"
    torch.manual_seed(0)
    net = KPFCNN(config, heads=HEADS)
    ModelTrainer(net, config, trained, True, out=out, extra_loss=echoes).train(*loaders)
    return out


def test_the_classes_are_scored_and_the_other_heads_learn(run, cli, tile):
    assert np.loadtxt(run / "val_IoUs.txt").shape == (len(CLASSES),)
    assert cli("test", run, "--json").json["accuracy"] > 0.85
    outputs, truth = Predictor(run).outputs(tile), tile.fields["number_of_returns"]
    assert list(outputs) == ["logits", "offset", "echoes"]
    assert np.mean((outputs["echoes"][:, 0] - truth) ** 2) < 0.5 * truth.var()
    probabilities = Predictor(run).predict(tile).probabilities
    assert_matches(torch.tensor(outputs["logits"]).softmax(dim=1), probabilities)
    with use_backend("reference"):
        assert_matches(Predictor(run).outputs(tile)["offset"], outputs["offset"], 1e-3)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_the_other_outputs_are_written_as_fields(run, tile, tmp_path, suffix):
    write_cloud(given := tmp_path / f"tile{suffix}", tile)
    out, tile = tmp_path / f"out{suffix}", read_cloud(given)
    # With more votes too, a vector is that of the plain pass.
    Predictor(run).predict_file(given, out, votes=2, extra=["preds", "offset", "echoes"])
    fields, expected = read_cloud(out).fields, Predictor(run).outputs(tile)
    assert np.array_equal(fields["preds"], Predictor(run).predict(tile, votes=2).labels)
    assert_matches(np.column_stack([fields[f"offset_{n}"] for n in range(3)]), expected["offset"])
    assert_matches(fields["echoes"], expected["echoes"][:, 0])
    with pytest.raises(SettingsError, match="logits, offset, echoes or none, not 'ofset'"):
        Predictor(run).predict_file(given, out, extra="ofset")


def test_a_head_with_no_loss_is_refused(cli, survey, tmp_path):
    options = "--set", "heads={offset: 3}", "--out", tmp_path / "run", *CLASS_OPTIONS
    assert "would learn nothing" in cli("train", survey / "train", *options, status=2).err


@pytest.mark.parametrize("task", ["cloud_segmentation", "classification"])
def test_a_plan_gives_every_head(tile, task):
    merged = {"subclasses": {"ground": 2}, "classes": CLASSES, "heads": HEADS, "task": task}
    config = Config(**SMALL | merged | {"cell_size": 0.05 if task == "classification" else 0.5})
    net, batch = build_network(config).eval(), kpconv.make_batch([tile, tile[:500]], config)
    expected, found = net(batch), Plan(net)(batch)
    assert list(found) == ["logits", *HEADS]
    for name, values in expected.items():
        assert_matches(found[name], values)
    assert len(found["offset"]) == (2 if isinstance(net, KPCNN) else len(batch.features))


class Own(KPFCNN):
    def forward(self, batch):
        logits = super().forward(batch)
        return {"doubt": -logits.amax(dim=1), "penalty": logits.mean(), "logits": logits}


def test_a_network_of_ones_own_may_put_its_logits_in_a_dict(survey, tile, tmp_path):
    config, training, validation = prepare_tiny(survey)
    scores = ModelTrainer(net := Own(config), config, out=tmp_path / "run").train(
        training, validation
    )
    assert scores.miou > 0 and ModelTester(net, config).test(validation).miou > 0
    predictor = Predictor(tmp_path / "run", net=Own(config))
    outputs = predictor.outputs(tile)
    assert {name: values.shape[1:] for name, values in outputs.items()} == {
        "doubt": (),
        "logits": (len(CLASSES),),
    }
    assert np.corrcoef(outputs["doubt"], outputs["logits"].max(axis=1))[0, 1] < -0.9
    for cloud in (tile, tile[:0]):
        write_cloud(tmp_path / "tile.laz", cloud)
        predictor.predict_file(tmp_path / "tile.laz", tmp_path / "out.laz", extra="doubt")
        assert_matches(
            read_cloud(tmp_path / "out.laz").fields["doubt"], outputs["doubt"][: len(cloud)], 0.05
        )


@pytest.mark.slow
def test_an_export_keeps_every_head(cli, tile, tmp_path):
    config = Config(**TINY, classes=CLASSES, heads={"features": 2}, neighbor_limits=[20] * 3)
    kpconv.save_model(build_network(config), config, tmp_path / "m.tar")
    cli("export", tmp_path / "m.tar", "--out", tmp_path / "m.onnx")
    expected, found = (Predictor(tmp_path / name).outputs(tile) for name in ("m.tar", "m.onnx"))
    assert list(found) == ["logits", "features"]
    for name, values in expected.items():
        assert_matches(found[name], values)


def test_the_built_in_model_is_fine_tuned_whole_beside_a_new_head(survey, tmp_path):
    def echoes(outputs, batch):
        return (outputs["echoes"][:, 0] - batch.fields["number_of_returns"]).square().mean()

    given = {"train_data": survey / "val", "batch_fields": "number_of_returns", "val_steps": 1}
    given |= {"epochs": 1, "steps_per_epoch": 1}
    config, *loaders = kpconv.prepare(kpconv.finetuning_config("asprs", **given))
    net = KPFCNN(config, heads={"echoes": 1})
    trainer = kpconv.ModelTrainer(net, config, "asprs", True, out=tmp_path / "a", extra_loss=echoes)
    assert trainer.train(*loaders).accuracy > 0.85

    config = config.replace(network="kpconvd_context", remember=0)
    config = config.replace(architecture=kpconv.Config().architecture, width_growth=1.25)
    with pytest.raises(kpconv.KPConvError, match="does not fit this network"):
        kpconv.ModelTrainer(KPFCNN(config), config, "asprs", True, out=tmp_path / "b")
