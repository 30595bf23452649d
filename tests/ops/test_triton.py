"""The GPU kernels: in Triton's interpreter, compiled ahead of time, and on a GPU if there is one.

Triton chooses between interpreting and compiling when it is imported, so each has its own process.
"""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_matches, prepare_tiny, python
from test_depthwise import LAYERS, results
from test_depthwise import case as depthwise_case
from test_kpconvx_paper import check_the_authors_numbers
from test_ops import VARIANTS, assert_backends_agree, case

from kpconv import ModelTester, ModelTrainer, ops
from kpconv.model.loading import build_network
from kpconv.ops import dispatch, fallback
from kpconv.ops.convolution import CONVOLVE
from kpconv.ops.depthwise import ASSIGN, DEPTHWISE, Assignment
from kpconv.ops.pool import UPSAMPLE

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def check_kernels(device):
    def on_device(**sizes):
        return {
            name: a.detach().to(device).requires_grad_(a.requires_grad) if torch.is_tensor(a) else a
            for name, a in case(queries=9, **sizes).items()
        }

    assert set(dispatch.find_faults(torch.device(device)).values()) == {None}
    for influence, aggregation in VARIANTS:
        for deformed in (False, True):
            arguments = on_device(deformed=deformed)
            assert_backends_agree(
                ops.convolve, **arguments, influence=influence, aggregation=aggregation
            )
    wide = on_device(channels=150, kernel_size=19, deformed=True)
    wide["neighbors"] = wide["neighbors"].long()
    assert_backends_agree(ops.convolve, **wide)
    for pool in (ops.max_pool, ops.upsample):
        assert_backends_agree(pool, wide["x"], wide["neighbors"])

    for layer_type, channels in zip(LAYERS, (7, 48, 20), strict=True):
        layer, *inputs = (part.to(device) for part in depthwise_case(layer_type, channels, 70, 5))
        with ops.use_backend("reference"):
            expected = results(layer, *inputs)
        assert "Depthwise" in layer(*inputs).grad_fn.name()
        for got, wanted in zip(results(layer, *inputs), expected, strict=True):
            assert_matches(got, wanted)

    narrow = wide | {name: wide[name].bfloat16() for name in ("x", "weights")}
    outs = [ops.convolve(**arguments) for arguments in (narrow, wide)]
    assert outs[0].dtype == torch.bfloat16
    inputs = [wide["x"], wide["weights"], wide["kernel_points"]]
    for low, high in zip(
        *([out, *torch.autograd.grad(out.sum(), inputs)] for out in outs), strict=True
    ):
        assert_matches(low.float(), high, 3e-2)
    assert all(fallback.TRIED.values())  # None of that was plain torch, standing in.


def check_a_late_failure():
    """The examples pass, and then a kernel of the backward pass fails at one width."""
    from kpconv.ops.triton import convolution

    def launch(kernel, grid, *arguments, real=convolution.launch, **constants):
        if constants["C"] == 24 and "WANTS_X" in constants:
            raise RuntimeError("out of resource: shared memory")
        real(kernel, grid, *arguments, **constants)

    convolution.launch = launch
    for channels in (24, 8, 24):
        assert_backends_agree(ops.convolve, **case(queries=9, channels=channels))
    assert sorted(fallback.TRIED.values()) == [False, True]


def compile_kernels():
    """Builds exactly the variants that the launchers ask for."""
    import triton
    from triton.backends.compiler import GPUTarget

    from kpconv.ops.triton import convolution, depthwise, pool

    types = {
        torch.float32: "*fp32",
        torch.bfloat16: "*bf16",
        torch.int32: "*i32",
        int: "i32",
        float: "fp32",
    }

    def compile_instead(kernel, grid, *arguments, num_warps=4, **constants):
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in named.items() if value is None}
        signature = {
            name: "constexpr"
            if name in constants
            else types[getattr(named[name], "dtype", type(named[name]))]
            for name in kernel.arg_names
        }
        # Otherwise it would be compiled again for each batch.
        numbers = {name for name, kind in signature.items() if kind == "i32"}
        assert numbers == set(kernel.do_not_specialize) and "H" not in constants
        for capability in (80, 90):
            source = triton.compiler.ASTSource(kernel, signature, constants)
            built = triton.compile(
                source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}
            )
            assert built.asm["cubin"]
            assert built.metadata.shared <= 48 * 1024
            print(f"{kernel.__name__} sm_{capability}")

    convolution.launch = depthwise.launch = pool.launch = compile_instead
    for (influence, aggregation), deformed, dtype in [
        (VARIANTS[0], False, torch.float32),
        (VARIANTS[0], True, torch.bfloat16),
        (VARIANTS[3], True, torch.float32),
        (VARIANTS[5], False, torch.bfloat16),
    ]:
        arguments = case(channels=128 if deformed else 5, deformed=deformed)
        x = arguments["x"] = arguments["x"].to(dtype)
        ops.convolve(**arguments, influence=influence, aggregation=aggregation).sum().backward()
        ops.max_pool(x, arguments["neighbors"]).sum().backward()
        ops.upsample(x, arguments["neighbors"]).sum().backward()
    for dtype in (torch.float32, torch.bfloat16):
        ungated, _, gated = DEPTHWISE.examples(dispatch.Random(torch.device("cpu"), dtype))
        for x, weights, (table, nearest, strengths), *gates in (ungated, gated):
            assignment = Assignment(table, nearest.int(), strengths)
            depthwise.convolve_depthwise(x, weights, assignment, *gates).sum().backward()
    depthwise.assign_neighbors(*ASSIGN.examples(dispatch.Random(torch.device("cpu")))[0])
    ops.nearest_to_kernel(
        *(case(deformed=True)[n] for n in ("queries", "supports", "neighbors", "kernel_points"))
    )
    assert all(fallback.TRIED.values())


@pytest.fixture
def triton_process(tmp_path):
    def run(*arguments, **variables):
        variables |= {"KPCONV_BACKEND": "triton", "TRITON_CACHE_DIR": str(tmp_path)}
        return python(
            *arguments, env=os.environ | variables, cwd=ROOT / "tests/ops", timeout=900
        ).stdout

    return run


@pytest.mark.slow
def test_interpreted_kernels_match_the_reference(triton_process):
    code = "import sys, test_triton; test_triton.check_kernels('cpu'); print(*sys.modules)"
    modules = triton_process("-c", code, TRITON_INTERPRET="1").split()
    assert "kpconv.ops.triton.convolution" in modules


@pytest.mark.slow
def test_interpreted_kernels_match_the_original(triton_process, real_data):
    """A rigid layer and a deformable one. The rest are held to the reference, which is quicker."""
    cases = "matches_the_original and fused and (linear_sum or modulated)"
    selection = ["test_ops.py", "-k", cases, "-p", "no:cacheprovider"]
    said = triton_process(
        "-m", "pytest", *selection, TRITON_INTERPRET="1", KPCONV_TEST_DATA=str(real_data)
    )
    assert "2 passed" in said


def check_the_papers_network(real_data, folder):
    from kpconv.ops.triton import depthwise, pool

    # The interpreter is slow for each program, and the stem has one for each point.
    CONVOLVE.families, depthwise._BLOCK, pool._BLOCK = (), 16_384, 16_384
    check_the_authors_numbers(dict(np.load(f"{real_data}/reference/kpconvx.npz")), Path(folder))


@pytest.mark.slow
def test_interpreted_kernels_match_the_kpconvx_authors(triton_process, real_data, tmp_path):
    code = "import sys, test_triton; test_triton.check_the_papers_network(*sys.argv[1:])"
    code += "; print(*sys.modules)"
    modules = triton_process("-c", code, real_data, tmp_path, TRITON_INTERPRET="1").split()
    assert {"kpconv.ops.triton.depthwise", "kpconv.ops.triton.pool"} <= set(modules)


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper(triton_process):
    built = set(
        triton_process("-c", "import test_triton; test_triton.compile_kernels()").splitlines()
    )
    kernels = ("sum_features", "spread_gradients", "find_nearest", "take_maxima", "add_to_sources")
    kernels += ("find_kernel_points", "sum_neighbors", "spread_to_neighbors")
    assert built == {f"{kernel} sm_{capability}" for kernel in kernels for capability in (80, 90)}


def broken(*arguments):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (broken, "RuntimeError: ptxas failed"),
        (lambda x, rows: x.new_ones(6, 8), "upsample differs"),
    ],
)
def test_a_faulty_kernel_is_found_and_reported(cli, monkeypatch, caplog, kernel, message):
    monkeypatch.setattr("kpconv.ops.cpu.pool.upsample", kernel)
    with caplog.at_level(logging.WARNING), torch.inference_mode():
        assert not dispatch._works.__wrapped__(UPSAMPLE, torch.device("cpu"), torch.float32, ())
    assert message in caplog.text
    assert re.search(f"FAULT: .*{message}", cli("doctor", status=1).out)


def test_the_doctor_names_the_live_back_ends(cli):
    said = cli("doctor").out
    assert "C++ extension" in said
    assert "match the reference" in said
    assert all(op.name in said for op in dispatch.OPS if "cpu" in op.families)


@pytest.mark.gpu
@needs_gpu
def test_kernels_match_the_reference_on_a_gpu():
    assert CONVOLVE.is_fused([torch.zeros(1, device="cuda")])
    check_kernels("cuda")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_converges_on_a_gpu(survey, tmp_path, precision):
    config, training, validation = prepare_tiny(survey, steps_per_epoch=150, precision=precision)
    net = build_network(config)
    ModelTrainer(net, config, device="cuda", out=tmp_path).train(training, validation)
    assert ModelTester(net, config, device="cuda").test(validation).accuracy > 0.9


@pytest.mark.slow
def test_a_kernel_that_fails_at_a_real_width_gives_way_to_plain_torch(triton_process):
    code = "import logging, test_triton as t; logging.basicConfig(stream=__import__('sys').stdout)"
    said = triton_process("-c", f"{code}; t.check_a_late_failure()", TRITON_INTERPRET="1")
    assert said.count("shared memory). Using plain torch") == 1
