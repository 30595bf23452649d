"""The places where a model was unsure, which only its labelling can tell."""

from collections import Counter, defaultdict

import numpy as np

from kpconv.data.labels import LAS_VEGETATION
from kpconv.products.codes import name_of_code
from kpconv.products.pixels import Pixels
from kpconv.products.places import Place

SQUARE = 10  # metres
_UNSURE = 0.6  # a confidence
_MOST_PLACES = 30  # of a tile


class Doubts:
    """Of one tile, gathered in squares."""

    def __init__(self) -> None:
        self._wrong = defaultdict[complex, float](float)  # how many points are likely to be
        self._codes = defaultdict[complex, Counter[int]](Counter)

    def add(self, points: np.ndarray, confidence: np.ndarray, metres_in_unit: float) -> None:
        unsure = np.flatnonzero((confidence < _UNSURE) & points["is_real"] & ~points["is_kept"])
        xy, codes = points["xyz"][unsure, :2] * metres_in_unit, points["code"]
        squares, owners = np.unique(xy // SQUARE @ [1, 1j], return_inverse=True)
        for square, wrong in zip(squares, np.bincount(owners, 1 - confidence[unsure]), strict=True):
            self._wrong[square] += wrong
        pairs, counts = np.unique(owners * 256 + codes[unsure], return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self._codes[squares[pair // 256]][pair % 256] += count

    def places(self, density: float, metres_in_unit: float, names: dict[int, str]) -> list[Place]:
        """A place costs the square metres that its wrong points are likely to cover."""
        found = []
        for square in sorted(self._wrong, key=lambda square: -self._wrong[square])[:_MOST_PLACES]:
            low, side = np.array([square.real, square.imag]), SQUARE / metres_in_unit
            codes = self._codes[square]
            taken = " or ".join(
                "vegetation" if code in LAS_VEGETATION else name_of_code(code, names)
                for code, _ in codes.most_common(2)
            )
            words = f"The model is unsure of {codes.total():,} points, which it took for {taken}."
            cost = float(f"{self._wrong[square] / density:.3g}")
            box = tuple((np.append(low, low + 1) * side).tolist())
            x, y = ((low + 0.5) * side).tolist()
            found.append(Place("doubt", cost, words, x, y, box))
        return found


def still_open(doubts: list[Place], before: Pixels, after: Pixels) -> list[Place]:
    """Less those where the classes have been corrected, since someone has looked there."""

    def is_unchanged(place: Place) -> bool:
        low, high = np.floor(after.places(np.reshape(place.box, (2, 2)))).astype(int)
        return all(
            np.array_equal(before.window(layer, low, high), after.window(layer, low, high))
            for layer in ("count", "top", "canopy")
        )

    return list(filter(is_unchanged, doubts))
