import copy

import numpy as np
import pytest
import torch
from helpers import assert_matches
from hypothesis import given
from hypothesis import strategies as st
from test_ops import assert_backends_agree

from kpconv import (
    ops,
)
from kpconv.ops import dense
from kpconv.ops.cpu import product

SIZES = st.sampled_from([0, 1, 5, 8, 16, 45, 64, 129, 300, 800])


@given(
    rows=SIZES, depth=SIZES, columns=SIZES, flags=st.lists(st.booleans(), min_size=4, max_size=4)
)
def test_either_product_matches_float64_and_stays_in_bounds(
    monkeypatch, rows, depth, columns, flags
):
    own, a_transposed, b_transposed, add = flags
    monkeypatch.setattr(product, "USES_OWN_PRODUCT", own)
    a = torch.randn(depth, rows).T if a_transposed else torch.randn(rows, depth)
    b = torch.randn(columns, depth).T if b_transposed else torch.randn(depth, columns)
    frame = torch.randn(rows + 2, columns + 2)
    expected = frame.double()
    expected[1:-1, 1:-1] = a.double() @ b.double() + add * expected[1:-1, 1:-1]

    product.multiply(a, b, frame[1:-1, 1:-1], add)

    assert_matches(frame, expected, 1e-5)


def test_the_decoders_shortcut_is_the_plain_product():
    coarse, skip, weight = (
        torch.randn(*s, requires_grad=True) for s in [(30, 16), (99, 8), (12, 24)]
    )
    assert_backends_agree(dense.upsampled_linear, coarse, torch.randint(31, (99, 1)), skip, weight)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("channels", "has_shortcut", "slope"), [(8, False, 0.1), (24, True, 0.1), (16, False, 1.0)]
)
def test_the_fused_norm_matches_torchs(training, channels, has_shortcut, slope):
    torch.manual_seed(0)
    # A mean far above the spread is where a one-pass variance goes wrong.
    x = (torch.randn(1001, channels) + 30).requires_grad_()
    shortcut, grad = torch.randn_like(x, requires_grad=True), torch.randn_like(x)
    start = torch.nn.BatchNorm1d(channels, momentum=0.3).train(training)
    for values in (start.weight, start.bias, start.running_mean, start.running_var):
        values.data.uniform_(0.5, 2)

    results = []
    for backend in ("fused", "reference"):
        norm = copy.deepcopy(start)
        with ops.use_backend(backend):
            out = dense.normalize(x, norm, shortcut if has_shortcut else None, slope)
        inputs = [x, norm.weight, norm.bias] + [shortcut] * has_shortcut
        results.append(
            [out, norm.running_mean, norm.running_var, *torch.autograd.grad(out, inputs, grad)]
        )
    for fused, reference in zip(*results, strict=True):
        assert_matches(fused, reference)


def test_nan_passes_through_the_max_pool():
    x = torch.tensor([[1.0, torch.nan, 0], [torch.nan, 2, 3], [5, 5, 1]])
    np.testing.assert_array_equal(ops.max_pool(x, torch.tensor([[0, 1, 2]])), [[np.nan, np.nan, 3]])
