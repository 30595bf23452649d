"""The standard KPFCNN, against itself on the dense reference back end."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from harness import (
    CELL,
    OURS,
    Result,
    make_optimizer,
    race,
    require,
    require_close,
    stacked_spheres,
)
from torch.utils.flop_counter import FlopCounterMode

from kpconv import Batch, Config, ops
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.crops import Crop
from kpconv.data.proposal import neighbor_limits
from kpconv.datasets.dataset import DECODER, DEFORMABLE_ENCODER, RIGID_ENCODER
from kpconv.model.loading import build_network
from kpconv.nn.plan import plan_for

BASELINE = "dense reference"
_ROUNDS = 5


def standard_config(deformable: bool) -> Config:
    config = Config(
        architecture=(DEFORMABLE_ENCODER if deformable else RIGID_ENCODER) + DECODER,
        width=128,
        classes=list(range(13)),
        features=list("abcde"),
        cell_size=CELL,
        optimizer="sgd",
    )
    limits = stacked_spheres()[2]
    if deformable:  # Its last two levels search a wider ball.
        limits[3:] = neighbor_limits(_crops(1), config)[3:]
    return config.replace(neighbor_limits=limits)


def _crops(copies: int, points_each: int | None = None) -> list[Crop]:
    points, lengths, _ = stacked_spheres(copies)
    rng, crops = np.random.default_rng(0), []
    for xyz in np.split(points, lengths.cumsum()[:-1]):
        xyz = xyz[:points_each]
        features, labels = rng.normal(size=(len(xyz), 5)), rng.integers(13, size=len(xyz))
        crops.append(
            Crop(0, np.arange(len(xyz)), np.zeros(3), xyz, features, labels, np.ones(len(xyz)))
        )
    return crops


def standard_batch(config: Config, copies: int = 1, points_each: int | None = None) -> Batch:
    crops = _crops(copies, points_each)
    return stack_crops(crops, [Augmentation()] * len(crops), config)


def make_step(
    config: Config, batch: Batch, device: torch.device
) -> tuple[torch.nn.Module, Callable]:
    """The trainer's own step. Its rate is zero, so that every round meets the same weights."""
    net = build_network(config).to(device)
    return net, functools.partial(make_optimizer(net, config, device).step, [batch.to(device)], 0.0)


@functools.cache
def _subject(deformable: bool, device: torch.device) -> tuple[torch.nn.Module, Callable, Batch]:
    config = standard_config(deformable)
    batch = standard_batch(config)
    return *make_step(config, batch, device), batch.to(device)


def _work(
    backend: str, deformable: bool, training: bool, device: torch.device, answers: bool = False
) -> torch.Tensor | None:
    """A step or an inference. With `answers`, returns its gradients or its logits."""
    net, step, batch = _subject(deformable, device)
    with ops.use_backend(backend), torch.set_grad_enabled(training):
        net.train(training)
        out = step() if training else plan_for(net)(batch)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if not answers:
        return None
    return (torch.cat([p.grad.flatten() for p in net.parameters()]) if training else out).cpu()


def _on_both(baseline: ProcessPoolExecutor, *work: object) -> dict[str, Callable]:
    return {
        OURS: functools.partial(_work, "fused", *work),
        BASELINE: lambda **options: baseline.submit(_work, "reference", *work, **options).result(),
    }


def _weight_flops(net: torch.nn.Module, batch: Batch) -> int:
    """Of the plain network's products with its weights: one forward and two backward."""
    with FlopCounterMode(display=False) as counter, ops.use_backend("reference"), torch.no_grad():
        net.eval()(batch)
    counts = counter.get_flop_counts()["Global"]
    return 3 * sum(flops for op, flops in counts.items() if op != torch.ops.aten.bmm)


def _race_steps(
    baseline: ProcessPoolExecutor, deformable: bool, device: torch.device
) -> Iterator[Result]:
    kind, (net, _, batch) = "deformable" if deformable else "rigid", _subject(deformable, device)
    contenders = _on_both(baseline, deformable, True, device)
    ours, theirs = (contender(answers=True) for contender in contenders.values())
    require(bool((ours - theirs).norm() < 1e-2 * theirs.norm()), f"{kind} gradients")

    square = torch.randn(2048, 2048, device=device)
    flops, product = _weight_flops(net, batch), "its FLOPs in torch.mm"
    result = race(
        f"Standard {kind} KPFCNN, training step",
        contenders | {product: lambda: square @ square},
        _ROUNDS,
    )
    result.samples[product] = [
        seconds * flops / (2 * 2048**3) for seconds in result.samples[product]
    ]
    result.notes = {
        "GFLOP": flops / 1e9,
        "M parameters": sum(p.numel() for p in net.parameters()) / 1e6,
    }
    yield result
    if not deformable:
        contenders = _on_both(baseline, deformable, False, device)
        require_close(*(contender(answers=True) for contender in contenders.values()), "logits")
        yield race("Standard rigid KPFCNN, inference", contenders, _ROUNDS)


def run(device: torch.device) -> Iterator[Result]:
    # The baseline has a process of its own, so that neither meets the other's freed memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as baseline:
        for deformable in (False, True):
            yield from _race_steps(baseline, deformable, device)
