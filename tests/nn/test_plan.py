"""Plans, in each instruction set that this processor has."""

import numpy as np
import pytest
import torch
from helpers import assert_matches

from kpconv import Config, make_batch
from kpconv.datasets.simulator import CLASSES
from kpconv.geometry import native, radius_neighbors
from kpconv.geometry.levels import Level
from kpconv.model.loading import build_network
from kpconv.nn import steps
from kpconv.nn.plan import Plan, plan_for
from kpconv.ops import use_backend

UP = ["nearest_upsample", "unary"]
NETWORKS = {
    "default": {},
    "odd widths": {"network": "kpconvd", "width": 24},
    "subclasses": {"subclasses": {"ground": 2}, "features": "one,above_terrain,ground_and_gaps"},
    "no stem": {"architecture": ["kpconvd", "cell_pool", "unary", "stem", "cell_pool", *UP * 2]},
    "slim stem": {"architecture": ["stem_slim", "cell_pool", "stem_slim", *UP]},
    "shapes": {"network": "kpconvd", "task": "classification"},
}


@pytest.fixture(params=native.LAYERS)
def layers(request, monkeypatch):
    monkeypatch.setattr(native, "LAYERS", {request.param: native.LAYERS[request.param]})
    return steps.native_layers()


def network_and_batch(tile, **settings):
    config = Config(classes=CLASSES, cell_size=0.5, **settings)
    net, batch = build_network(config), make_batch([tile, tile[:500]], config)
    with use_backend("reference"), torch.no_grad():
        for name, values in net.named_parameters():
            values += 0.2 * torch.randn_like(values) * ("norm" in name)
        net(batch)  # moves the norms' statistics
    return net.eval(), batch


@pytest.mark.parametrize("network", NETWORKS)
@torch.no_grad()
def test_a_plan_gives_what_its_network_does(layers, tile, network):
    net, batch = network_and_batch(tile, **NETWORKS[network])
    plan = plan_for(net)
    assert isinstance(plan, Plan)
    with use_backend("reference"):
        assert_matches(plan(batch), net(batch))
        assert_matches(plan.embed(batch), net.embed(batch))


@pytest.mark.parametrize("network", ["kpconvx", "kpconv", "pointnet2"])
def test_a_network_with_other_blocks_is_its_own_plan(network):
    net = build_network(Config(classes=CLASSES, network=network))
    assert plan_for(net) is net


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.head.register_forward_hook(lambda *_: None),
        lambda net: setattr(net.blocks[0], "norm", torch.nn.Identity()),
        lambda net: net.head.append(torch.nn.LeakyReLU()),
        lambda net: net.double(),
    ],
)
def test_a_network_that_a_user_has_changed_is_its_own_plan(change):
    change(net := build_network(Config(classes=CLASSES)))
    assert plan_for(net) is net


def test_a_row_has_the_same_digits_whichever_others_are_asked_for(layers, tile):
    net, batch = network_and_batch(tile, network="kpconvd")
    levels = [
        Level.of_table(xyz.numpy(), table.numpy())
        for xyz, table in zip(batch.points, batch.neighbors, strict=True)
    ]
    for number, table in enumerate(batch.upsamples):
        levels[number] = levels[number]._replace(parents=table.numpy().ravel())
    plan, features = Plan(net), batch.features.numpy()
    every = plan.run_near(features, np.arange(len(features)), steps.Pass(levels, threads=2))
    for rows in ([5], np.arange(3, len(features), 97)):
        some = plan.run_near(features, np.array(rows), steps.Pass(levels, threads=1))
        np.testing.assert_array_equal(some, every[rows])


@pytest.mark.parametrize("limit", [None, 1, 9])
@pytest.mark.parametrize("extent", [(4, 4, 4), (0, 0, 90), (3000, 0.2, 0.2), (9e4, 9e4, 1e6)])
def test_links_are_the_neighbours_of_a_radius_search(layers, extent, limit):
    """On a lattice, so that many lie at exactly the radius, or tie at the limit."""
    xyz = 6e6 + (np.random.default_rng(0).random((1500, 3)) * extent).round(1)
    starts, supports = layers.find_links(xyz, 0.5, limit)
    expected = radius_neighbors(xyz, xyz, 0.5)[:, :limit]
    for row, found in zip(expected, np.split(supports, starts[1:-1]), strict=True):
        assert sorted(found) == sorted(row[row < len(xyz)])


def test_the_softmax_is_torchs_and_passes_on_what_is_not_finite(layers):
    logits = torch.randn(37, 16) * torch.logspace(-1, 2, 37)[:, None]
    logits[3, 1], logits[4, 2] = torch.nan, torch.inf
    expected = logits[:, :4].double().softmax(dim=1) @ torch.eye(3).double()[[0, 1, 1, 2]]
    found = layers.softmax(logits.numpy()[:, :4], [1, 2, 1])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)
