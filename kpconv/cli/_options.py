"""Options that several commands share, and their parsing."""

from typing import Annotated, Any

from typer import Argument, Option

from kpconv.errors import SettingsError

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A run folder, a checkpoint, an exported file, or aerial: the built-in model.",
    ),
]
Device = Annotated[
    str | None, Option(metavar="D", help="cpu, cuda, cuda:1, ... A GPU if there is one.")
]
Votes = Annotated[int, Option(min=1, metavar="N", help="Passes; the extra ones are augmented.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Minutes = Annotated[
    float | None, Option(metavar="N", help="Train this long; the schedule is fitted to the clock.")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Train this many epochs.")]
Finetune = Annotated[str | None, Option(metavar="MODEL", help="Start from this model's weights.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the weights and the crops.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting; see docs/settings.md."),
]


def parse_overrides(texts: list[str] | None) -> dict[str, Any]:
    from kpconv.model._settings_file import parse_value

    settings = {}
    for text in texts or []:
        name, equals, value = text.partition("=")
        if not equals:
            raise SettingsError(f"--set needs the form KEY=VALUE, got {text!r}.")
        settings[name.strip()] = parse_value(value, f"--set {text}")
    return settings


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
