"""How far a run has come, and the learning rate there."""

import math
import time
from dataclasses import dataclass

from kpconv.settings import Training

_DEFAULT_MINUTES = 10
_FIRST_RATE = 0.02  # of the highest


@dataclass
class Schedule:
    training: Training
    epoch: int = 0
    step: int = 0  # within the epoch
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._last_tick: float | None = None

    def tick(self) -> None:
        """Read the clock. It starts at the first call, so compiling kernels is not counted."""
        now = time.monotonic()
        self.seconds += now - (self._last_tick or now)
        self._last_tick = now

    @property
    def seconds_allowed(self) -> float:
        minutes = self.training.minutes or (math.inf if self.training.epochs else _DEFAULT_MINUTES)
        return 60 * minutes

    @property
    def done(self) -> float:
        """From 0 to 1, by the epochs or by the clock: whichever will end the run first."""
        by_epochs = self.steps / self.training.steps_per_epoch / (self.training.epochs or math.inf)
        return min(1.0, max(by_epochs, self.seconds / self.seconds_allowed))

    @property
    def steps(self) -> int:
        return self.epoch * self.training.steps_per_epoch + self.step

    def learning_rate(self) -> float:
        training, done = self.training, self.done
        if done < training.warmup:
            risen = done / training.warmup
            is_linear = training.warmup_curve == "linear"
            share = (
                _FIRST_RATE + (1 - _FIRST_RATE) * risen if is_linear else _FIRST_RATE ** (1 - risen)
            )
            return training.learning_rate * share
        if training.tenfold_decay_epochs is None:
            return training.learning_rate * _cosine(
                (done - training.warmup) / (1 - training.warmup)
            )
        # Squeezed into minutes, a decay over hundreds of epochs would leave no time to learn.
        by_the_clock = _cosine(min(self.seconds / self.seconds_allowed, 1))
        tenfolds = max(self.epoch - training.steady_epochs, 0) / training.tenfold_decay_epochs
        return training.learning_rate * 0.1**tenfolds * by_the_clock


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
