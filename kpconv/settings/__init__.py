"""The settings, in small groups. A function takes the group that it needs.

`kpconv.Config` inherits from them all, so it can be passed for any, and its names stay flat.
"""

from kpconv.settings.data import CellSettings, ClassScheme, Reading, Splitting
from kpconv.settings.network import Architecture, Batching
from kpconv.settings.training import Training

__all__ = [
    "Architecture",
    "Batching",
    "CellSettings",
    "ClassScheme",
    "Reading",
    "Splitting",
    "Training",
]
