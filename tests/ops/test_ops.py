import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_matches, python

from kpconv import ops
from kpconv.geometry import radius_neighbors
from kpconv.nn import KPConv, deformation_regularizer
from kpconv.ops.dispatch import OPS

VARIANTS = [(i, a) for i in ("linear", "gaussian", "constant") for a in ("sum", "closest")]


@pytest.fixture(params=["fused", "reference"])
def backend(request):
    with ops.use_backend(request.param):
        yield


def case(queries=90, supports=150, channels=7, kernel_size=15, deformed=False, dtype=torch.float32):
    """The arguments of convolve, by name. The last query is far from every support."""
    torch.manual_seed(0)
    at, around = torch.rand(queries, 3, dtype=dtype), torch.rand(supports, 3, dtype=dtype)
    at[-1:] += 100

    def learnt(*shape, scale=1.0):
        return (scale * torch.randn(*shape, dtype=dtype)).requires_grad_()

    return {
        "x": learnt(supports, channels),
        "weights": learnt(kernel_size, channels, 5),
        "queries": at,
        "supports": around,
        "neighbors": radius_neighbors(at, around, 0.4, limit=24),
        "kernel_points": learnt(queries, kernel_size, 3, scale=0.15)
        if deformed
        else 0.15 * torch.randn(kernel_size, 3, dtype=dtype),
        "modulations": learnt(queries, kernel_size) if deformed else None,
        "extent": 0.2,
    }


def assert_backends_agree(function, *arguments, **named):
    inputs = [a for a in (*arguments, *named.values()) if getattr(a, "requires_grad", False)]
    results = []
    for name in ("fused", "reference"):
        with ops.use_backend(name):
            out = function(*arguments, **named)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
        results.append([out, *torch.autograd.grad(out, inputs, grad, materialize_grads=True)])
    for fused, reference in zip(*results, strict=True):
        assert_matches(fused, reference)


def test_the_fused_back_end_is_the_default():
    for op in OPS:
        assert op.is_fused([torch.zeros(1)]) == ("cpu" in op.families)
        assert not op.is_fused([torch.zeros(1, dtype=torch.float64)])


@pytest.mark.parametrize("op", [op for op in OPS if "cpu" in op.families], ids=lambda op: op.name)
def test_every_op_passes_its_self_check(op):
    assert op.find_fault(torch.device("cpu")) is None


@pytest.mark.parametrize("deformed", [False, True])
@pytest.mark.parametrize(("influence", "aggregation"), VARIANTS)
def test_fused_convolution_matches_the_reference(influence, aggregation, deformed):
    arguments = case(deformed=deformed)
    assert_backends_agree(ops.convolve, **arguments, influence=influence, aggregation=aggregation)


@pytest.mark.parametrize(
    "sizes",
    [
        {"channels": 1},
        {"channels": 24},
        {"channels": 70, "queries": 2501},  # several chunks, and unequal shares of the threads
        {"kernel_size": 16},
        {"kernel_size": 43, "deformed": True},
        {"queries": 2},
    ],
)
def test_fused_convolution_handles_any_size(sizes):
    arguments = case(**sizes)
    assert_backends_agree(ops.convolve, **arguments)
    assert_backends_agree(ops.convolve, **arguments, aggregation="closest")


def test_fused_convolution_takes_any_layout():
    arguments = case()
    arguments["x"] = torch.randn(7, 150).T.requires_grad_()
    arguments["neighbors"] = arguments["neighbors"].long().flip(1)  # padding first
    assert_backends_agree(ops.convolve, **arguments)


@pytest.mark.parametrize("channels", [3, 16, 40])
@pytest.mark.parametrize("pool", [ops.max_pool, ops.upsample])
def test_fused_pooling_matches_the_reference(pool, channels):
    arguments = case(channels=channels)
    assert_backends_agree(pool, arguments["x"], arguments["neighbors"])


def test_the_nearest_neighbours_of_kernel_points_agree():
    arguments = case(kernel_size=19, deformed=True)
    named = [arguments[name] for name in ("queries", "supports", "neighbors", "kernel_points")]
    with ops.use_backend("reference"):
        expected = ops.nearest_to_kernel(*named)
    assert torch.equal(ops.nearest_to_kernel(*named), expected)
    assert (expected[-1] == 150).all()


def test_padding_counts_as_zero_in_a_maximum(backend):
    x = torch.tensor([[-1.0], [-2.0]])
    assert ops.max_pool(x, torch.tensor([[0, 1], [1, 2], [2, 2]])).tolist() == [[-1], [0], [0]]


@pytest.mark.parametrize("deformed", [False, True])
@pytest.mark.parametrize(("queries", "supports"), [(0, 5), (1, 5), (5, 0)])
def test_queries_without_neighbours_give_zeros(backend, queries, supports, deformed):
    arguments = case(queries, supports, deformed=deformed)
    arguments["neighbors"] = radius_neighbors(arguments["queries"], arguments["supports"], 0.4)
    x, table = arguments["x"], arguments["neighbors"]
    for out in (ops.convolve(**arguments), ops.max_pool(x, table), ops.upsample(x, table)):
        assert len(out) == queries
        assert not out.any()
        assert not torch.autograd.grad(out.sum(), x)[0].any()


@pytest.mark.parametrize("deformed", [False, True])
@pytest.mark.parametrize(("influence", "aggregation"), VARIANTS)
def test_the_reference_passes_gradcheck(influence, aggregation, deformed):
    arguments = case(5, 20, 2, 4, deformed, torch.float64)
    names = [n for n, a in arguments.items() if torch.is_tensor(a) and a.is_floating_point()]

    def convolve(*values):
        changed = arguments | dict(zip(names, values, strict=True))
        return ops.convolve(**changed, influence=influence, aggregation=aggregation)

    assert torch.autograd.gradcheck(convolve, [arguments[name].requires_grad_() for name in names])


@pytest.mark.parametrize("pool", [ops.max_pool, ops.upsample])
def test_reference_pooling_passes_gradcheck(pool):
    arguments = case(5, 20, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(pool, (arguments["x"], arguments["neighbors"]))


@pytest.mark.parametrize("deformed", [False, True])
def test_the_ops_pass_opcheck(deformed):
    arguments = case(deformed=deformed)
    x, table, registered = arguments["x"], arguments["neighbors"], torch.ops.kpconv
    calls = {
        registered.convolve: (*arguments.values(), "linear", "sum"),
        registered.max_pool: (x, table),
        registered.upsample: (x, table[:, 0]),
    }
    if deformed:
        positions = arguments["queries"], arguments["supports"], table
        calls[registered.nearest_to_kernel] = (*positions, arguments["kernel_points"].detach())
    for op, values in calls.items():
        assert set(torch.library.opcheck(op, values).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["queries", "supports", "kernel_points"])
def test_positions_that_want_gradients_get_them(name):
    arguments = case()
    arguments[name].requires_grad_()
    assert torch.autograd.grad(ops.convolve(**arguments).sum(), arguments[name])[0].any()


@pytest.mark.parametrize("index", [-1, 151, 2**40])
def test_an_index_out_of_range_is_named(backend, index):
    arguments = case()
    arguments["neighbors"] = arguments["neighbors"].long()
    arguments["neighbors"][3, 0] = index
    with pytest.raises(ValueError, match=f"neighbors holds the index {index}"):
        ops.convolve(**arguments)
    with pytest.raises(ValueError, match=f"pools holds the index {index}"):
        ops.max_pool(arguments["x"], arguments["neighbors"])


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"x must have shape \(150, 7\), got \(150, 8\)"):
        ops.convolve(**case() | {"x": torch.zeros(150, 8)})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear_sum", {}),
        ("linear_closest", {"aggregation": "closest"}),
        ("gaussian_sum", {"influence": "gaussian"}),
        ("constant_closest", {"influence": "constant", "aggregation": "closest"}),
        ("deformable", {"deformable": True}),
        ("deformable_gaussian", {"deformable": True, "influence": "gaussian"}),
        ("deformable_modulated", {"deformable": True, "modulated": True}),
    ],
)
def test_a_layer_matches_the_original(real_data, backend, name, options):
    stored = {
        k: torch.from_numpy(v)
        for k, v in np.load(real_data / f"reference/layers/{name}.npz").items()
    }
    layer = KPConv(7, 10, radius=float(stored["radius"]), extent=float(stored["extent"]), **options)
    layer.load_state_dict({key: stored[key] for key in layer.state_dict()})
    x = stored["x"].requires_grad_()

    out = layer(x, stored["queries"], stored["supports"], stored["neighbors"])
    regularizer = deformation_regularizer(layer)
    ((out * stored["grad_out"]).sum() + regularizer).backward()

    assert_matches(out, stored["out"])
    for key, tensor in {"x": x, **dict(layer.named_parameters())}.items():
        assert_matches(tensor.grad, stored[f"grad.{key}"])
    if "deformable" in options:
        assert_matches(layer.deformation.kernel_points, stored["deformed_kernel_points"])
        assert_matches(regularizer, stored["regularizer"])


RUN_EVERYWHERE = """
import os, sys, torch
from concurrent.futures import ThreadPoolExecutor
from test_ops import assert_backends_agree, case, ops

torch.set_num_threads(int(sys.argv[1]))
arguments = case(queries=3000)
assert_backends_agree(ops.convolve, **arguments)
assert torch.get_num_threads() == int(sys.argv[1])
expected = ops.convolve(**arguments)
for out in ThreadPoolExecutor(3).map(lambda _: ops.convolve(**arguments), range(9)):
    assert torch.allclose(out, expected, atol=1e-4)
if os.fork() == 0:
    torch.set_num_threads(1)
    os._exit(not torch.allclose(ops.convolve(**arguments), expected, atol=1e-4))
print("child", os.wait()[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "threads"), [("omp", 1), ("workqueue", 5)])
def test_kernels_survive_threads_and_forks(layer, threads):
    env = os.environ | {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "5"}
    assert "child 0" in python("-c", RUN_EVERYWHERE, threads, env=env, cwd=ROOT / "tests").stdout


@pytest.mark.slow
def test_kernels_run_on_a_plain_processor_with_nowhere_to_cache(tmp_path):
    shutil.copytree(
        ROOT / "kpconv", tmp_path / "kpconv", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files in the place of the folders stop even the superuser from writing there.
    for blocked in (tmp_path / "kpconv/ops/cpu/__pycache__", tmp_path / "home"):
        blocked.touch()
    folders = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    env = os.environ | {"PYTHONPATH": folders, "NUMBA_CPU_NAME": "generic"}
    env |= {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    assert "child 0" in python("-c", RUN_EVERYWHERE, 2, env=env, cwd=ROOT / "tests").stdout
    assert not list(tmp_path.rglob("*.nbi"))


FIRST_CALLS = """
import os, torch, kpconv.ops

torch.set_num_threads(1)
x, wrong = torch.rand(200_000), 0
for _ in range(500):
    if os.fork() == 0:
        torch.set_num_threads(2)
        torch.mm(torch.ones(64, 64), torch.ones(64, 64)), x + 1  # Wakes the threads.
        os._exit(not torch.equal(x.sqrt(), x.sqrt()))
    wrong += os.wait()[1] != 0
print(wrong)
"""


@pytest.mark.slow
def test_the_first_square_root_of_a_process_is_as_exact_as_the_next():
    """Left to itself, torch gets it wrong in about one process of a hundred on an Intel Xeon."""
    assert python("-c", FIRST_CALLS).stdout.strip() == "0"
