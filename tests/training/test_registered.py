"""Blocks and networks from a user's module, in Python and in the commands."""

import sys

import numpy as np
import pytest
import torch
from helpers import CLASS_OPTIONS, SMALL, as_options, assert_matches

import kpconv
from kpconv import Config, Predictor, specs
from kpconv.cli.scripts import score_models
from kpconv.errors import ModelError, SettingsError
from kpconv.inference.windows import Windows
from kpconv.nn import KPFCNN, Block, register_block, register_network

MODULE = """
import torch
from kpconv import ops
from kpconv.nn import KPFCNN, Block, register_block, register_network


class Gate(Block):
    def build(self, in_channels, width, settings):
        self.out_channels, self.gate = in_channels, torch.nn.Linear(in_channels, in_channels)

    def forward(self, x, batch):
        return x * self.gate(x).sigmoid()


class MinPool(Block):
    def forward(self, x, batch):
        return -ops.max_pool(-x, batch.pools[self.level])


class Doubled(KPFCNN):
    def forward(self, batch):
        return 2 * super().forward(batch)

    def loss(self, outputs, labels):
        return torch.nn.functional.cross_entropy(outputs, labels, ignore_index=-1)


register_block("gate", Gate)
register_block("min_pool", MinPool, like="cell_pool")
BLOCKS = "stem,gate,min_pool,unary,context,gate" + ",nearest_upsample,unary" * 2
register_network("doubled", Doubled, architecture=BLOCKS)
"""


def forget():
    """As in a new process."""
    specs.OWN_BLOCKS.clear()
    specs.OWN_NETWORKS.clear()
    sys.modules.pop("my_parts", None)


@pytest.fixture(autouse=True)
def in_a_folder_with_the_module(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget()


@pytest.fixture
def run(cli, survey, tmp_path):
    options = *as_options(SMALL | {"network": "doubled"}), *CLASS_OPTIONS, "--epochs", 1
    data = survey / "train", "--val", survey / "val"
    cli("--import", "my_parts", "train", *data, *options, "--out", "run", "--tag", "first")
    forget()
    return tmp_path / "run"


def test_a_checkpoint_names_its_module_and_never_imports_it(run, cli, survey):
    predict = "predict", run, survey / "val/c.laz", "--out", "c.laz"
    for command in (
        predict,
        ("test", run),
        ("train", "--resume", run),
        ("train", survey, "--finetune", run),
        ("train", "--config", run / "settings.yaml"),
    ):
        assert "kpconv --import my_parts" in cli(*command, status=2).err
    with pytest.raises(ModelError, match="my_parts"):
        kpconv.load_model(run)
    cli("inspect", run)
    assert "my_parts" not in sys.modules


@pytest.mark.slow
def test_every_command_takes_the_module(run, cli, survey):
    def with_module(*command):
        forget()
        return cli("--import", run.parent / "my_parts.py", *command)

    with_module("train", "--resume", run, "--epochs", 2)
    with_module(
        "train",
        survey / "train",
        "--finetune",
        run,
        "--epochs",
        1,
        "--out",
        "tuned",
        *as_options(SMALL),
    )
    with_module("predict", run, survey / "val/c.laz", "--out", "c.laz")
    miou = with_module("test", run, "--json").json["miou"]
    forget()
    assert (
        cli(run, "--import", "my_parts", "--json", "--no-ply", program=score_models).json["miou"]
        == miou
    )

    net, config = kpconv.load_model("tuned")
    assert (type(net).__name__, config.own_loss, config.tag) == ("Doubled", "Doubled.loss", None)
    predictor, tile = Predictor(run), kpconv.read_cloud(survey / "val/c.laz")
    assert predictor.config.tag == "first" and isinstance(predictor._engine.cutting(1), Windows)
    assert np.array_equal(
        predictor.predict(tile).labels, kpconv.read_cloud("c.laz").fields["preds"]
    )
    with pytest.raises(ModelError, match="your network 'doubled', not of a KPFCNN"):
        Predictor(run, net=KPFCNN(predictor.config))


@pytest.mark.slow
def test_an_export_needs_the_module_no_more(run, cli, tile):
    cli("--import", "my_parts", "export", run, "--out", "m.onnx")
    expected = Predictor(run).predict(tile).probabilities
    forget()
    assert_matches(Predictor("m.onnx").predict(tile).probabilities, expected)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("absent.parts", "no such module"),
        ("absent.py", "no such file"),
        ("broken", "broken.py, line 2: ModuleNotFoundError"),
        ("json.py", "another module is named json"),
    ],
)
def test_a_module_that_cannot_be_imported_is_explained(cli, tmp_path, module, message):
    for name in ("broken.py", "json.py"):
        (tmp_path / name).write_text("\nimport absent")
    assert message in cli("--import", module, "cache", status=2).err


def test_a_wrong_registration_is_explained(tile):
    class Narrowing(Block):
        def forward(self, x, batch):
            return x[:, :2]

    for register, message in [
        (lambda: register_block("unary", Narrowing), "no name of kpconv's own"),
        (lambda: register_block("mine", torch.nn.Linear), "subclass of kpconv.nn.Block"),
        (lambda: register_block("mine", Narrowing, like="pool"), "like must be one of"),
        (lambda: register_network("mine", KPFCNN, cell_size=1), "no setting of a network"),
        (lambda: Config(architecture="stem,mine"), "architecture cannot be 'mine'.*--import"),
    ]:
        with pytest.raises(SettingsError, match=message):
            register()
    register_block("mine", Narrowing)
    config = Config(architecture="stem,mine", classes=["a", "b"], cell_size=1)
    assert config.replace(network="kpconvd").imports == {} != config.imports
    with pytest.raises(ModelError, match=r"'mine' returned \(\d+, 2\).*out_channels"):
        KPFCNN(config)(kpconv.make_batch([tile], config))
