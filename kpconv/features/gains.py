"""Factors that bring a whole file's values to the scale of every other file, or set them aside."""

import logging
from typing import Protocol

import numpy as np

_log = logging.getLogger(__name__)


class Gain(Protocol):
    def add(self, values: np.ndarray) -> None:
        """Take in the values of one more chunk of the file."""

    def factor(self, file_name: str) -> float: ...


class ColorDepth:
    """Makes white 1, whether the file has fractions, 8 bits, 8 bits shifted to 16, or 16."""

    _brightest = 0.0

    def add(self, values: np.ndarray) -> None:
        self._brightest = max(self._brightest, float(values.max(initial=0)))

    def factor(self, file_name: str) -> float:
        if self._brightest == 0:
            _log.warning("%s: colour is a feature, but every point is black.", file_name)
        if self._brightest <= 255:
            return 1 if self._brightest <= 1 else 1 / 255
        return 1 / (255 * 256 if self._brightest % 256 == 0 else 65535)


class GeometricMean:
    """Makes the geometric mean 1. Unlike the plain mean, a few glints cannot move it."""

    _log_sum, _count = 0.0, 0

    def add(self, values: np.ndarray) -> None:
        logarithms = np.log(np.abs(values[values != 0], dtype=np.float64))
        self._log_sum += logarithms.sum()
        self._count += len(logarithms)

    def factor(self, file_name: str) -> float:
        return float(np.exp(-self._log_sum / max(self._count, 1)))


class PossibleReturns:
    """Every pulse has a first return and a last. Numbers that deny it are worse than none."""

    _points, _not_last, _not_first = 0, 0, 0

    def add(self, values: np.ndarray) -> None:
        self._points += len(values)
        self._not_last += int(np.count_nonzero(values[:, 0]))
        self._not_first += int(np.count_nonzero(values[:, 1]))

    def factor(self, file_name: str) -> float:
        if self._points < 100 or max(self._not_last, self._not_first) < 0.97 * self._points:
            return 1
        _log.warning(
            "%s has almost no last returns, or no first ones. Its return numbers are set aside.",
            file_name,
        )
        return 0
