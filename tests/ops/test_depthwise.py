import functools

import numpy as np
import pytest
import torch
from helpers import assert_matches

from kpconv.geometry import radius_neighbors
from kpconv.geometry.kernels import shell_points
from kpconv.nn import KPConvD, KPConvX
from kpconv.ops import use_backend

RADIUS = 0.3
PAPER = functools.partial(KPConvX, gate_norm="item")
LAYERS = [KPConvD, KPConvX, PAPER]


def case(layer_type, channels, points=300, limit=14):
    torch.manual_seed(0)
    xyz = torch.rand(points, 3)
    layer = layer_type(channels, radius=RADIUS)
    for parameter in layer.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    return layer, torch.randn(points, channels), xyz, radius_neighbors(xyz, xyz, RADIUS, limit)


def results(layer, x, points, table):
    x = x.clone().requires_grad_()
    out = layer(x, points, table)
    given = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return [out, *torch.autograd.grad(out, [x, *layer.parameters()], given.to(out))]


@pytest.mark.parametrize("layer_type", LAYERS)
def test_the_layer_is_the_sum_that_the_method_defines(layer_type):
    layer, x, points, table = case(layer_type, 16, points=40)
    expected = torch.zeros_like(x)
    for query, row in enumerate(table.tolist()):
        weights = layer.weights
        if layer_type is not KPConvD:
            logits = layer.gate_logits(x).view(-1, 43, 4)
            among = logits if layer_type is PAPER else logits[query, None]
            variance, mean = torch.var_mean(among, dim=(0, 2), correction=0)
            normal = (logits[query] - mean[:, None]) / (variance[:, None] + 1e-5).sqrt()
            gates = torch.sigmoid(normal * layer.gate_scale + layer.gate_shift)
            weights = weights * gates.repeat_interleave(4, dim=1)
        for support in (s for s in row if s < len(x)):
            distances = (points[support] - points[query] - layer.kernel_points).norm(dim=1)
            strength = max(0, 1 - distances.min() / RADIUS)
            expected[query] += strength * weights[distances.argmin()] * x[support]
    assert_matches(layer(x, points, table), expected)


@pytest.mark.parametrize("layer_type", LAYERS)
@pytest.mark.parametrize(
    "channels, points, limit",
    [(16, 300, 14), (48, 257, 40), (128, 90, 1), (12, 100, 9), (32, 1, 3), (32, 0, 3)],
)
def test_fused_outputs_and_gradients_match_the_reference(layer_type, channels, points, limit):
    arguments = case(layer_type, channels, points, limit)
    fused = results(*arguments)
    with use_backend("reference"):
        expected = results(*arguments)
    for got, wanted in zip(fused, expected, strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("layer_type", LAYERS)
def test_whole_vectors_of_channels_run_fused(layer_type):
    layer, *inputs = case(layer_type, 32)
    assert "Depthwise" in layer(*inputs).grad_fn.name()


def test_saturated_gates_match_the_reference():
    layer, *inputs = case(KPConvX, 32)
    layer.gate_scale.data *= 60
    fused = layer(*inputs)
    with use_backend("reference"):
        assert_matches(fused, layer(*inputs))


def test_a_point_gets_the_same_result_whatever_it_is_stacked_with():
    layer, x, points, table = case(KPConvX, 16)
    both, lengths = torch.cat([points, points]), torch.tensor([len(x)] * 2)
    stacked_table = radius_neighbors(both, both, RADIUS, 14, lengths, lengths)
    stacked = layer(torch.cat([x, 50 * x + 9]), both, stacked_table)
    assert_matches(stacked[: len(x)], layer(x, points, table))


def test_positions_that_require_gradients_get_them():
    layer, x, points, table = case(KPConvD, 16)
    layer(x, points.requires_grad_(), table).square().sum().backward()
    assert points.grad.isfinite().all() and points.grad.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("layer_type", LAYERS)
def test_the_plain_path_has_every_derivative_in_any_pieces(layer_type, monkeypatch):
    monkeypatch.setattr("kpconv.ops.depthwise._VALUES_AT_ONCE", {"cpu": 100})
    layer, x, points, table = case(layer_type, 8, points=6, limit=4)
    inputs = x.double().requires_grad_(), (points.double() / 3).requires_grad_()
    table = torch.tensor([[1, 2, 3, 6]] + [[0, 6, 6, 6]] * 5)
    run = functools.partial(layer.double(), neighbors=table)
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    gradient = torch.func.vmap(torch.func.grad(lambda x: run(x, inputs[1]).sum()))(inputs[0][None])
    assert_matches(gradient[0], torch.autograd.grad(run(*inputs).sum(), inputs[0])[0])


def test_the_plain_path_keeps_nothing_for_each_neighbour_and_channel():
    layer, x, points, table = case(KPConvD, 64)
    sizes = []
    with (
        use_backend("reference"),
        torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ),
    ):
        layer(x.requires_grad_(), points, table)
    assert max(sizes) == x.numel()


def test_the_kernel_is_three_evenly_filled_shells():
    points = shell_points()
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), [0] + [0.4] * 14 + [0.8] * 28)
    gaps = np.linalg.norm(points[:, None] - points, axis=2) + np.eye(43)
    assert gaps.min() > 0.33


def test_bad_arguments_are_named():
    layer, x, points, table = case(KPConvD, 16)
    with pytest.raises(ValueError, match="multiple of 4, got 6"):
        KPConvX(6, radius=1)
    with pytest.raises(ValueError, match="radius must be positive"):
        KPConvD(8, radius=0)
    with pytest.raises(ValueError, match="neighbors holds the index"):
        layer(x, points, table + 1)
