"""What helps to understand a run: why it diverged, its kernels and its memory."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.cloud import Cloud
from kpconv.errors import ModelError
from kpconv.io import write_cloud
from kpconv.io.files import write_atomically
from kpconv.nn import KPConv
from kpconv.training.ranks import Ranks

_log = logging.getLogger(__name__)

_REPLAY_FILE = "bad_batch.pt"


def explain_divergence(
    net: nn.Module, batches: Sequence[Batch], folder: Path, ranks: Ranks, when: str
) -> ModelError:
    places = ranks.to_first((_first_bad_place(net, batches), [vars(b.to("cpu")) for b in batches]))
    place = ranks.from_first(next((found for found, _ in places if found), _bad_gradient(net)))
    if ranks.is_first:
        everyones = [batch for _, of_rank in places for batch in of_rank]
        with write_atomically(folder / _REPLAY_FILE) as stream:
            torch.save({"batches": everyones, "model_state_dict": net.state_dict()}, stream)
    return ModelError(
        f"Training stopped at {when}: {place} is not finite. No checkpoint holds that step. "
        f"The batch and the weights before it are in {folder / _REPLAY_FILE}. "
        "A lower learning_rate usually helps."
    )


def _first_bad_place(net: nn.Module, batches: Sequence[Batch]) -> str | None:
    if not all(batch.features.isfinite().all() for batch in batches):
        return "an input feature"
    names = {module: name or type(net).__name__ for name, module in net.named_modules()}
    bad_layers = []

    def watch(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            bad_layers.append(names[module])

    hooks = [module.register_forward_hook(watch) for module in names]
    try:
        with torch.no_grad():
            for batch in batches:
                net(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return f"the output of the layer {bad_layers[0]}" if bad_layers else None


def _bad_gradient(net: nn.Module) -> str:
    # Gradients flow backwards, so the last bad one is nearest to the cause.
    for name, parameter in reversed(list(net.named_parameters())):
        if parameter.grad is not None and parameter.grad.isnan().any():
            return f"the gradient of {name}"
    return "the loss or its gradient"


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
