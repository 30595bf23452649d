"""What a run records only on request."""

import copy
import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.cloud import Cloud
from kpconv.io import write_cloud
from kpconv.nn import KPConv

_log = logging.getLogger(__name__)


def save_kernel_points(net: nn.Module, folder: Path) -> None:
    for name, layer in net.named_modules():
        if isinstance(layer, KPConv):
            write_cloud(folder / f"{name}.ply", Cloud(layer.kernel_points.cpu().numpy()))


def report_memory(net: nn.Module, batch: Batch) -> None:
    """Log what each level of one batch holds, and what it keeps for the backward pass."""
    sizes = [len(points) for points in batch.points]
    inputs = [
        [
            part[level]
            for part in (batch.points, batch.neighbors, batch.pools, batch.upsamples)
            if level < len(part)
        ]
        for level in range(len(sizes))
    ]
    net = copy.deepcopy(net)  # The pass would change the norms' statistics.
    held = [*net.state_dict().values(), *(tensor for level in inputs for tensor in level)]
    counted, kept = {tensor.untyped_storage().data_ptr() for tensor in held}, [0] * len(sizes)

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted and tensor.ndim > 1 and len(tensor) in sizes:
            counted.add(storage.data_ptr())
            kept[sizes.index(len(tensor))] += storage.nbytes()
        return tensor.detach()

    with torch.random.fork_rng([]), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        net(batch)
    lines = [
        f"  level {level}: {points:,} points, "
        f"{sum(t.nbytes for t in inputs[level]) / 1e6:.1f} MB of positions and tables, "
        f"{kept[level] / 1e6:.1f} MB kept for the backward pass"
        for level, points in enumerate(sizes)
    ]
    _log.info("Memory of the first batch:\n%s", "\n".join(lines))
