"""Timing in turns, and the inputs that the benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from kpconv import Config, read_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.geometry import grid_subsample
from kpconv.model.catalogue import BUILT_IN
from kpconv.runtime import claim_process
from kpconv.tasks import task_for
from kpconv.training.optimizer import Optimizer

claim_process()  # as the commands do

OURS = "kpconv"
CELL = 0.3
AERIAL_CLASSES = BUILT_IN["aerial"].classes


@dataclass
class Result:
    """Samples of one piece of work, for us and for each rival. Smaller is better."""

    work: str
    samples: dict[str, list[float]]
    unit: str = "s"
    notes: dict[str, float | str] = field(default_factory=dict)

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def as_dict(self) -> dict:
        rows = {
            name: {"median": self.median(name), "min": min(values), "max": max(values)}
            | ({"ratio": self.median(name) / self.median(OURS)} if OURS in self.samples else {})
            for name, values in self.samples.items()
        }
        return {"work": self.work, "unit": self.unit, "results": rows, **self.notes}

    def as_row(self) -> str:
        """Of a Markdown table: the work, our figure, and the others with their ratios to ours."""
        others = [
            f"{name}: {self._amount(name)}"
            + (f" ({self.median(name) / self.median(OURS):.2g}x)" if OURS in self.samples else "")
            for name in self.samples
            if name != OURS
        ]
        others += [f"{name}: {_rounded(value)}" for name, value in self.notes.items()]
        ours = self._amount(OURS) if OURS in self.samples else ""
        return f"| {self.work} | {ours} | {'; '.join(others)} |"

    def _amount(self, name: str) -> str:
        value = self.median(name)
        is_brief = self.unit == "s" and value < 1
        return f"{_rounded(1000 * value)} ms" if is_brief else f"{_rounded(value)} {self.unit}"


def _rounded(value: float | str) -> str:
    return value if isinstance(value, str) else f"{float(f'{value:.3g}'):,.10g}"


def race(work: str, contenders: dict[str, Callable[[], object]], rounds: int) -> Result:
    """Each runs once a round, so that a noisy machine slows them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.03)  # The last one's threads may still be spinning.
            start = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            samples[name].append(time.perf_counter() - start)
    return Result(work, samples)


def require(agrees: bool, what: str) -> None:
    if not agrees:
        raise SystemExit(f"The results differ, so the times would mean nothing: {what}")


def require_close(
    ours: torch.Tensor, theirs: torch.Tensor, what: str, tolerance: float = 1e-4
) -> None:
    error = float((ours - theirs).detach().abs().max() / theirs.detach().abs().max())
    require(error <= tolerance, f"{what}, by {error:.1e} of the largest value")


def real_data() -> Path | None:
    beside = Path(__file__).absolute().parents[2] / "shared"
    folder = Path(os.environ.get("KPCONV_TEST_DATA", beside))
    return folder if (folder / "reference/bench_batch.npz").exists() else None


def aerial_data() -> Path:
    if (folder := real_data()) is None:
        raise SystemExit("KPCONV_TEST_DATA must name the folder of real data.")
    return folder / "data/aerial"


def city() -> np.ndarray:
    """About 274,000 airborne points, float32 about their mean."""
    if folder := real_data():
        xyz = np.vstack(
            [read_cloud(f).xyz for f in sorted(folder.glob("data/aerial/*/city_*.laz"))]
        )
    else:
        xyz = simulate_survey(0, size=100, density=23).xyz
    return (xyz - xyz.mean(axis=0)).astype(np.float32)


def stacked_spheres(copies: int = 1) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The points, lengths and neighbour limits of six spheres of 12 m, `copies` times over."""
    if folder := real_data():
        stored = np.load(folder / "reference/bench_batch.npz")
        points, lengths, limits = (
            stored["points"],
            stored["lengths"],
            stored["neighbor_limits"].tolist(),
        )
    else:
        cells = grid_subsample(city(), CELL).points
        about = [cells - centre for centre in cells[np.linspace(0, len(cells), 8, dtype=int)[1:-1]]]
        spheres = [xyz[np.linalg.norm(xyz, axis=1) < 12] for xyz in about]
        points, lengths, limits = (
            np.vstack(spheres),
            np.array(list(map(len, spheres))),
            [23, 35, 52, 53, 44],
        )
    return np.tile(points, (copies, 1)), np.tile(lengths, copies), limits


def describe_machine(device: torch.device) -> dict[str, object]:
    processor, cpuinfo = platform.processor(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(": ")[2] if names else processor
    return {
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "data": "real" if real_data() else "simulated",
    }


def make_optimizer(net: torch.nn.Module, config: Config, device: torch.device) -> Optimizer:
    """The trainer's own, with equal weights for the classes."""
    loss = task_for(config).loss(np.ones(len(config.classes)), device)
    return Optimizer(net, config, loss, device)
