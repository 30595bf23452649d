"""The models that come with the package."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BuiltIn:
    file: str  # in weights/
    classes: dict[str, list[int]]  # in the order of its probabilities
    card: str  # the page of the manual with its data, its scores and its limits

    @property
    def weights(self) -> Path:
        return Path(__file__).parent / "weights" / self.file


BUILT_IN = {
    "aerial": BuiltIn(
        "aerial.tar",
        {"ground": [2], "vegetation": [5, 3, 4], "building": [6], "other": [1, 64]},
        "docs/aerial.md",
    ),
}
