"""Settings as YAML."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.io.files import write_atomically
from kpconv.model.upgrades import FORMAT_VERSION, upgrade
from kpconv.progress import warn_once
from kpconv.specs import NETWORKS, network_defaults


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
    version = settings.pop("format_version", FORMAT_VERSION)
    settings = upgrade(settings, version, path, SettingsError)
    _check_network(settings, path)
    return settings


def _check_network(settings: dict[str, Any], path: Path) -> None:
    """A saved file spells its network out, so editing the name alone would change nothing."""

    def spells_out(network: str) -> bool:
        preset = network_defaults(settings | {"network": network})
        shaping = ("architecture", "width_growth", "cell_growth")
        return bool(preset) and all(
            str(settings.get(name)) == str(preset[name]) for name in shaping
        )

    named = settings.get("network")
    if not isinstance(named, str) or spells_out(named):
        return
    for other in filter(spells_out, NETWORKS):
        problem = (
            f"{path} names the network {named}, but its architecture is that of {other}. "
            f"To change the network, put {other} back and add --set network={named}."
        )
        # An architecture of one's own is saved under the classic network's name.
        if (named, other) != ("kpconv", "kpconv_deformable"):
            raise SettingsError(problem)
        warn_once(problem)


def write_settings(path: Path, config: Config) -> None:
    settings = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    with write_atomically(path) as stream:
        writer = YAML(typ="safe", pure=True)
        writer.representer.sort_base_mapping_type_on_output = False
        writer.dump(settings, stream)
