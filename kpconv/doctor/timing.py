"""`kpconv doctor --bench`: a training step on the fused and on the plain path, side by side."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.loader import make_batch
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.model.loading import build_network
from kpconv.ops import use_backend
from kpconv.runtime import autocast

HEADING = ["network", "type", "points", "fused, ms", "plain, ms", "faster", "fused, MB"]
HEADING += ["plain, MB", "difference", "agree"]
_SMALL = ("kpconvd_context", "kpconvx", "kpconvx_paper", "kpconv")
_LARGE = ("kpconvx_large", "kpconvx_paper_large")
# Of the logits and of the gradient, as vectors. Rounding flips a few maxima and activations.
_MOST_DIFFERENCE = {"float32": 0.05, "bfloat16": 0.5}
_REPEATS = 3


class _Step(NamedTuple):
    seconds: float
    megabytes: float | None  # at the peak, on a CUDA GPU
    results: tuple[Tensor, Tensor]


def compare_paths(device: torch.device) -> Iterator[tuple[list[str], bool]]:
    """A row of the table, and whether the paths agree."""
    is_cuda = device.type == "cuda"
    tile = simulate_survey(0, size=100 if is_cuda else 30, density=10)
    for network in _SMALL + _LARGE * is_cuda:
        config = Config(network=network, classes=CLASSES, features="one,returns", cell_size=0.3)
        config = config.replace(neighbor_limits=[20] * config.levels, stochastic_depth=0)
        batch = make_batch([tile], config).to(device)
        for precision in list(_MOST_DIFFERENCE)[: 1 + is_cuda]:
            fused, plain = (
                _step(config, batch, precision, name) for name in ("fused", "reference")
            )
            pairs = zip(fused.results, plain.results, strict=True)
            difference = float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
            agree = difference <= _MOST_DIFFERENCE[precision]
            row = [network, precision, f"{len(batch.features):,}"]
            row += [f"{1000 * step.seconds:,.0f}" for step in (fused, plain)]
            row += [f"{plain.seconds / fused.seconds:.1f}x"]
            row += [f"{step.megabytes:,.0f}" if step.megabytes else "-" for step in (fused, plain)]
            yield [*row, f"{difference:.0e}", "yes" if agree else "NO"], agree


def _step(config: Config, batch: Batch, precision: str, backend: str) -> _Step:
    device, times = batch.features.device, []
    net, is_cuda = build_network(config).to(device), device.type == "cuda"
    assert batch.labels is not None
    for _ in range(1 + _REPEATS):  # The first compiles.
        net.zero_grad()
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        with use_backend(backend), autocast(precision, device):
            logits = net(batch).float()
        torch.nn.functional.cross_entropy(logits, batch.labels, ignore_index=-1).backward()
        gradient = torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])
        gradient.sum().item()  # waits for the device
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated(device) / 1e6 if is_cuda else None
    return _Step(min(times[1:]), peak, (logits.detach().cpu(), gradient.cpu()))
