"""The models that come with the package."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class BuiltIn:
    file: str  # in weights/
    classes: dict[str, list[int]]  # in the order of its probabilities
    card: str  # the page of the manual with its data, its scores and its limits
    # For a class that merges several of the stored ones, which stand together: how many.
    subclasses: dict[str, int] = field(default_factory=dict)

    @property
    def weights(self) -> Path:
        return Path(__file__).parent / "weights" / self.file


BUILT_IN = {
    "asprs": BuiltIn(
        "asprs.tar",
        {
            **{"ground": [2], "water": [9], "vegetation": [5, 3, 4], "building": [6]},
            **{"bridge": [17], "other": [1, 64], "wire": [14], "pylon": [15]},
            **{"low_noise": [7], "high_noise": [18]},
        },
        "docs/built-in.md",
    ),
    "aerial": BuiltIn(
        "asprs.tar",
        {"ground": [2], "vegetation": [5, 3, 4], "building": [6], "other": [1, 64]},
        "docs/built-in.md",
        {"ground": 2, "building": 2, "other": 5},
    ),
}
