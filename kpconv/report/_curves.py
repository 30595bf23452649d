"""Runs side by side, as curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from kpconv.inference._scoring import output_names
from kpconv.report._history import History, read_history
from kpconv.report._picture import add_key
from kpconv.report._saving import check_target, png_of, save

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
    for number, run in enumerate(runs):
        size = max(1, len(run.epochs) // _POINTS_ON_A_CURVE)
        epochs, losses, durations = (
            values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
            for values in (run.epochs, run.losses, np.diff(run.seconds, prepend=0))
        )
        loss.plot(epochs, losses, color=f"C{number}")
        # The first steps hold the start-up, or no time at all.
        speed.plot(epochs[1:], 1 / np.maximum(durations[1:], 1e-3), color=f"C{number}")
        _plot_by_epoch(score, run.mious, number)
    _style(loss, "Training loss")
    _style(score, "Validation mIoU")
    _style(speed, "Steps a second")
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
    marker = "." if len(values) < 40 else ""
    axes.plot(np.arange(len(values)) + 1, values, marker=marker, color=f"C{number}")


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel("epoch", color="0.4")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")


def _add_legend(figure: Figure, runs: Sequence[History]) -> None:
    lines = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
    add_key(figure, lines, [run.name for run in runs], _ACROSS)
