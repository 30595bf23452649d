"""What all groups of settings share: their checking, their kinds of value, and what they shape."""

import difflib
import enum
import reprlib
from typing import Annotated, Any, Self, get_origin

import pydantic
from pydantic import BeforeValidator, Field

from kpconv.errors import SettingsError
from kpconv.specs import network_defaults, overlay


def as_list(value: Any) -> Any:
    """Lets `a,b` or a lone value stand for a list, as people type one on a command line."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Listed = BeforeValidator(as_list)
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[float, Field(ge=1e-6, le=1e6)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Few = Annotated[int, Field(ge=1, le=4096)]
Names = Annotated[list[str], Listed, Field(min_length=1)]
Range = Annotated[tuple[Positive, Positive], Listed]


class Shapes(enum.Flag):
    """What a setting shapes. Each setting states it, and `Settings.that_shape` lists them."""

    READING = enum.auto()  # a file's points and labels; it keys the cached statistics and cells
    CELLS = enum.auto()  # the cells made of those points; it keys the cached cells
    INPUT = enum.auto()  # what the weights are used to; fine-tuning keeps it on similar data
    NETWORK = enum.auto()  # the layers; fine-tuning always keeps it
    PREDICTION = enum.auto()  # only how a trained model is run, so it may change afterwards
    TRAINING = enum.auto()  # the course of a run, for which it is fixed
    RUN = enum.auto()  # a run's length, paths or records, which may change when it is resumed


READING, CELLS, INPUT, NETWORK, PREDICTION, TRAINING, RUN = Shapes


class Settings(pydantic.BaseModel):
    """A group of settings, checked when it is made and immutable afterwards."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True
    )

    def __init__(self, /, **settings: Any) -> None:
        names = type(self).model_fields
        # A list or a mapping that is left blank is an empty one.
        blank = [name for name, value in settings.items() if value is None and name in names]
        kinds = {name: get_origin(names[name].annotation) for name in blank}
        settings |= {name: kind() for name, kind in kinds.items() if kind in (list, dict)}
        defaults = network_defaults(settings) if "network" in names else {}
        try:
            super().__init__(**defaults | _trusting_up(settings))
        except pydantic.ValidationError as error:
            raise SettingsError(_explain(error, list(names))) from None
        self.model_fields_set.difference_update(defaults.keys() - settings.keys())

    def replace(self, /, **settings: Any) -> Self:
        """Change some settings.

        Args:
            **settings: The new values. Naming another `network` also resets the settings that the
                old one gave their defaults.

        Returns:
            A checked copy.

        Raises:
            SettingsError: A name is unknown, or a value cannot work.
        """
        return type(self)(**overlay(self.model_dump(exclude_unset=True), _trusting_up(settings)))

    @classmethod
    def that_shape(cls, what: Shapes) -> set[str]:
        return {name for name, field in cls.model_fields.items() if field.metadata[-1] & what}


def _trusting_up(settings: dict[str, Any]) -> dict[str, Any]:
    """Whoever says which way is up is believed."""
    return {"check_up": False} | settings if "up" in settings else settings


def _explain(error: pydantic.ValidationError, names: list[str]) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            continue  # It follows from a network that is no name, which is reported.
        if problem["type"] == "missing":
            message = f"The setting {name} needs two numbers, as in {name}=0.9,1.1."
        elif name == "<<":
            message = "YAML's merges with << are not read. Spell those settings out."
        elif name == "classes" and len(problem["loc"]) > 1:
            message = f"The class {problem['loc'][1]!r} needs whole numbers as its codes. {reason}."
        elif problem["type"] == "extra_forbidden":
            (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
            message = f"There is no setting {name!r}. The nearest is {nearest!r}."
        elif name:
            message = f"The setting {name} cannot be {reprlib.repr(problem['input'])}. {reason}."
        else:
            message = reason
        problems.setdefault(name, message)
    return "\n".join(problems.values())
