"""What the logs of runs say, whether we or the original wrote them, and their curves."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from kpconv.config import Config
from kpconv.errors import KPConvError, ModelError
from kpconv.metrics import Scores
from kpconv.model.original import PARAMETERS, read_parameters
from kpconv.model.settings_file import read_settings
from kpconv.report.picture import add_key, check_target, png_of, save
from kpconv.scoring.tester import output_names
from kpconv.training.run_folder import SETTINGS, TRAINING_LOG, VALIDATION_LOSS

_TRAINING_COLUMNS = 6
_ROUNDING = 1.1e-3  # of a value and of a mean, each to three decimals
_FEWEST_TO_JUDGE, _LEVEL = 4, 0.02  # validations; a change of the mIoU that is only noise


@dataclass(frozen=True)
class History:
    name: str
    epochs: np.ndarray  # for each step, how many had passed, with a fraction
    losses: np.ndarray
    seconds: np.ndarray
    classes: list[str]
    ious: np.ndarray  # (validations, classes); NaN for a class that is known to be absent
    settings: dict[str, Any]  # empty if they cannot be read
    val_losses: np.ndarray  # of a run with no class scores

    @property
    def mious(self) -> np.ndarray:
        return np.nanmean(self.ious, axis=1) if len(self.ious) else np.zeros(0)

    @property
    def final_loss(self) -> float:
        """Over the last twentieth, so that it is where the curve ends, however short the run."""
        return float(self.losses[-int(np.clip(len(self.losses) // 20, 1, 200)) :].mean())

    def verdict(self) -> str:
        """In words: whether the run has converged, and its worst class."""
        mious = self.mious
        if len(self.val_losses):
            epoch, count = self.val_losses.argmin() + 1, len(self.val_losses)
            lowest = f"{self.val_losses.min():.4g}, at epoch {epoch} of {count}"
            return f"{self.name} has no class scores. Its lowest validation loss is {lowest}."
        if len(mious) < _FEWEST_TO_JUDGE or len(self.losses) < 100:
            state = "is too short to judge: train for longer, or with a smaller steps_per_epoch"
        else:
            before, last = (part.mean() for part in np.array_split(mious, 3)[1:])
            state = "has converged: its score was level over the last third"
            if last - before > _LEVEL:
                state = (
                    f"has not converged: its score rose by {last - before:.2f} in the last third"
                )
            elif before - last > _LEVEL:
                state = f"got worse by {before - last:.2f} in the last third, so it may overfit"
        if len(mious) == 0 or np.isnan(self.ious[-1]).all():
            return f"{self.name} {state}."
        name, iou = self.classes[np.nanargmin(self.ious[-1])], np.nanmin(self.ious[-1])
        return f"{self.name} {state}. Its worst class is {name}, with an IoU of {iou:.2f}."


def read_history(run: Path, name: str) -> History:
    if not (run / TRAINING_LOG).is_file():
        raise ModelError(f"{run} is not a run folder: it has no {TRAINING_LOG}.")
    steps = _read_rows(run / TRAINING_LOG).reshape(-1, _TRAINING_COLUMNS)
    epochs = steps[:, 0] + steps[:, 1] / (steps[:, 1].max(initial=0) + 1)
    # The original starts its clock again when it resumes.
    seconds = np.diff(steps[:, 5], prepend=0).clip(min=0).cumsum()
    ious = _read_rows(run / "val_IoUs.txt")
    if len(confusions := _read_rows(run / "val_confs.txt")):
        size = math.isqrt(confusions.shape[1])
        by_epoch = [Scores([*map(str, range(size))], row.reshape(size, size)) for row in confusions]
        ious = np.array([list(scores.iou.values()) for scores in by_epoch], float)
    settings, val_losses = _read_settings(run, ious.shape[1]), _read_rows(run / VALIDATION_LOSS)
    names, present = _column_names(settings, ious.shape[1]), _present_columns(ious)
    if len(ious) and not present.any():  # All columns are alike, as when only one class is there.
        present = np.isin(names, settings.get("val_classes") or [])
        if not present.any():
            names[0], present[0] = "one that the log does not name", True
    names = list(itertools.compress(names, present))
    return History(
        name, epochs, steps[:, 2], seconds, names, ious[:, present], settings, val_losses.ravel()
    )


def _present_columns(ious: np.ndarray) -> np.ndarray:
    """The logs give an absent class the mean of the others, which would draw a false curve."""
    if len(ious) == 0:
        return np.ones(0, bool)
    is_mean = np.abs(ious - np.nanmean(ious, axis=1, keepdims=True)) < _ROUNDING
    return ~(is_mean | np.isnan(ious)).all(axis=0)


def _read_rows(file: Path) -> np.ndarray:
    """The whole lines of numbers. A run may be writing the last one."""
    text = file.read_text(errors="replace") if file.is_file() else ""
    lines = [line.split() for line in text.splitlines()]
    rows = [words for words in lines if words and words[0] != "epochs"]
    width = _TRAINING_COLUMNS if file.name == TRAINING_LOG else len(rows[0]) if rows else 0
    if rows and not text.endswith("\n") and len(rows[-1]) < width:
        rows.pop()
    try:
        return np.array(rows, float).reshape(len(rows), width)
    except ValueError:
        raise ModelError(f"{file} is damaged: each line must hold {width} numbers.") from None


def _read_settings(run: Path, classes: int) -> dict[str, Any]:
    try:
        if (run / SETTINGS).exists():
            return Config(**read_settings(run / SETTINGS)).model_dump(mode="json")
        return read_parameters(run / PARAMETERS, classes).model_dump(mode="json")
    except (KPConvError, OSError, LookupError, ValueError):  # The curves are still worth seeing.
        return {}


def _column_names(settings: dict[str, Any], count: int) -> list[str]:
    by_category = settings.get("task") == "part_segmentation"
    names = list(
        settings["categories"] or ["shape"] if by_category else settings.get("classes", ())
    )
    return names if len(names) == count else [f"class {number}" for number in range(count)]


_POINTS_ON_A_CURVE = 120
_WIDTH = 11  # inches
_ACROSS = 4


def read_histories(runs: Sequence[Path]) -> list[History]:
    return list(map(read_history, runs, output_names(runs)))


def save_convergence(runs: Sequence[Path], out: Path) -> None:
    check_target(out, ".png")
    save(out, png_of(draw_convergence(read_histories(runs))))


def draw_convergence(runs: Sequence[History]) -> Figure:
    figure = Figure(figsize=(_WIDTH, 3.6), layout="constrained")
    loss, score, speed = figure.subplots(1, 3)
    by_loss = all(len(run.val_losses) for run in runs)
    for number, run in enumerate(runs):
        size = max(1, len(run.epochs) // _POINTS_ON_A_CURVE)
        epochs, losses, durations = (
            values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
            for values in (run.epochs, run.losses, np.diff(run.seconds, prepend=0))
        )
        loss.plot(epochs, losses, color=f"C{number}")
        # The first steps hold the start-up, or no time at all.
        speed.plot(epochs[1:], 1 / np.maximum(durations[1:], 1e-3), color=f"C{number}")
        _plot_by_epoch(score, run.val_losses if by_loss else run.mious, number)
    _style(loss, "Training loss")
    _style(score, "Validation loss" if by_loss else "Validation mIoU")
    _style(speed, "Steps a second")
    if (
        max(len(run.mious) for run in runs) < 2 and not by_loss
    ):  # One score has no range of its own.
        score.set_ylim(0, 1.02)
    loss.set_ylim(bottom=0)
    speed.set_ylim(bottom=0)
    _add_legend(figure, runs)
    return figure


def draw_classes(runs: Sequence[History]) -> Figure | None:
    """A panel for each class; None before any validation."""
    names = list(dict.fromkeys(name for run in runs for name in run.classes))
    if not names:
        return None
    rows = -(-len(names) // _ACROSS)
    figure = Figure(figsize=(_WIDTH, 2.3 * rows + 0.5), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, min(_ACROSS, len(names)), place)
        for number, run in enumerate(runs):
            if name in run.classes:
                _plot_by_epoch(axes, run.ious[:, run.classes.index(name)], number)
        _style(axes, name)
        axes.set_ylim(0, 1.02)
    _add_legend(figure, runs)
    return figure


def _plot_by_epoch(axes: Axes, values: np.ndarray, number: int) -> None:
    marker = "o" if len(values) < 4 else "." if len(values) < 40 else ""
    axes.plot(np.arange(len(values)) + 1, values, marker=marker, color=f"C{number}")


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel("epoch", color="0.4")
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")


def _add_legend(figure: Figure, runs: Sequence[History]) -> None:
    lines = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
    add_key(figure, lines, [run.name for run in runs], _ACROSS)
