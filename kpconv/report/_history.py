"""What a run's logs say, whether we or the original wrote them."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.errors import KPConvError, ModelError
from kpconv.metrics import Scores
from kpconv.model._original import PARAMETERS, read_parameters
from kpconv.model._settings_file import read_settings
from kpconv.training._run_folder import SETTINGS, TRAINING_LOG

_TRAINING_COLUMNS = 6
_ROUNDING = 1.1e-3  # of a value and of a mean, each to three decimals


@dataclass(frozen=True)
class History:
    name: str
    epochs: np.ndarray  # for each step, how many had passed, with a fraction
    losses: np.ndarray
    seconds: np.ndarray
    classes: list[str]
    ious: np.ndarray  # (validations, classes); NaN for a class that is known to be absent

    @property
    def mious(self) -> np.ndarray:
        return np.nanmean(self.ious, axis=1) if len(self.ious) else np.zeros(0)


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
    names, present = _column_names(run, ious.shape[1]), _present_columns(ious)
    names = list(itertools.compress(names, present))
    return History(name, epochs, steps[:, 2], seconds, names, ious[:, present])


def _present_columns(ious: np.ndarray) -> np.ndarray:
    """The logs give an absent class the mean of the others, which would draw a false curve."""
    if len(ious) == 0:
        return np.ones(0, bool)
    is_mean = np.abs(ious - np.nanmean(ious, axis=1, keepdims=True)) < _ROUNDING
    absent = (is_mean | np.isnan(ious)).all(axis=0)
    return ~absent | absent.all()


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


def _column_names(run: Path, count: int) -> list[str]:
    try:
        if (run / SETTINGS).exists():
            settings = read_settings(run / SETTINGS)
        else:
            settings = read_parameters(run / PARAMETERS, count).model_dump()
        by_category = settings["task"] == "part_segmentation"
        names = list(settings["categories"] or ["shape"] if by_category else settings["classes"])
    except (KPConvError, OSError, LookupError, ValueError):  # The curves are still worth seeing.
        names = []
    return names if len(names) == count else [f"class {number}" for number in range(count)]
