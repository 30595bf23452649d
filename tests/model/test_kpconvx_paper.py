"""The KPConvX of Thomas et al. (2024): their numbers, their checkpoints and their recipe."""

import json

import numpy as np
import pytest
import torch
from helpers import as_options, assert_matches

from kpconv import Batch, Cloud, Config, Predictor, make_batch
from kpconv.cli.scripts import score_models, train_benchmark
from kpconv.datasets.s3dis import LARGE_RECIPE
from kpconv.errors import ModelError
from kpconv.features.table import FEATURES
from kpconv.geometry.pyramid import pyramid_for
from kpconv.model.kpconvx import our_names
from kpconv.model.loading import build_network, load_checkpoint, load_weights
from kpconv.ops import use_backend
from kpconv.training.schedule import Schedule


def write_their_run(stored, folder):
    state = {n[6:]: torch.from_numpy(stored[n]) for n in stored if n.startswith("state.")}
    (folder / "checkpoints").mkdir()
    torch.save({"model_state_dict": state, "epoch": 3}, folder / "checkpoints/current_chkp.tar")
    return state


def check_the_authors_numbers(stored, folder):
    names, checkpoint = our_names(write_their_run(stored, folder)), load_checkpoint(folder)
    net = load_weights(build_network(checkpoint.config), checkpoint)
    parts = {
        part: [
            torch.from_numpy(stored[key]) for key in sorted(stored) if key.startswith(f"{part}.")
        ]
        for part in ("points", "neighbors", "pools", "upsamples")
    }
    lengths = [torch.tensor([len(points)]) for points in parts["points"]]
    batch = Batch(torch.from_numpy(stored["features"]), lengths=lengths, **parts)
    with torch.no_grad():
        assert_matches(net.eval()(batch), stored["eval_logits"])

    net._set_stochastic_depth(0)
    labels = torch.from_numpy(stored["labels"]).long()
    loss = torch.nn.functional.cross_entropy(net.train()(batch), labels)
    assert loss.item() == pytest.approx(stored["train_loss"], rel=1e-4, abs=1e-6)
    loss.backward()
    keys = [key for key in stored if key.startswith("grad.")]
    ours = np.concatenate([net.get_parameter(names[key[5:]]).grad.flatten() for key in keys])
    theirs = np.concatenate([stored[key].ravel() for key in keys])
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def stored(real_data):
    return dict(np.load(real_data / "reference/kpconvx.npz"))


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_logits_loss_and_gradients_are_the_authors(stored, tmp_path, backend):
    with use_backend(backend):
        check_the_authors_numbers(stored, tmp_path)


def test_the_large_network_has_their_parameters():
    assert sum(p.numel() for p in build_network(Config(**LARGE_RECIPE)).parameters()) == 18_288_909


def test_our_pyramid_has_their_neighbours(stored):
    spec = Config(**LARGE_RECIPE).pyramid
    ours = pyramid_for(stored["points.0"], np.array([3000]), spec)
    assert (np.sort(ours.neighbors[0]) == np.sort(stored["neighbors.0"])).mean() > 0.999
    assert [table.shape[1] for table in ours.neighbors] == [12, 16, 20, 20, 20]


def test_an_item_gets_the_same_logits_whatever_it_is_stacked_with(tile):
    config = Config(network="kpconvx_paper", classes=["a", "b"], width=16, cell_size=0.6)
    net, other = build_network(config).eval(), Cloud(tile.xyz[::3] * [1, 0.2, 3])
    with torch.no_grad():
        alone, stacked = (net(make_batch(clouds, config)) for clouds in ([tile], [other, tile]))
    assert_matches(stacked[-len(alone) :], alone, 1e-3)


@pytest.mark.slow
def test_their_run_folder_is_tested_on_whole_rooms(cli, stored, real_data, tmp_path):
    write_their_run(stored, tmp_path)
    data = ["--data", real_data / "data/S3DIS", "--out", tmp_path / "test", "--json"]
    scores = cli(tmp_path, *data, program=score_models).json
    assert "each cloud whole, with 10 votes" in scores["protocol"]
    assert next((tmp_path / "test").glob("*/predictions/*")).name.startswith("Area_5_")

    (tmp_path / "parameters.json").write_text(json.dumps({"model": {"in_sub_size": 0.02}}))
    assert Predictor(tmp_path).config.cell_size == 0.02
    (tmp_path / "parameters.json").write_text(json.dumps({"model": {"inv_act": "tanh"}}))
    with pytest.raises(ModelError, match="inv_act='tanh'"):
        Predictor(tmp_path)


def test_the_rate_is_theirs():
    rates = [Schedule(Config(**LARGE_RECIPE), n).learning_rate() for n in (0, 15, 30, 35, 155)]
    assert rates == pytest.approx([1e-4, (1e-4 * 5e-3) ** 0.5, 5e-3, 5e-3, 5e-4])


def test_the_colours_are_augmented_as_theirs_are():
    feature, colors = FEATURES["standard_color"], np.array([[0.3, 0.4, 0.5], [0.6, 0.6, 0.6]])
    rng = np.random.default_rng(0)
    drawn = [np.broadcast_to(feature.distort(colors, rng, 0.2), (2, 3)) for _ in range(2000)]
    values = np.array([feature.compute(None, each) for each in drawn])
    is_flat = (values[:, 0] == values[:, 1]).all(axis=1)
    assert is_flat.mean() == pytest.approx(0.2, abs=0.03)
    assert set(values[is_flat].round(6).ravel()) == {-2, 0, 2}
    assert (np.array(drawn)[~is_flat, 0, 0] < 0.3).mean() == pytest.approx(0.2, abs=0.03)
    assert feature.compute(None, np.array([0.697, 0.495, 0.256])) == pytest.approx([1, 0, -1])


@pytest.mark.slow
def test_the_large_recipe_trains_on_rooms(cli, tmp_path):
    options = as_options({"epochs": 1, "steps_per_epoch": 2, "val_steps": 1, "crops_per_batch": 1})
    cli(tmp_path, "--demo", *options, program=lambda words: train_benchmark("S3DIS_large", words))
    config = load_checkpoint(tmp_path).config
    assert (config.network, config.rooms) == ("kpconvx_paper_large", True)
    assert "1 vote" in cli("test", tmp_path, "--votes", 1).out
