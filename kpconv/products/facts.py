"""What a delivery notes of each tile: for its report, and to tell what an edit has outdated."""

from typing import Any

import numpy as np
import pydantic

from kpconv.products.doubts import SQUARE, unsure_of
from kpconv.products.places import Place

FORMAT_VERSION = 4

_Pair = tuple[float, float]


class Facts(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    resolution: float  # in metres
    is_proposed: bool = True  # whether the resolution was, and not given
    side: float  # of a pixel, in the tile's unit
    crs: str | None  # of all its products
    scales: _Pair  # the metres in a unit of the map, and of height
    window: tuple[tuple[int, int], tuple[int, int]] = (
        (0, 0),
        (0, 0),
    )  # its first pixel, and the one after its last
    box: tuple[_Pair, _Pair] | None = None  # of its points, without the noise

    density: float = 0
    counts: dict[int, int] = {}  # the points of each code
    kept: list[int] = []  # the codes that came from the supplier, and not from a model
    names: dict[int, str] = {}  # of the codes that a model or a user has named
    doubts: list[Place] = []
    blunders: list[Place] = []
    steps: list[Place] = []  # between flight strips

    laz: str | None = None  # the SHA-256 of the file that the rest was made from
    edits: list[str] = []  # the digests of the strokes that it has taken, or of whole files of them
    sums: dict[str, str] = {}  # a digest of each block of its own pixels
    marks: dict[str, list[str]] = {}  # for each block of its rasters, from `Scene.marks`

    def but(self, **changes: Any) -> "Facts":
        return Facts(**dict(self) | changes)

    @property
    def points(self) -> int:
        return sum(self.counts.values())

    @property
    def bounds(self) -> np.ndarray:
        """(2, 2): the corners of its rasters."""
        return np.array(self.window) * self.side


def upgrade_3(stored: dict[str, Any]) -> Facts:
    """Its pixels have no roofs, and its rasters have pits, so the tile is to be read again."""
    return Facts(**stored).but(format_version=FORMAT_VERSION, laz=None, sums={}, marks={})


def upgrade(stored: dict[str, Any], side: float, corners: np.ndarray, crs: str | None) -> Facts:
    """Of version 1 or 2, with what the tile's rasters say of their grid."""
    across, up = stored["scales"]

    def place(kind: str, cost: float, words: str, x: float, y: float, metres: float) -> Place:
        half = metres / across / 2
        return Place(kind, cost, words, x, y, (x - half, y - half, x + half, y + half))

    doubts = [
        place(
            "doubt",
            count / 2 / stored["density"],
            f"{unsure_of(count)}.",
            x,
            y,
            SQUARE,
        )
        for x, y, count in stored["doubts"]
    ]
    blunders = []
    for x, y, z in stored["bumps"]:
        kind = "bump" if z > 0 else "pit"
        blunders.append(place(kind, (z * up) ** 2, f"A {kind} of {abs(z * up):.1f} m.", x, y, 2))
    grid = {"side": side, "window": np.rint(corners / side).astype(int).tolist(), "crs": crs}
    known = {"resolution": round(side * across, 6)} | stored | grid
    return Facts(
        **known | {"format_version": FORMAT_VERSION, "doubts": doubts, "blunders": blunders}
    )
