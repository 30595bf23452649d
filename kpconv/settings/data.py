"""Settings of the data: how files are read, what their codes mean, the splits, and the cells."""

import math
import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from kpconv.settings.base import (
    CELLS,
    INPUT,
    PREDICTION,
    READING,
    RUN,
    TRAINING,
    Few,
    Length,
    Listed,
    Names,
    Positive,
    Settings,
    as_list,
)
from kpconv.specs import BUCKET_IN_CELLS, INSTANCE_REACH, METRES_IN_UNIT, SHAPE_TASKS

MOST_CLASSES = 1000
PATHS = {"train_data", "val_data", "edits"}  # the settings that name a user's files


def _as_names(value: Any) -> Any:
    return _as_paths(as_list(value))


def _as_paths(value: Any) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    if wrong := [path for path in paths if not isinstance(path, str | int | float | os.PathLike)]:
        raise ValueError(
            f"It takes names of files or folders, not a {type(wrong[0]).__name__}. "
            "Save a cloud with kpconv.write_cloud first"
        )
    return list(map(str, paths))


def _as_classes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if any(isinstance(name, dict | list | tuple) for name in value):
            raise ValueError("Write each class as `name: codes`, with no dash before it")
        return {str(name): [code] for code, name in enumerate(value)}
    return {str(name): codes for name, codes in value.items()} if isinstance(value, dict) else value


_Codes = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], Listed, Field(min_length=1)]
_Paths = Annotated[list[str], BeforeValidator(_as_paths)]
if TYPE_CHECKING:
    _Unit = str
    _HeightUnit = str
else:
    _Unit = Literal[*METRES_IN_UNIT]
    _HeightUnit = Literal[*(name for name in METRES_IN_UNIT if name != "degree")]


class Reading(Settings):
    """How a file's coordinates become metres, with z up."""

    columns: Annotated[list[str], Listed, READING | PREDICTION] = []
    unit: Annotated[_Unit, READING | PREDICTION] = "metre"
    force_unit: Annotated[_Unit | None, READING | PREDICTION | RUN] = None
    z_unit: Annotated[_HeightUnit | None, READING | PREDICTION | RUN] = None
    up: Annotated[Literal["x", "y", "z"], READING | PREDICTION] = "z"
    check_up: Annotated[bool, READING | PREDICTION | RUN] = True
    swap_up: Annotated[bool, READING] = False
    # Only a scene that is cut into cylinders must have ground under it.
    crop_shape: Annotated[Literal["cylinder", "sphere", "whole"], INPUT] = "cylinder"

    @property
    def upright_axes(self) -> tuple[int, int, int]:
        """Which of a file's axes become x, y and z."""
        turned = {"x": (1, 2, 0), "y": (2, 0, 1), "z": (0, 1, 2)}
        swapped = {"x": (2, 1, 0), "y": (0, 2, 1), "z": (0, 1, 2)}
        return (swapped if self.swap_up else turned)[self.up]

    @property
    def crop_axes(self) -> np.ndarray:
        """(3,): whether each axis counts in the distance to a crop's centre.

        For a whole cloud none does, so all its points lie at the centre of its one crop.
        """
        return np.arange(3) < {"whole": 0, "cylinder": 2, "sphere": 3}[self.crop_shape]


class ClassScheme(Settings):
    """What is to be learnt, and where a file has it."""

    task: Annotated[
        Literal["cloud_segmentation", "slam_segmentation", "part_segmentation", "classification"],
        TRAINING,
    ] = "cloud_segmentation"
    dataset: Annotated[str | None, TRAINING] = None
    classes: Annotated[dict[str, _Codes], BeforeValidator(_as_classes), READING] = {}
    categories: Annotated[dict[str, Names], TRAINING] = {}
    label_field: Annotated[str | None, READING | PREDICTION] = None
    edits: Annotated[_Paths, RUN] = []
    batch_fields: Annotated[list[str], Listed, READING] = []
    instances: Annotated[str | None, READING | PREDICTION] = None
    no_instance: Annotated[int, Field(ge=-1, lt=2**63), TRAINING | PREDICTION] = 0
    instance_sizes: Annotated[dict[str, tuple[Length, Length, Positive]], TRAINING] = {}

    @pydantic.model_validator(mode="after")
    def _check_instances(self) -> Self:
        if self.instances and self.task in SHAPE_TASKS:
            raise ValueError(f"instances are for scenes, and not for the task {self.task}.")
        if self.classes and (unknown := self.instance_sizes.keys() - self.classes.keys()):
            raise ValueError(f"instance_sizes names {min(unknown)!r}, which is no class.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.classes) > MOST_CLASSES:
            raise ValueError(f"There are {len(self.classes)} classes; the limit is {MOST_CLASSES}.")
        codes = Counter(code for codes in self.classes.values() for code in set(codes))
        for name, (first, *_) in self.classes.items():
            if codes[first] > 1:
                raise ValueError(
                    f"The code {first} is in more than one class, so it cannot come first in "
                    f"{name!r}: predictions carry a class's first code."
                )
        if max(codes.values(), default=1) > 1 and self.task in SHAPE_TASKS:
            raise ValueError(f"The task {self.task} cannot have a code in more than one class.")
        for category, parts in self.categories.items():
            if unknown := [part for part in parts if part not in self.classes]:
                raise ValueError(
                    f"The category {category!r} lists {unknown[0]!r}, which is no class."
                )
        return self


class Splitting(ClassScheme, Reading):
    """Where the data is, and which of it is held out."""

    train_data: Annotated[_Paths, RUN] = []
    val_data: Annotated[_Paths, RUN] = []
    val_folders: Annotated[Literal["val", "test", "none"] | None, TRAINING] = None
    held_out: Annotated[list[str], BeforeValidator(_as_names), TRAINING | PREDICTION] = []
    rooms: Annotated[bool, TRAINING | PREDICTION] = False
    frames: Annotated[Few, TRAINING] = 1
    holdout: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.2
    holdout_shape: Annotated[Literal["strip", "squares"], TRAINING] = "strip"

    @property
    def has_val_folders(self) -> bool:
        return self.val_folders in ("val", "test")


class Inputs(Settings):
    """What a network is given: cells of a size, each with features."""

    cell_size: Annotated[Length, CELLS | INPUT] = 0.1
    features: Annotated[Names, CELLS | INPUT] = ["one"]

    @property
    def bucket_size(self) -> float:
        """The side of the squares in which cells are stored, in metres."""
        return BUCKET_IN_CELLS * self.cell_size

    @property
    def has_context(self) -> bool:
        """Whether the network also takes coarse cells from far around. Only its blocks can say."""
        return False

    @pydantic.model_validator(mode="after")
    def _check_features(self) -> Self:
        if len(set(self.features)) < len(self.features):
            raise ValueError(f"features names one twice: {', '.join(self.features)}.")
        return self


class CellSettings(Inputs, ClassScheme, Reading):
    """All that decides the cells of a file."""

    feature_scaling: Annotated[dict[str, tuple[float, Positive]], CELLS | INPUT] = {}
    normalize_shapes: Annotated[bool, CELLS] = False
    # Above zero, a file may lack its return numbers.
    augment_returns_drop: Annotated[float, Field(ge=0, le=1), CELLS | INPUT] = 0.0

    @property
    def instance_reach(self) -> int:
        """From how many buckets away a cell can change another's instance."""
        radii = [across for across, _, _ in self.instance_sizes.values()]
        return math.ceil(INSTANCE_REACH * max(radii) / self.bucket_size) + 2 if radii else 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _add_task_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("task") in SHAPE_TASKS:
            settings = {"crop_shape": "whole", "normalize_shapes": True, **settings}
        return settings

    @pydantic.model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.normalize_shapes and self.crop_shape != "whole":
            raise ValueError("normalize_shapes needs crop_shape=whole.")
        if self.task in SHAPE_TASKS and self.crop_shape != "whole":
            raise ValueError(f"The task {self.task} needs crop_shape=whole.")
        return self


def for_this_call(changes: dict[str, Any]) -> dict[str, Any]:
    """A unit that is given for one call beats the one that a file states."""
    return {"force_unit": changes["unit"]} | changes if "unit" in changes else changes
