"""A recipe for training tiles: how many of each kind to make, from which land, with which edits."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML

from kpconv.datasets.simulator import (
    clutter,
    crossings,
    faults,
    growth,
    landforms,
    rock,
    structures,
    waters,
    wires,
)
from kpconv.datasets.simulator.real_tiles import River
from kpconv.datasets.simulator.scene import Scene
from kpconv.errors import SettingsError

SIMULATED = "simulated"  # the land that needs no real tile

# An edit is any public function of these modules that takes a scene alone.
EDITS: dict[str, Callable[[Scene], None]] = {
    name: function
    for module in (clutter, crossings, faults, growth, landforms, rock, structures, waters, wires)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
    and not name.startswith("_")
    and list(inspect.signature(function).parameters) == ["scene"]
}


def _check_edit(name: str) -> str:
    if name not in EDITS:
        raise ValueError(f"there is no edit {name}; there are {', '.join(sorted(EDITS))}")
    return name


_Edit = Annotated[str, AfterValidator(_check_edit)]


class Kind(BaseModel):
    """Tiles that are made alike. They take the real tiles of their land in turn."""

    model_config = ConfigDict(extra="forbid")

    count: int
    land: str
    edits: list[_Edit] | None = []  # None draws them at random
    faults: list[_Edit] = []  # edits to the finished scan
    side: float | Literal["whole"] | None = None  # in metres; None fits the recipe's pulses
    density: tuple[float, float] = (0.3, 12)  # pulses on a square metre, if the land has as many


class Recipe(BaseModel):
    """Every real tile is written as it is, and then come the tiles of each kind."""

    model_config = ConfigDict(extra="forbid")

    sources: list[str]  # patterns of paths in the data folder
    pulses: int  # in a usual tile; none has more than three times as many
    lands: dict[str, list[str]]  # patterns of the real tiles' names
    towns: list[str] = []  # patterns of the tiles where wires may bear any label
    rivers: dict[str, River] = {}
    stray_faults: dict[_Edit, float] = {}  # the chance of each in a tile of any kind
    kinds: dict[str, Kind]


def read_recipe(path: Path) -> Recipe:
    """Read a recipe from YAML, and check the names of its edits and lands."""
    try:
        recipe = Recipe.model_validate(YAML(typ="safe").load(path))
    except ValidationError as error:
        raise SettingsError(f"{path} is not a recipe for tiles: {error}") from None
    for name, kind in recipe.kinds.items():
        if kind.land not in (*recipe.lands, SIMULATED):
            raise SettingsError(f"{path}: the land of {name}, {kind.land}, is not among `lands`.")
    return recipe
