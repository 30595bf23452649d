"""The network inside another model, and under torch's own tools."""

import copy

import pytest
import torch
from helpers import assert_matches
from torch import nn

import kpconv
from kpconv import Config
from kpconv.datasets.simulator import CLASSES
from kpconv.model.loading import build_network
from kpconv.nn import Backbone

CONFIG = Config(classes=CLASSES, width=16, cell_size=0.2, features="one,above_terrain")


@pytest.fixture
def inputs():
    """Two items with the numbers 1 and 4, shuffled."""
    torch.manual_seed(0)
    return torch.randn(900, 5), torch.rand(900, 3) * 2, 1 + 3 * (torch.rand(900) < 0.4).long()


@pytest.mark.parametrize("network", ["kpconvd", "kpconvd_context", "kpconv", "pointnet2"])
def test_every_point_and_every_level_gets_features(inputs, network):
    (x, pos, batch), net = inputs, Backbone(5, cell_size=0.15, network=network, width=16)
    out = net(x.requires_grad_(), pos, batch)
    assert out.features.shape == (900, net.out_channels)
    assert [level.features.shape[1] for level in out.levels] == net.level_channels
    sizes = [len(level.pos) for level in out.levels]
    assert sizes == sorted(sizes, reverse=True) and 900 > sizes[0] > sizes[1]
    for level in out.levels:
        assert level.batch[level.inverse].equal(batch) and len(level.features) == len(level.pos)
    assert (out.levels[0].pos[out.levels[0].inverse] - pos).abs().max() < 0.15
    out.features.square().mean().backward()
    assert x.grad.any(dim=1).float().mean() > 0.95
    assert all(weights.grad is not None for weights in net.parameters())


def test_an_item_depends_neither_on_the_others_nor_on_where_it_lies(inputs):
    (x, pos, batch), net = inputs, Backbone(5, cell_size=0.15)
    for _ in range(10):
        net(x, pos, batch)
    together, own = net.eval()(x, pos, batch).features, batch == 4
    alone = net(x[own], pos[own].double() + torch.tensor([6e5, 5e6, 0]))
    assert together[own].std(dim=0).mean() > 0.01
    assert_matches(alone.features, together[own], 1e-3)
    assert alone.levels[-1].pos[:, 1].min() > 5e6
    assert net(None, pos[:1]).features.isfinite().all()


@pytest.mark.parametrize("network", ["kpconvd", "kpconv", "pointnet2"])
def test_the_gradient_of_the_positions_is_the_true_one(inputs, network):
    x, pos, batch = (values[:200] for values in inputs)
    net, pos = Backbone(5, 0.2, network=network, width=8).double().eval(), pos.double()
    step = 1e-7 * torch.randn_like(pos)
    net(x, pos.requires_grad_(), batch).features.sum().backward()
    with torch.no_grad():
        ahead, behind = (net(x, (pos + s).detach(), batch).features.sum() for s in (step, -step))
    assert float((pos.grad * step).sum()) == pytest.approx(
        float(ahead - behind) / 2, rel=1e-3, abs=0
    )


def test_wrong_tensors_are_explained(inputs):
    x, pos, batch = inputs
    for arguments, message in [
        ((x[:, :4], pos, batch), r"x must have shape \(900, 5\)"),
        ((x, pos[:, :2], batch), "pos must have shape"),
        ((x, pos, batch[1:]), "batch must have shape"),
        ((x[:0], pos[:0]), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            Backbone(5)(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("network", "dynamic"), [("kpconvd_context", None), ("kpconv", True)])
def test_a_compiled_network_is_one_graph_for_batches_of_any_size(tile, network, dynamic):
    torch.compiler.reset()
    config = CONFIG.replace(network=network, width=16, neighbor_limits=[12] * 5)
    net, graphs = build_network(config), []

    def count(graph, examples):
        graphs.append(graph)
        return graph

    compiled = torch.compile(net, dynamic=dynamic, fullgraph=True, backend=count)
    for step in (1, 2, 3):
        batch = kpconv.make_batch([tile[::step], tile[step::7]] * step, config)
        assert_matches(compiled(batch), net(batch), 1e-3)
    assert len(graphs) <= (1 if dynamic else 3)


def test_a_network_with_synchronised_norms_trains_and_is_saved_as_a_stock_one(tile, tmp_path):
    net, batch = build_network(CONFIG), kpconv.make_batch([tile], CONFIG)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net))
    assert not any(isinstance(part, nn.BatchNorm1d) for part in synced.modules())
    assert_matches(synced(batch), net(batch))
    kpconv.save_model(synced, CONFIG, tmp_path / "m.tar")
    assert_matches(kpconv.load_model(tmp_path / "m.tar")[0](batch), net.eval()(batch))


def test_any_other_norm_can_take_the_place_of_ours(tile):
    net, batch = build_network(CONFIG), kpconv.make_batch([tile, tile[::2]], CONFIG)
    expected = net(batch)
    for part in list(net.modules()):
        if hasattr(part, "norm"):
            part.norm = nn.BatchNorm1d(part.norm.num_features)
    assert_matches(net(batch), expected, 1e-3)
