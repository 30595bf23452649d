"""What a GPU or a Mac needs of the code, as far as a processor can show it."""

import collections
import contextlib
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchgen
import yaml
from helpers import optimizer_for, prepare_tiny, python
from torch.utils._python_dispatch import TorchDispatchMode

from kpconv import Batch
from kpconv.data import batches
from kpconv.data.sampling import PotentialSampler
from kpconv.model.loading import build_network
from kpconv.ops import dispatch, use_backend
from kpconv.ops.convolution import CONVOLVE


def test_each_type_and_variant_is_checked_before_its_first_use(monkeypatch):
    checked = []
    monkeypatch.setattr(dispatch, "_works", lambda *arguments: not checked.append(arguments[2:]))
    cuda, choices = torch.device("cuda", 1), ("gaussian", "closest")
    assert CONVOLVE._passes(cuda, [torch.zeros(1, dtype=torch.bfloat16)], choices)
    assert set(checked) == {(torch.float32, choices), (torch.bfloat16, choices)}


def test_a_fault_in_one_variant_is_found_there_alone(monkeypatch):
    def wrong_if_gaussian(*arguments):
        return CONVOLVE.reference(*arguments) * (1 + ("gaussian" in arguments[-2:]))

    monkeypatch.setattr(CONVOLVE, "operator", wrong_if_gaussian)
    cpu = torch.device("cpu")
    assert CONVOLVE.find_fault(cpu, choices=("linear", "closest")) is None
    assert "gaussian closest" in CONVOLVE.find_fault(cpu, choices=("gaussian", "closest"))
    assert "gaussian" in CONVOLVE.find_fault(cpu)


@pytest.mark.parametrize("cores", [1, 8])
def test_crops_are_chosen_off_the_training_thread_and_alike(survey, monkeypatch, cores):
    def first_epoch():
        loader = prepare_tiny(survey, sampling="potentials")[1]
        threads.clear()
        return [batch.cells.tolist() for batch in loader]

    draw, threads = PotentialSampler.draw, set()
    monkeypatch.setattr(
        PotentialSampler, "draw", lambda *a: threads.add(threading.current_thread()) or draw(*a)
    )
    expected = first_epoch()
    monkeypatch.setattr(batches, "available_cores", lambda: cores)
    assert first_epoch() == expected
    assert threads and threading.main_thread() not in threads


def test_copies_use_the_ranks_own_gpu_and_one_stream(monkeypatch):
    cuda, tensor, device = mock.Mock(), mock.Mock(), torch.device("cuda", 3)
    cuda.stream.return_value = contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(Batch, "pin_memory", lambda batch: cuda.pin() and batch)
    for _ in range(3):
        batches.to_device(Batch(tensor, [], [], [], [], [], fields={"width": tensor}), device)
    batches._copy_stream.cache_clear()
    assert cuda.mock_calls[0] == mock.call.set_device(device)
    assert (cuda.Stream.call_count, tensor.to().record_stream.call_count) == (1, 6)


@pytest.fixture(scope="module")
def runs_on_mps():
    """From the table that torch is generated from."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {e["func"].split("(")[0]: e for e in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def runs(name):
        entry = entries[name]
        keys = " ".join(entry.get("dispatch", {}))
        if "MPS" in keys.replace("SparseMPS", "") or "Composite" in keys:
            return True
        return runs(entry["structured_delegate"]) if "structured_delegate" in entry else not keys

    return runs


@pytest.mark.parametrize(
    "network", ["kpconvd_context", "kpconvx", "kpconvx_paper", "kpconv_deformable", "pointnet2"]
)
def test_every_operator_of_a_plain_step_exists_on_mps(survey, runs_on_mps, network, monkeypatch):
    used = collections.defaultdict(set)

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            out = operator(*arguments, **(options or {}))
            if operator.namespace == "aten":
                used[operator.name().removeprefix("aten::")].add(getattr(out, "dtype", None))
            return out

    losses = {"label_smoothing": 0.1, "focal_gamma": 1, "lovasz_weight": 1}
    config, loader, _ = prepare_tiny(survey, network=network, crop_radius=4, width=16, **losses)
    # Only CUDA and a few others have torch's `foreach` kernels.
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_, **__: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: False)
    optimizer, batch = optimizer_for(build_network(config), config), loader.sample()
    with use_backend("reference"), Recording():
        assert not optimizer.step([batch], 0.01).failed
    assert not runs_on_mps("linalg_eig") and len(used) > 30
    assert [name for name, types in used.items() if torch.float64 in types] == []
    assert [name for name in used if not runs_on_mps(name)] == []


@pytest.mark.slow
def test_a_mac_gets_a_threading_layer_without_openmp():
    code = (
        "import sys, numba, kpconv.ops.cpu; sys.platform = 'darwin';"
        "import kpconv.ops.cpu.launcher; print(numba.config.THREADING_LAYER_PRIORITY[0])"
    )
    assert python("-c", code).stdout.strip() == "workqueue"


@pytest.mark.slow
def test_the_doctor_times_both_paths_and_sees_a_disagreement(cli, monkeypatch):
    monkeypatch.setattr("kpconv.doctor.timing._SMALL", ("kpconvd_context",))
    assert cli("doctor", "--bench").out.split()[-1] == "yes"
    monkeypatch.setattr("kpconv.doctor.installation.check_installation", tuple)
    monkeypatch.setattr("kpconv.ops.cpu.dense.linear", lambda x, weight: x @ weight.T.flip(0))
    assert cli("doctor", "--bench", status=1).out.split()[-1] == "NO"
