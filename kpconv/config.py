"""Every setting of a run, validated before any work starts."""

import difflib
import enum
import math
import os
import reprlib
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from kpconv.errors import SettingsError
from kpconv.specs import (
    BLOCKS,
    METRES_IN_UNIT,
    NETWORKS,
    SHAPE_TASKS,
    PyramidSpec,
    links_of,
    network_defaults,
    overlay,
    parse_blocks,
)

__all__ = ["Config"]

MOST_CLASSES, MOST_VOTES = 1000, 1000
PATHS = {"train_data", "val_data", "edits"}  # the settings that name a user's files
_MOST_CHANNELS = 16_384  # at any level


def _as_list(value: Any) -> Any:
    """Lets `a,b` or a lone value stand for a list, as people type one on a command line."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _as_names(value: Any) -> Any:
    return _as_paths(_as_list(value))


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
        return {str(name): [code] for code, name in enumerate(value)}
    return {str(name): codes for name, codes in value.items()} if isinstance(value, dict) else value


_Listed = BeforeValidator(_as_list)
_Positive = Annotated[float, Field(gt=0)]
_NonNegative = Annotated[float, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Length = Annotated[float, Field(ge=1e-6, le=1e6)]
_Cells = Annotated[float, Field(gt=0, le=100)]
_Count = Annotated[int, Field(ge=1, le=10**9)]
_Few = Annotated[int, Field(ge=1, le=4096)]
_Codes = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], _Listed, Field(min_length=1)]
_Names = Annotated[list[str], _Listed, Field(min_length=1)]
_Range = Annotated[tuple[_Positive, _Positive], _Listed]
_Paths = Annotated[list[str], BeforeValidator(_as_paths)]


if TYPE_CHECKING:
    _Block = str
    _Network = str
    _Unit = str
    _HeightUnit = str
else:
    _Block, _Network, _Unit = Literal[*BLOCKS], Literal[*NETWORKS], Literal[*METRES_IN_UNIT]
    _HeightUnit = Literal[*(name for name in METRES_IN_UNIT if name != "degree")]


class Shapes(enum.Flag):
    """What a setting shapes. Each setting states it, and `settings_that_shape` lists them."""

    READING = enum.auto()  # a file's points and labels; it keys the cached statistics and cells
    CELLS = enum.auto()  # the cells made of those points; it keys the cached cells
    INPUT = enum.auto()  # what the weights are used to; fine-tuning keeps it on similar data
    NETWORK = enum.auto()  # the layers; fine-tuning always keeps it
    PREDICTION = enum.auto()  # only how a trained model is run, so it may change afterwards
    TRAINING = enum.auto()  # the course of a run, for which it is fixed
    RUN = enum.auto()  # a run's length, paths or records, which may change when it is resumed


READING, CELLS, INPUT, NETWORK, PREDICTION, TRAINING, RUN = Shapes


def settings_that_shape(what: Shapes) -> set[str]:
    return {name for name, field in Config.model_fields.items() if field.metadata[-1] & what}


class Config(pydantic.BaseModel):
    """The settings of a run, checked when they are made and immutable afterwards.

    `kpconv.prepare` proposes from the data those of the first two groups that were not given.

    Args:
        **settings: Any of those in docs/settings.md. Lengths are metres unless it says cells.

    Raises:
        SettingsError: A name is unknown, or a value cannot work, alone or with the others.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The data
    task: Annotated[
        Literal["cloud_segmentation", "slam_segmentation", "part_segmentation", "classification"],
        TRAINING,
    ] = "cloud_segmentation"
    dataset: Annotated[str | None, TRAINING] = None
    train_data: Annotated[_Paths, RUN] = []
    val_data: Annotated[_Paths, RUN] = []
    val_folders: Annotated[Literal["val", "test", "none"] | None, TRAINING] = None
    edits: Annotated[_Paths, RUN] = []
    held_out: Annotated[list[str], BeforeValidator(_as_names), TRAINING | PREDICTION] = []
    rooms: Annotated[bool, TRAINING | PREDICTION] = False
    frames: Annotated[_Few, TRAINING] = 1
    holdout: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.2
    holdout_shape: Annotated[Literal["strip", "squares"], TRAINING] = "strip"
    classes: Annotated[dict[str, _Codes], BeforeValidator(_as_classes), READING] = {}
    categories: Annotated[dict[str, _Names], TRAINING] = {}
    label_field: Annotated[str | None, READING | PREDICTION] = None
    columns: Annotated[list[str], _Listed, READING | PREDICTION] = []
    unit: Annotated[_Unit, READING | PREDICTION] = "metre"
    force_unit: Annotated[_Unit | None, READING | PREDICTION | RUN] = None
    z_unit: Annotated[_HeightUnit | None, READING | PREDICTION | RUN] = None
    up: Annotated[Literal["x", "y", "z"], READING | PREDICTION] = "z"
    check_up: Annotated[bool, READING | PREDICTION | RUN] = True
    swap_up: Annotated[bool, READING] = False
    features: Annotated[_Names, CELLS | INPUT] = ["one"]
    feature_scaling: Annotated[dict[str, tuple[float, _Positive]], CELLS | INPUT] = {}
    batch_fields: Annotated[list[str], _Listed, READING] = []
    trained_density: Annotated[_Range | None, TRAINING] = None
    val_classes: Annotated[list[str], _Listed, RUN] = []

    # Crops and batches
    cell_size: Annotated[_Length, CELLS | INPUT] = 0.1
    crop_shape: Annotated[Literal["cylinder", "sphere", "whole"], INPUT] = "cylinder"
    normalize_shapes: Annotated[bool, CELLS] = False
    crop_radius: Annotated[_Length, INPUT] = 3.0
    sampling: Annotated[Literal["tempered", "balanced", "potentials", "clouds"], TRAINING] = (
        "balanced"
    )
    crops_per_batch: Annotated[_Few, TRAINING] = 2
    batch_points: Annotated[int, Field(ge=1, le=10**8), TRAINING | PREDICTION] = 20_000
    neighbor_limits: Annotated[list[_Few], _Listed, TRAINING | PREDICTION] = []

    # Augmentation
    augment_rotation: Annotated[Literal["vertical", "all", "none"], TRAINING] = "vertical"
    augment_scale: Annotated[_Range, TRAINING] = (0.9, 1.1)
    augment_anisotropic: Annotated[bool, TRAINING] = True
    augment_mirror: Annotated[list[Literal["x", "y", "z"]], _Listed, TRAINING] = ["x"]
    augment_noise: Annotated[_NonNegative, TRAINING] = 0.001
    turn_grids: Annotated[bool, TRAINING] = False
    augment_color_drop: Annotated[_Share, TRAINING] = 0.2
    augment_returns_drop: Annotated[_Share, CELLS | INPUT] = 0.0
    augment_density: Annotated[float, Field(gt=0, le=1), TRAINING] = 1.0
    augment_slope: Annotated[_NonNegative, TRAINING] = 0.0

    # The network
    network: Annotated[_Network, NETWORK]  # It gives the next nine their defaults.
    architecture: Annotated[list[_Block], _Listed, Field(min_length=1, max_length=500), NETWORK]
    width: Annotated[int, Field(ge=4, le=4096), NETWORK]
    width_growth: Annotated[float, Field(ge=1, le=4), NETWORK]
    cell_growth: Annotated[float, Field(ge=1, le=16), NETWORK]
    conv_radius: Annotated[_Cells, NETWORK]
    stochastic_depth: Annotated[float, Field(ge=0, lt=1), TRAINING]
    frozen_norms: Annotated[_Share, TRAINING]
    neighbor_search: Annotated[Literal["radius", "nearest"], NETWORK]
    head_norm: Annotated[bool, NETWORK]
    outputs: Annotated[Annotated[int, Field(ge=1, le=_MOST_CHANNELS)] | None, NETWORK] = None
    subclasses: Annotated[dict[str, Annotated[int, Field(ge=1, le=100)]], NETWORK] = {}
    kernel_size: Annotated[int, Field(ge=3, le=256), NETWORK] = 15
    fixed_kernel_points: Annotated[Literal["center", "verticals", "none"], NETWORK] = "center"
    extent: Annotated[_Positive, NETWORK] = 1.2
    influence: Annotated[Literal["linear", "gaussian", "constant"], NETWORK] = "linear"
    aggregation: Annotated[Literal["sum", "closest"], NETWORK] = "sum"
    batch_norm: Annotated[bool, NETWORK] = True
    batch_norm_momentum: Annotated[_Share, TRAINING] = 0.1
    deform_radius: Annotated[_Cells, NETWORK] = 5.0
    modulated: Annotated[bool, NETWORK] = False

    # Training
    minutes: Annotated[_Positive | None, RUN] = None
    epochs: Annotated[_Count | None, RUN] = None
    steps_per_epoch: Annotated[_Count, TRAINING] = 200
    val_steps: Annotated[int, Field(ge=1, le=10**6), TRAINING] = 20
    accumulate: Annotated[_Few, TRAINING] = 1
    precision: Annotated[Literal["float32", "bfloat16"], TRAINING | PREDICTION] = "float32"
    optimizer: Annotated[Literal["muon", "adamw", "sgd"], TRAINING] = "muon"
    learning_rate: Annotated[_Positive, TRAINING] = 1e-2
    momentum: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.9
    weight_decay: Annotated[_NonNegative, TRAINING] = 1e-2
    warmup: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.05
    warmup_curve: Annotated[Literal["linear", "exponential"], TRAINING] = "linear"
    tenfold_decay_epochs: Annotated[_Positive | None, TRAINING] = None
    steady_epochs: Annotated[int, Field(ge=0), TRAINING] = 0
    gradient_clip: Annotated[_Positive, TRAINING] = 100.0
    class_weights: Annotated[
        Literal["none", "inverse_sqrt"] | Annotated[list[_NonNegative], _Listed], TRAINING
    ] = "inverse_sqrt"
    label_smoothing: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.0
    focal_gamma: Annotated[float, Field(ge=0, le=10), TRAINING] = 0.0
    lovasz_weight: Annotated[_NonNegative, TRAINING] = 0.0
    own_loss: Annotated[str | None, RUN] = None
    test_protocol: Annotated[Literal["single", "original", "whole"], PREDICTION | RUN] = "single"
    remember: Annotated[_NonNegative, TRAINING] = 0.0
    rehearse: Annotated[bool, TRAINING] = False
    freeze_encoder: Annotated[bool, TRAINING] = False
    deform_power: Annotated[_NonNegative, TRAINING] = 1.0
    deform_learning_factor: Annotated[_NonNegative, TRAINING] = 0.1
    checkpoint_every: Annotated[_Count, RUN] = 50
    save_kernel_points: Annotated[bool, TRAINING] = False
    report_memory: Annotated[bool, TRAINING] = False
    tensorboard: Annotated[bool, RUN] = False
    seed: Annotated[int, Field(ge=0, lt=2**63), TRAINING] = 0

    def __init__(self, /, **settings: Any) -> None:
        defaults, settings = network_defaults(settings), _trusting_up(settings)
        try:
            super().__init__(**defaults | settings)
        except pydantic.ValidationError as error:
            raise SettingsError(_explain(error)) from None
        self.model_fields_set.difference_update(defaults.keys() - settings.keys())

    def replace(self, /, **settings: Any) -> "Config":
        """Change some settings.

        Args:
            **settings: The new values. Naming another `network` also resets the settings that the
                old one gave their defaults.

        Returns:
            A checked copy.

        Raises:
            SettingsError: A name is unknown, or a value cannot work.
        """
        return Config(**overlay(self.model_dump(exclude_unset=True), _trusting_up(settings)))

    @property
    def levels(self) -> int:
        """How many levels the pyramid has."""
        return 1 + sum(block.step > 0 for block in parse_blocks(*self.architecture))

    def cell_at(self, level: int) -> float:
        """Give the size of the cells at a level of the pyramid.

        Args:
            level: From 0, the finest.

        Returns:
            The side of a cell, in metres.
        """
        return self.cell_size * self.cell_growth**level

    def width_at(self, level: int) -> int:
        """Give the width of the network at a level of the pyramid.

        Args:
            level: From 0, the finest.

        Returns:
            The number of channels. It is a multiple of 16 if `width` is, for the CPU kernels' sake.
        """
        step = math.gcd(self.width, 16)
        return step * math.ceil(self.width * self.width_growth**level / step)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _add_task_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("task") in SHAPE_TASKS:
            settings = {"crop_shape": "whole", "normalize_shapes": True, **settings}
        return settings

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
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
        if len(set(self.features)) < len(self.features):
            raise ValueError(f"features names one twice: {', '.join(self.features)}.")
        weights = self.class_weights
        if isinstance(weights, list) and self.classes and len(weights) != len(self.classes):
            raise ValueError(
                f"class_weights has {len(weights)} values for {len(self.classes)} classes."
            )
        if isinstance(weights, list) and not any(weights):
            raise ValueError("class_weights needs a value above zero.")
        if self.neighbor_limits and len(self.neighbor_limits) != self.levels:
            raise ValueError(
                f"neighbor_limits has {len(self.neighbor_limits)} values, "
                f"but the architecture has {self.levels} levels."
            )
        if self.levels > 16 or self.width_at(self.levels - 1) > _MOST_CHANNELS:
            raise ValueError(
                f"A network can have 16 levels and {_MOST_CHANNELS:,} channels at most. "
                "Lower width or width_growth, or shorten the architecture."
            )
        blocks = parse_blocks(*self.architecture)
        if len(links_of(blocks)) > 1:
            raise ValueError(
                "The architecture mixes blocks that need different pyramids. Keep to one of: "
                "strided and deformable blocks; cell_pool; or PointNet++'s blocks."
            )
        if sum(block.context for block in blocks) > 1:
            raise ValueError("The architecture can have only one context block.")
        if any(block.gated for block in blocks) and self.width % 4:
            raise ValueError(f"KPConvX needs a width that is a multiple of 4, not {self.width}.")
        if self.normalize_shapes and self.crop_shape != "whole":
            raise ValueError("normalize_shapes needs crop_shape=whole.")
        if self.task in SHAPE_TASKS and self.crop_shape != "whole":
            raise ValueError(f"The task {self.task} needs crop_shape=whole.")
        for category, parts in self.categories.items():
            if unknown := [part for part in parts if part not in self.classes]:
                raise ValueError(
                    f"The category {category!r} lists {unknown[0]!r}, which is no class."
                )
        if self.augment_scale[0] > self.augment_scale[1]:
            raise ValueError("augment_scale must give the smallest scale first.")
        return self


def _trusting_up(settings: dict[str, Any]) -> dict[str, Any]:
    """Whoever says which way is up is believed."""
    return {"check_up": False} | settings if "up" in settings else settings


def upright_axes(config: Config) -> tuple[int, int, int]:
    """Which of a file's axes become x, y and z."""
    turned = {"x": (1, 2, 0), "y": (2, 0, 1), "z": (0, 1, 2)}
    swapped = {"x": (2, 1, 0), "y": (0, 2, 1), "z": (0, 1, 2)}
    return (swapped if config.swap_up else turned)[config.up]


def pyramid_spec(config: Config) -> PyramidSpec:
    cells = [config.cell_at(level) for level in range(config.levels)]
    sizes = config.cell_growth, config.conv_radius, config.deform_radius, config.neighbor_limits
    is_nearest = config.neighbor_search == "nearest"
    return PyramidSpec(parse_blocks(*config.architecture), cells, *sizes, is_nearest)


def head_rows(config: Config) -> list[int]:
    """For each class, how many outputs of the head add up to it."""
    return [config.subclasses.get(name, 1) for name in config.classes]


def has_context(config: Config) -> bool:
    return any(block.context for block in parse_blocks(*config.architecture))


def _explain(error: pydantic.ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":  # only after an unknown network, which is reported
            continue
        if problem["type"] == "extra_forbidden":
            (nearest,) = difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0)
            message = f"There is no setting {name!r}. The nearest is {nearest!r}."
        elif name:
            message = f"The setting {name} cannot be {reprlib.repr(problem['input'])}. {reason}."
        else:
            message = reason
        problems.setdefault(name, message)
    return "\n".join(problems.values())
