"""The networks that one setting chooses."""

import functools

import numpy as np
import pytest
import torch
from helpers import as_options, assert_matches, batch_of

from kpconv import Config, ops
from kpconv.cli.scripts import score_models, train_benchmark
from kpconv.datasets.registry import BENCHMARKS, recipe_settings
from kpconv.errors import SettingsError
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.nn import KPConvD, KPConvX
from kpconv.specs import NETWORKS
from kpconv.training.schedule import Schedule

SMALL = [name for name in NETWORKS if not name.endswith("_large")]
TASKS = ["cloud_segmentation", "classification"]


def config_of(network, task="cloud_segmentation", **changes):
    return Config(
        network=network, task=task, classes=list("abc"), cell_size=0.02, width=16, **changes
    )


def clouds(count, points):
    return list(np.random.default_rng(0).random((count, points, 3)) * [1, 1, 0.05])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("network", SMALL)
def test_both_back_ends_give_the_same_logits_and_gradients(network, task):
    config, results = config_of(network, task), []
    batch = batch_of(clouds(6, 200), config)
    # In float32, torch's own batch norm is the less exact of the two.
    exact = batch._map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    for name, inputs in (("fused", batch), ("reference", exact)):
        net = build_network(config).to(inputs.features.dtype)
        with ops.use_backend(name):
            logits = net(inputs)
        gradients = torch.autograd.grad(logits.square().mean(), list(net.parameters()))
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    assert results[0][0].shape == (6 if task == "classification" else 1200, 3)
    assert_matches(results[0][0], results[1][0])
    assert_matches(results[0][1], results[1][1], 1e-2)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("network", NETWORKS)
def test_any_batch_size_and_a_lone_point_will_do(network, task):
    config = config_of(network, task)
    net, items = build_network(config), [*clouds(2, 300), *clouds(1, 1), *clouds(1, 2)]
    assert all(net(batch_of([item], config)).isfinite().all() for item in items)
    net.eval()
    alone = torch.cat([net(batch_of([item], config)) for item in items])
    assert_matches(net(batch_of(items, config)), alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "name", "score"),
    [
        ("kpconvd", "SemanticKitti", "accuracy"),
        ("kpconvd", "ModelNet40", "accuracy"),
        ("kpconvx", "S3DIS", "mean_accuracy"),
        ("kpconvx", "ShapeNetPart", "accuracy"),
        ("pointnet2", "S3DIS", "mean_accuracy"),
        ("pointnet2", "ShapeNetPart", "accuracy"),
        ("pointnet2_msg", "ModelNet40", "accuracy"),
        ("pointnet2", "SemanticKitti", "accuracy"),
    ],
)
def test_one_setting_gives_a_recipe_another_network_that_learns(
    cli, tmp_path, network, name, score
):
    # After 50 steps, the norms' running variances still remember their first value.
    shapes = (
        {"crops_per_batch": 8, "learning_rate": 1e-3, "epochs": 2} if name == "ModelNet40" else {}
    )
    options = as_options({"network": network, "epochs": 1, "steps_per_epoch": 50, **shapes})
    cli(tmp_path / "run", "--demo", *options, program=functools.partial(train_benchmark, name))
    config = load_checkpoint(tmp_path / "run").config
    assert config.architecture == config_of(network, config.task).architecture
    scores = cli(
        tmp_path / "run", "--no-ply", "--out", tmp_path, "--json", program=score_models
    ).json
    commonest = np.sum(scores["confusion"], axis=1).max() / np.sum(scores["confusion"])
    assert scores[score] > (commonest + 0.15 if score == "accuracy" else 0.5)


def test_a_network_gives_defaults_that_settings_and_recipes_beat():
    config = Config(network="kpconvd", width=48)
    assert (config.width, config.cell_growth, config.architecture[0]) == (48, 2.2, "stem")
    assert config.replace(seed=1).width == 48
    assert config.replace(network="kpconv").model_dump() == Config(network="kpconv").model_dump()
    assert BENCHMARKS["S3DIS"].propose(Config(dataset="S3DIS")).width == 128
    with pytest.raises(SettingsError, match=r"^The setting network cannot be 'kpconvy'.*'kpconvx'"):
        Config(network="kpconvy")
    with pytest.raises(SettingsError, match="cell_pool"):
        Config(architecture="stem,cell_pool,resnetb_strided")


def test_cells_are_pooled_whole_and_get_their_own_features_back():
    config = config_of("kpconvd")
    batch = batch_of(clouds(2, 500), config)
    for level, (pools, upsamples) in enumerate(zip(batch.pools, batch.upsamples, strict=True)):
        cells = (batch.points[level].double() / config.cell_at(level + 1)).floor()
        assert (cells[pools] == cells[pools[:, :1]]).all()
        assert (upsamples[pools, 0] == torch.arange(len(pools))[:, None]).all()
        assert len(pools.unique()) == len(cells)


def test_stochastic_depth_skips_whole_crops_and_only_in_training():
    architecture = "stem,kpconvd,kpconvd"
    config = config_of("kpconvd", architecture=architecture, stochastic_depth=0.5, batch_norm=False)
    net, batch = build_network(config), batch_of(clouds(1, 50) * 40, config)
    torch.manual_seed(0)
    distinct = [
        len(net.train(mode)(batch).view(40, -1).round(decimals=4).unique(dim=0))
        for mode in (True, False)
    ]
    assert distinct == [2, 1]


def test_the_large_s3dis_recipe_is_the_published_one():
    config = Config(**recipe_settings("S3DIS_large"))
    net = build_network(config)
    encoder = net.blocks[: config.architecture.index("nearest_upsample")]
    layers = [(type(m), m.weights.shape[1]) for m in encoder.modules() if isinstance(m, KPConvD)]
    by_level = [
        (KPConvD, 64, 3),
        (KPConvX, 96, 3),
        (KPConvX, 128, 9),
        (KPConvX, 192, 12),
        (KPConvX, 256, 3),
    ]
    assert layers == [(kind, width) for kind, width, depth in by_level for _ in range(depth)]
    assert (encoder[1].skip_chance, encoder[-1].skip_chance) == (0, 0.3)
    rates = [Schedule(config, epoch).learning_rate() for epoch in (0, 30, 35, 155)]
    assert rates == pytest.approx([1e-4, 5e-3, 5e-3, 5e-4])
    assert config.crops_per_batch * config.accumulate == 24
