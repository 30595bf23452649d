"""--import: the only way in which a command runs a user's code."""

import importlib
import sys
import traceback
from pathlib import Path
from typing import Annotated

from typer import Option

from kpconv.errors import SettingsError


def _import_all(modules: list[str] | None) -> list[str]:
    for module in modules or ():
        _import(module)
    return modules or []  # Older versions of Typer fail on None.


def _import(module: str) -> None:
    """By its name, from this folder or the installed packages; or by the path of its file."""
    file = Path(module).resolve() if module.endswith(".py") else None
    if file and not file.is_file():
        raise SettingsError(f"--import {module}: there is no such file.")
    folder, name = (file.parent, file.stem) if file else (Path.cwd(), module)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = importlib.import_module(name)
    except Exception as error:  # The user's code can fail in any way.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise SettingsError(
                f"--import {module}: there is no such module, here or installed. Give its name, or "
                "the path of its .py file."
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"{f.filename}, line {f.lineno}: " for f in frames if f.name == "<module>"]
        reason = f"{''.join(lines[:1])}{type(error).__name__}: {error}"
        raise SettingsError(f"--import {module} failed. {reason}") from None
    if file and Path(getattr(found, "__file__", None) or "").resolve() != file:
        raise SettingsError(f"--import {module}: another module is named {name}. Rename the file.")


Imports = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="MODULE",
        callback=_import_all,
        help="Import this module or .py file first, for the blocks and networks that it registers.",
    ),
]
