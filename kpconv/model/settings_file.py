"""Settings as YAML."""

from pathlib import Path
from typing import Any

import yaml

from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.io.files import write_text

FORMAT_VERSION = 1


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """Plain YAML lets the second of two equal keys win in silence."""
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]!r} is given twice")
        return super().construct_mapping(node, deep)


def parse_value(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(f"{where} is not valid YAML: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SettingsError(f"The settings file {path} does not exist.")
    settings = parse_value(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `name: value`.")
    if str(version := settings.pop("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise SettingsError(
            f"{path} has format version {version!r}, and this kpconv reads version "
            f"{FORMAT_VERSION}. Upgrade kpconv."
        )
    return {str(name): value for name, value in settings.items()}


def write_settings(path: Path, config: Config) -> None:
    settings = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(path, text)
