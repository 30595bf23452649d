"""Options that several commands share, and their parsing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kpconv.errors import SettingsError
from kpconv.model.catalogue import BUILT_IN

if TYPE_CHECKING:
    from kpconv.config import Config

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=f"A run folder, a checkpoint, an exported file, or built in: {', '.join(BUILT_IN)}.",
    ),
]
Device = Annotated[
    str | None, Option(metavar="D", help="cpu, cuda, cuda:1, ... A GPU if there is one.")
]
Votes = Annotated[int, Option(min=1, metavar="N", help="Passes; the extra ones are augmented.")]
TestVotes = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Passes, in place of the model's test_protocol."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Minutes = Annotated[
    float | None, Option(metavar="N", help="Train this long; the schedule is fitted to the clock.")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Train this many epochs.")]
Finetune = Annotated[str | None, Option(metavar="MODEL", help="Start from this model's weights.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the weights and the crops.")]
Runs = Annotated[
    list[Path], Argument(metavar="RUN...", help="Run folders, ours or the original's.")
]
Classes = Annotated[
    list[str] | None,
    Option(
        "--class",
        metavar="NAME=CODE,CODE",
        help="A class; predictions carry its first code. A code in several classes means one of "
        "them. Without the option, each code is a class.",
    ),
]
LabelField = Annotated[str | None, Option(metavar="F", help="The field of the labels.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting; see docs/settings.md."),
]


def parse_overrides(texts: list[str] | None) -> dict[str, Any]:
    from kpconv.model.settings_file import parse_value
    from kpconv.settings.data import for_this_call

    settings = {}
    for text in texts or []:
        name, equals, value = text.partition("=")
        if not equals:
            raise SettingsError(f"--set needs the form KEY=VALUE, got {text!r}.")
        settings[name.strip()] = parse_value(value, f"--set {text}")
    return for_this_call(settings)


def parse_classes(texts: list[str]) -> dict[str, list[int]]:
    classes = {}
    for text in texts:
        name, _, codes = (part.strip() for part in text.rpartition("="))
        try:
            numbers = [int(code) for code in codes.split(",")]
        except ValueError:
            name = ""
        if not name:
            raise SettingsError(f"--class needs the form NAME=CODE,CODE, got {text!r}.")
        if name in classes:
            raise SettingsError(
                f"--class names {name!r} twice. List its codes together: {name}=1,2"
            )
        classes[name] = numbers
    return classes


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [], {})}


def listed(text: str) -> list[str]:
    return [word for part in text.split(",") if (word := part.strip()) not in ("", "none")]


def reading_config(
    classes: list[str] | None, label_field: str | None, overrides: list[str] | None
) -> "Config":
    """The settings of a command that reads clouds without a model."""
    from kpconv.config import Config

    settings = given(classes=parse_classes(classes or []), label_field=label_field)
    return Config(**settings | parse_overrides(overrides))
