"""Objects that hear from the trainer: the user's, and our own logs."""

import json
from collections.abc import Sequence
from numbers import Real
from typing import Any

from kpconv.errors import ModelError, SettingsError
from kpconv.training.own_code import name_of, storable_state
from kpconv.training.run_folder import LOSS_TERMS, RunFolder

Logs = dict[str, float]
TERM = "loss/"  # before the name of each term of a loss

_EVENTS = ("on_start", "on_step", "on_epoch", "on_end")


class Callbacks:
    """Each has only the methods that it needs. One with a `state_dict` is saved with the run."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        for callback in callbacks:
            methods = {
                name
                for name in dir(callback)
                if name.startswith("on_") and callable(getattr(callback, name))
            }
            if isinstance(callback, type) or methods.isdisjoint(_EVENTS):
                raise SettingsError(
                    f"{name_of(callback)} is no callback. Give an object with any of the methods "
                    "on_start(trainer), on_step(trainer, logs), on_epoch(trainer, logs) and "
                    "on_end(trainer)."
                )
        self._stateful = [callback for callback in callbacks if hasattr(callback, "state_dict")]

    def tell(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if method := getattr(callback, event, None):
                method(*arguments)

    def state(self) -> list[Any]:
        return [[name_of(callback), storable_state(callback)] for callback in self._stateful]

    def restore(self, state: list[Any]) -> None:
        if len(state) != len(self._stateful):
            old = ", ".join(name for name, _ in state) or "none"
            new = ", ".join(str(name_of(callback)) for callback in self._stateful) or "none"
            raise ModelError(
                f"The run's callbacks with a state_dict were {old}, and are now {new}. Continue it "
                "from Python with the same ones, or fine-tune from it."
            )
        for callback, (_, own) in zip(self._stateful, state, strict=True):
            callback.load_state_dict(own)


class TermsLog:
    """training.txt has the original's fixed columns, so a loss's terms get a file of their own."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def on_step(self, trainer: Any, logs: Logs) -> None:
        terms = {n.removeprefix(TERM): value for n, value in logs.items() if n.startswith(TERM)}
        if terms:
            self._run.append(LOSS_TERMS, json.dumps({"step": trainer.step, "terms": terms}))


class TensorBoard:
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise SettingsError(
                "tensorboard=true needs TensorBoard: pip install tensorboard"
            ) from None
        self._open = SummaryWriter

    def on_start(self, trainer: Any) -> None:
        # What a resumed run logged beyond its checkpoint is being done again.
        self._writer = self._open(trainer.out / "tensorboard", purge_step=trainer.step + 1)

    def on_step(self, trainer: Any, logs: Logs) -> None:
        for name, value in logs.items():
            if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                self._writer.add_scalar(name, value, trainer.step)

    on_epoch = on_step

    def on_end(self, trainer: Any) -> None:
        self._writer.close()
