"""The content of a settings file, which may be old or edited, as today's settings."""

import logging
from typing import Any

from kpconv.errors import SettingsError
from kpconv.settings.upgrades import FORMAT_VERSION, upgrade
from kpconv.specs import NETWORKS, network_defaults

_log = logging.getLogger(__name__)


def from_stored(content: dict[str, Any], file: object) -> dict[str, Any]:
    """`file` is what messages call it."""
    settings = dict(content)
    version = settings.pop("format_version", FORMAT_VERSION)
    settings = upgrade(settings, version, file, SettingsError)
    _check_network(settings, file)
    return settings


def _check_network(settings: dict[str, Any], file: object) -> None:
    """A saved file spells its network out, so editing the name alone would change nothing."""

    def spells_out(network: str) -> bool:
        preset = network_defaults(settings | {"network": network})
        shaping = ("architecture", "width_growth", "cell_growth")
        return bool(preset) and all(
            str(settings.get(name)) == str(preset[name]) for name in shaping
        )

    named = settings.get("network")
    if not isinstance(named, str) or named not in NETWORKS or spells_out(named):
        return
    for other in filter(spells_out, NETWORKS):
        problem = (
            f"{file} names the network {named}, but its architecture is that of {other}. "
            f"To change the network, put {other} back and add --set network={named}."
        )
        # An architecture of one's own is saved under the classic network's name.
        if (named, other) != ("kpconv", "kpconv_deformable"):
            raise SettingsError(problem)
        _log.warning(problem)
