"""A researcher's own network, loss and loader are used as they are, or refused."""

import shutil

import numpy as np
import pytest
import torch
from helpers import batch_of, prepare_tiny
from torch import nn

from kpconv import Config, ModelTester, ModelTrainer, Predictor, save_model, write_cloud
from kpconv.errors import ModelError, SettingsError
from kpconv.model.loading import load_checkpoint
from kpconv.nn import KPFCNN
from kpconv.report.curves import read_history


class Reversed(KPFCNN):
    def forward(self, batch):
        return -super().forward(batch)


def with_another_head(config):
    net = KPFCNN(config)
    net.head[1] = nn.Tanh()
    return net


@pytest.fixture(scope="module")
def prepared(survey):
    return prepare_tiny(survey)


@pytest.mark.parametrize(
    ("build", "words"), [(Reversed, "Reversed"), (with_another_head, "layers")]
)
def test_a_changed_network_never_loads_as_the_stock_one(
    cli, prepared, survey, tile, tmp_path, build, words
):
    config, training, validation = prepared
    ModelTrainer(net := build(config), config, out=tmp_path / "run").train(training, validation)
    save_model(net, config, tmp_path / "mine.tar")
    for model in (tmp_path / "run", tmp_path / "mine.tar"):
        said = cli("predict", model, survey / "val/c.laz", "--out", tmp_path / "c.laz", status=2)
        assert words in said.err
        with pytest.raises(ModelError, match=words):
            Predictor(model, net=KPFCNN(config))
    assert words in cli("train", "--resume", tmp_path / "run", "--epochs", 2, status=2).err
    first, second = (Predictor(tmp_path / "run", net=n).predict(tile) for n in (net, build(config)))
    assert np.array_equal(first.labels, second.labels)


class Constant(KPFCNN):
    def loss(self, outputs, labels):
        assert labels.shape == outputs.shape[:1]
        return 0 * outputs.sum() + 7


def test_a_networks_own_loss_is_the_one_that_trains(prepared, tmp_path):
    config, training, validation = prepared
    ModelTrainer(Constant(config), config, out=tmp_path / "run").train(training, validation)
    longer = config.replace(epochs=2)
    ModelTrainer(Constant(config), longer, tmp_path / "run").train(training, validation)
    assert np.loadtxt(tmp_path / "run/training.txt", skiprows=1)[:, 2].tolist() == [7] * 8


def test_a_wrapped_loader_is_refused_and_not_gone_round(prepared, tmp_path):
    config, training, validation = prepared

    class Wrapped:
        def __getattr__(self, name):
            return getattr(training, name)

        def __iter__(self):
            return iter(training)

    with pytest.raises(SettingsError, match="its own __iter__"):
        ModelTrainer(KPFCNN(config), config, out=tmp_path / "run").train(Wrapped(), validation)
    with pytest.raises(SettingsError, match="its own __iter__"):
        ModelTester(KPFCNN(config), config).test(Wrapped())
    assert not (tmp_path / "run").exists()


def test_a_pyramid_of_the_wrong_kind_is_an_error(tile):
    common = {"classes": ["a", "b"], "cell_size": 0.5}
    balls = batch_of([tile.xyz - tile.xyz[0]], Config(**common, network="kpconv"))
    net = KPFCNN(Config(**common, network="kpconvd"))
    for _ in range(2):
        with pytest.raises(SettingsError, match="pools by radius"):
            net(balls)


def test_what_is_passed_on_names_no_folder(cli, trained, survey, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    settings = (other / "settings.yaml").read_text()
    (other / "settings.yaml").write_text(settings.replace(str(survey), "/home/someone/survey"))
    cli("report", trained, other, "--out", tmp_path / "report.html")
    shared = [*trained.glob("checkpoints/[bc][eh]*.tar"), tmp_path / "report.html"]
    assert len(shared) == 3
    for file in shared:
        assert bytes(survey.parent) not in file.read_bytes() and b"/home/" not in file.read_bytes()
    assert load_checkpoint(trained).config.val_data == [str(survey / "val")]
    assert torch.load(shared[0])["config"]["val_data"] == []


def test_one_validated_class_is_the_only_one_with_a_score(cli, tile, tmp_path, survey):
    write_cloud(tmp_path / "val.laz", tile[tile.fields["classification"] == 2])
    config, training, validation = prepare_tiny(survey, val_data=tmp_path / "val.laz")
    ModelTrainer(KPFCNN(config), config, out=tmp_path / "run").train(training, validation)
    assert read_history(tmp_path / "run", "run").classes == ["ground"]


def test_a_run_of_the_original_has_its_own_schedule(real_data):
    run = real_data / "reference/logs/s3dis_rigid"
    config = load_checkpoint(run).config
    assert (config.epochs, config.steps_per_epoch, config.val_steps) == (8, 50, 5)
    assert (config.learning_rate, config.momentum) == (0.05, 0.9)
    assert config.tenfold_decay_epochs == pytest.approx(7 / -np.log10(0.5 * 0.4 * 0.4), rel=0.01)
