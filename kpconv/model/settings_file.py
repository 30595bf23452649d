"""Settings as YAML."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.io.files import write_atomically
from kpconv.settings.stored import from_stored
from kpconv.settings.upgrades import FORMAT_VERSION


def parse_value(text: str | bytes, where: str) -> Any:
    """Values stay text, as they were typed, until the settings give each its type."""
    try:
        return _null_as_none(YAML(typ="base").load(text))
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = str(error).partition("To suppress")[0].strip()
        raise SettingsError(f"{where} is not valid YAML: {reason}") from None


def _null_as_none(value: Any) -> Any:
    return None if value in ("", "~", "null", "Null", "NULL") else value


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SettingsError(f"The settings file {path} does not exist.")
    settings = parse_value(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `name: value`.")
    settings = {name: _null_as_none(value) for name, value in settings.items()}
    return from_stored(settings, path)


def write_settings(path: Path, config: Config) -> None:
    settings = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    with write_atomically(path) as stream:
        writer = YAML(typ="safe", pure=True)
        writer.representer.sort_base_mapping_type_on_output = False
        writer.dump(settings, stream)
