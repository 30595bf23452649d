"""A running average of a network's weights, which is what is validated and saved."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kpconv.training.callbacks import Logs


class WeightAverage:
    """A callback. The network holds the average, except while it takes its steps."""

    def __init__(self, net: nn.Module, decay: float) -> None:
        self._net, self._decay = net, decay
        self._others: dict[str, Tensor] = {}  # whichever weights the network does not hold

    def on_start(self, trainer: Any) -> None:
        # By identity, since a tensor with two names would be swapped back.
        held = {id(t): (name, t) for name, t in self._net.state_dict(keep_vars=True).items()}
        self._held = {name: t.detach() for name, t in held.values() if t.is_floating_point()}
        self._others = {
            name: self._others.get(name, tensor).to(tensor, copy=True)
            for name, tensor in self._held.items()
        }

    def on_step(self, trainer: Any, logs: Logs) -> None:
        # Early on it forgets faster, or the random start would weigh on a short run.
        decay = min(self._decay, trainer.step / (trainer.step + 9))
        torch._foreach_lerp_(list(self._others.values()), list(self._held.values()), 1 - decay)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Meanwhile, the network has the weights of its last step."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, tensor in self._held.items():
            was = tensor.clone()
            tensor.copy_(self._others[name])
            self._others[name] = was

    def state_dict(self) -> dict[str, Tensor]:
        return self._others

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._others = state
