"""Peak memory, and how it and the time grow with the points. Each is measured in a new process."""

import functools
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import OURS, Result, race
from network_cases import BASELINE, make_step, standard_batch, standard_config

from kpconv import ops


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(
    backend: str, copies: int, steps: int, device: torch.device
) -> tuple[float, list[float]]:
    """The MB that steps add, and their seconds. Linux only, on a CPU."""
    config = standard_config(deformable=False)
    batch = standard_batch(config, copies)
    with ops.use_backend(backend):
        _, step = make_step(config, batch, device)
        # A small step first brings in the kernels, the gradients and the optimizer's state.
        step.func([standard_batch(config, points_each=50).to(device)], 0.0)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before, peak = (
                torch.cuda.memory_allocated(device),
                functools.partial(torch.cuda.max_memory_allocated, device),
            )
        else:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before, peak = _resident_bytes("VmRSS"), functools.partial(_resident_bytes, "VmHWM")
        seconds = race("", {"step": step}, steps).samples["step"]
    return (peak() - before) / 1e6, seconds


def _in_new_process(*arguments: object) -> tuple[float, list[float]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def run(device: torch.device) -> Iterator[Result]:
    by_copies = {copies: _in_new_process("fused", copies, 3, device) for copies in (1, 3, 10)}
    peaks = {OURS: [by_copies[1][0]], BASELINE: [_in_new_process("reference", 1, 1, device)[0]]}
    yield Result("Peak memory added by a step of the standard rigid KPFCNN", peaks, "MB")
    times = {f"{copies}x the points": seconds[1:] for copies, (_, seconds) in by_copies.items()}
    yield Result("Time of a step as the batch grows", times)
    peaks = {f"{copies}x the points": [peak] for copies, (peak, _) in by_copies.items()}
    yield Result("Peak memory as the batch grows", peaks, "MB")
