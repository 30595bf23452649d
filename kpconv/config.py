"""Every setting of a run, validated before any work starts."""

import difflib
import math
from collections import Counter
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from kpconv._architectures import (
    Block,
    Network,
    links_of,
    network_defaults,
    overlay,
    starts_level,
)
from kpconv.errors import SettingsError

__all__ = ["Config"]

MOST_CLASSES = 1000
SHAPE_TASKS = ("classification", "part_segmentation")


def _as_list(value: Any) -> Any:
    """Lets `a,b` or a lone value stand for a list, as people type one on a command line."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _as_names(value: Any) -> Any:
    return _as_paths(_as_list(value))


def _as_paths(value: Any) -> Any:
    return [str(path) for path in (value if isinstance(value, list | tuple) else [value])]


def _as_classes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return {str(name): [code] for code, name in enumerate(value)}
    return {str(name): codes for name, codes in value.items()} if isinstance(value, dict) else value


_Listed = BeforeValidator(_as_list)
_Positive = Annotated[float, Field(gt=0)]
_NonNegative = Annotated[float, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_Codes = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], _Listed, Field(min_length=1)]
_Paths = Annotated[list[str], BeforeValidator(_as_paths)]


def feature_width(feature: str) -> int:
    """How many input channels a named feature takes."""
    return 3 if feature in ("color", "returns", "normals", "relief") else 1


class Config(pydantic.BaseModel):
    """The settings, which docs/settings.md explains. Lengths are metres unless they say cells.

    `kpconv.prepare` proposes from the data those of the first two groups that were not given.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The data
    task: Literal[
        "cloud_segmentation", "slam_segmentation", "part_segmentation", "classification"
    ] = "cloud_segmentation"
    dataset: str | None = None
    train_data: _Paths = []
    val_data: _Paths = []
    held_out: Annotated[list[str], BeforeValidator(_as_names)] = []
    frames: _Count = 1
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    classes: Annotated[dict[str, _Codes], BeforeValidator(_as_classes)] = {}
    categories: dict[str, Annotated[list[str], _Listed, Field(min_length=1)]] = {}
    label_field: str | None = None
    columns: Annotated[list[str], _Listed] = []
    unit: Literal["metre", "foot", "us_survey_foot", "centimetre", "millimetre"] = "metre"
    features: Annotated[list[str], _Listed, Field(min_length=1)] = ["one"]
    feature_scaling: dict[str, tuple[float, _Positive]] = {}
    trained_density: Annotated[tuple[_Positive, _Positive], _Listed] | None = None

    # Crops and batches
    cell_size: _Positive = 0.1
    crop_shape: Literal["cylinder", "sphere", "whole"] = "cylinder"
    normalize_shapes: bool = False
    crop_radius: _Positive = 3.0
    sampling: Literal["balanced", "potentials"] = "balanced"
    crops_per_batch: _Count = 4
    batch_points: _Count = 20_000
    neighbor_limits: Annotated[list[_Count], _Listed] = []

    # Augmentation
    augment_rotation: Literal["vertical", "all", "none"] = "vertical"
    augment_scale: Annotated[tuple[_Positive, _Positive], _Listed] = (0.9, 1.1)
    augment_anisotropic: bool = True
    augment_mirror: Annotated[list[Literal["x", "y", "z"]], _Listed] = ["x"]
    augment_noise: _NonNegative = 0.001
    turn_grids: bool = False
    augment_color_drop: _Share = 0.2
    augment_returns_drop: _Share = 0.0
    augment_density: Annotated[float, Field(gt=0, le=1)] = 1.0
    augment_slope: _NonNegative = 0.0

    # The network
    network: Network  # It gives the next six their defaults.
    architecture: Annotated[list[Block], _Listed, Field(min_length=1)]
    width: Annotated[int, Field(ge=4)]
    width_growth: Annotated[float, Field(ge=1, le=4)]
    cell_growth: Annotated[float, Field(ge=1, le=16)]
    conv_radius: _Positive
    stochastic_depth: Annotated[float, Field(ge=0, lt=1)]
    kernel_size: Annotated[int, Field(ge=3, le=256)] = 15
    fixed_kernel_points: Literal["center", "verticals", "none"] = "center"
    extent: _Positive = 1.2
    influence: Literal["linear", "gaussian", "constant"] = "linear"
    aggregation: Literal["sum", "closest"] = "sum"
    batch_norm: bool = True
    batch_norm_momentum: _Share = 0.1
    deform_radius: _Positive = 5.0
    modulated: bool = False

    # Training
    minutes: _Positive | None = None
    epochs: _Count | None = None
    steps_per_epoch: _Count = 200
    val_steps: _Count = 20
    accumulate: _Count = 1
    precision: Literal["float32", "bfloat16"] = "float32"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: _Positive = 1e-2
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: _NonNegative = 1e-2
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    tenfold_decay_epochs: _Positive | None = None
    steady_epochs: Annotated[int, Field(ge=0)] = 0
    gradient_clip: _Positive = 100.0
    class_weights: Literal["none", "inverse_sqrt"] | Annotated[list[_NonNegative], _Listed] = (
        "inverse_sqrt"
    )
    deform_power: _NonNegative = 1.0
    deform_learning_factor: _NonNegative = 0.1
    checkpoint_every: _Count = 50
    save_kernel_points: bool = False
    report_memory: bool = False
    tensorboard: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    def __init__(self, /, **settings: Any) -> None:
        defaults = network_defaults(settings)
        try:
            super().__init__(**defaults | settings)
        except pydantic.ValidationError as error:
            raise SettingsError(_explain(error)) from None
        self.model_fields_set.difference_update(defaults.keys() - settings.keys())

    def replace(self, /, **settings: Any) -> "Config":
        """A validated copy with some settings changed."""
        return Config(**overlay(self.model_dump(exclude_unset=True), settings))

    @property
    def levels(self) -> int:
        """How many levels the pyramid has."""
        return 1 + sum(map(starts_level, self.architecture))

    def cell_at(self, level: int) -> float:
        return self.cell_size * self.cell_growth**level

    def width_at(self, level: int) -> int:
        """Rounded up so that whole vectors fit, as they do in `width`."""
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
        if shared := [code for code, count in codes.items() if count > 1]:
            raise ValueError(f"The code {shared[0]} is in more than one class.")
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
        if len(links_of(self.architecture)) > 1:
            raise ValueError(
                "The architecture mixes blocks that need different pyramids. Keep to one of: "
                "strided and deformable blocks; cell_pool; or PointNet++'s blocks."
            )
        if "kpconvx" in self.architecture and self.width % 4:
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


def _explain(error: pydantic.ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "missing":  # only after an unknown network, which is reported
            continue
        if problem["type"] == "extra_forbidden":
            (nearest,) = difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0)
            message = f"There is no setting {name!r}. The nearest is {nearest!r}."
        elif name:
            message = f"The setting {name} cannot be {problem['input']!r}. {problem['msg']}."
        else:
            message = problem["msg"].removeprefix("Value error, ")
        problems.setdefault(name, message)
    return "\n".join(problems.values())
