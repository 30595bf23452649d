"""Settings as YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from kpconv.config import Config
from kpconv.errors import SettingsError
from kpconv.io.files import write_text
from kpconv.model.upgrades import FORMAT_VERSION, upgrade
from kpconv.progress import warn_once
from kpconv.specs import NETWORKS, network_defaults


class _StrictLoader(yaml.SafeLoader):
    """Takes values as they were typed. Plain YAML reads `no` as false, and `010` as 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]!r} is given twice")
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        """The settings turn text into whatever type each of them has."""
        if re.fullmatch(r"[+-]?\d+", node.value):
            return int(node.value)
        return {"true": True, "false": False}.get(node.value.lower(), node.value)


for _kind in ("bool", "int", "timestamp"):
    _StrictLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _StrictLoader.as_typed)


def parse_value(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{where} is not valid YAML: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SettingsError(f"The settings file {path} does not exist.")
    settings = parse_value(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `name: value`.")
    version = settings.pop("format_version", FORMAT_VERSION)
    settings = upgrade(settings, version, path, SettingsError)
    _check_network(settings, path)
    return settings


def _check_network(settings: dict[str, Any], path: Path) -> None:
    """A saved file spells its network out, so editing the name alone would change nothing."""

    def spells_out(network: str) -> bool:
        preset = network_defaults(settings | {"network": network})
        shaping = ("architecture", "width_growth", "cell_growth")
        return bool(preset) and all(settings.get(name) == preset[name] for name in shaping)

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
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(path, text)
