"""The places where a model was unsure, which only its labelling can tell."""

from collections import Counter, defaultdict

import numpy as np

from kpconv.data.labels import LAS_VEGETATION
from kpconv.products.codes import name_of_code
from kpconv.products.pixels import Pixels
from kpconv.products.places import Place

SQUARE = 10  # metres
_AROUND = [complex(i, j) for i in range(-2, 3) for j in range(-2, 3)]  # in squares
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
        found, left, side = list[Place](), dict(self._wrong), SQUARE / metres_in_unit
        while left and len(found) < _MOST_PLACES:
            # The worst square takes those around it along, since one look shows them all.
            worst = max(left, key=left.__getitem__)
            squares = [worst + step for step in _AROUND if worst + step in left]
            cost = float(f"{sum(map(left.pop, squares)) / density:.3g}")
            codes = sum((self._codes[square] for square in squares), Counter[int]())
            taken = " or ".join(
                "vegetation" if code in LAS_VEGETATION else name_of_code(code, names)
                for code, _ in codes.most_common(2)
            )
            words = f"{unsure_of(codes.total())}, which it took for {taken}."
            corners = np.column_stack([np.real(squares), np.imag(squares)])
            box = tuple((np.append(corners.min(axis=0), corners.max(axis=0) + 1) * side).tolist())
            x, y = (worst.real + 0.5) * side, (worst.imag + 0.5) * side
            found.append(Place("doubt", cost, words, x, y, box))
        return found


def unsure_of(points: int) -> str:
    return f"The model is unsure of {points:,} point{'' if points == 1 else 's'}"


def still_open(doubts: list[Place], before: Pixels, after: Pixels) -> list[Place]:
    """Less those where the classes have been corrected, since someone has looked there."""

    def is_unchanged(place: Place) -> bool:
        low, high = np.floor(after.places(np.reshape(place.box, (2, 2)))).astype(int)
        return all(
            np.array_equal(before.window(layer, low, high), after.window(layer, low, high))
            for layer in ("count", "top", "canopy")
        )

    return list(filter(is_unchanged, doubts))
