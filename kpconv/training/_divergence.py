"""What is left behind when a loss is not finite: the batch, and the layer to blame."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.errors import ModelError
from kpconv.io._atomic import write_atomically
from kpconv.training._ranks import Ranks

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
