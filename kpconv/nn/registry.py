"""Blocks and networks from a user's module, under names that settings and commands can use."""

import inspect
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.nn.layers import Block
from kpconv.settings import Architecture
from kpconv.settings.base import NETWORK
from kpconv.settings.network import how_to_import
from kpconv.specs import (
    BLOCKS,
    DEFAULT_NETWORK,
    NETWORKS,
    OWN_BLOCKS,
    OWN_NETWORKS,
    Registered,
    network_defaults,
)


def register_block(name: str, cls: type[Block], *, like: str = "kpconvd_slim") -> None:
    """Let the setting `architecture` name a block of your own.

    Args:
        name: Made of letters, digits and underscores. Registering it again replaces the class.
        cls: A subclass of `Block`.
        like: The block of kpconv's whose place it can take. The default stays on its level, and
            has neighbours. One like "cell_pool" returns the next level's features, and one like
            "nearest_upsample" is called as `forward(x, batch, skip)`.

    Raises:
        SettingsError: The name is one of kpconv's, `like` is not, or `cls` is no `Block`.
    """
    _check("block", name, like, BLOCKS)
    if not (inspect.isclass(cls) and issubclass(cls, Block)):
        raise SettingsError(
            f"The block {name!r} must be a subclass of kpconv.nn.Block, with "
            f"build(in_channels, width, settings) and forward(x, batch), not {cls!r}."
        )
    OWN_BLOCKS[name] = Registered(cls, like, _calling_module(), {})


def register_network(
    name: str, cls: type[nn.Module], *, like: str = DEFAULT_NETWORK, **settings: Any
) -> None:
    """Let the setting `network` name a network of your own.

    Args:
        name: Made of letters, digits and underscores. Registering it again replaces the class.
        cls: It is built as `cls(config)`, and maps a `Batch` to logits, or to a dict with "logits".
        like: The network of kpconv's whose pyramid and defaults it gets.
        **settings: Other defaults of the network's settings, such as an `architecture`.

    Raises:
        SettingsError: The name is one of kpconv's, `like` is not, `cls` is no module's class, or a
            setting cannot work.
    """
    _check("network", name, like, NETWORKS)
    if not (inspect.isclass(cls) and issubclass(cls, nn.Module)):
        raise SettingsError(f"The network {name!r} must be a subclass of nn.Module, not {cls!r}.")
    Config(network=like, **settings)
    if others := settings.keys() - Config.that_shape(NETWORK) - network_defaults({}).keys():
        raise SettingsError(f"{min(others)} is no setting of a network. Give it to each run.")
    OWN_NETWORKS[name] = Registered(cls, like, _calling_module(), settings)


def registered(name: str, among: dict[str, Registered], settings: Architecture) -> Any:
    """The class of a name in `settings.imports`. Stored settings never import it themselves."""
    if name not in among:
        raise ModelError(how_to_import(name, settings.imports[name]))
    return among[name].cls


def _check(kind: str, name: str, like: str, ours: Collection[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name in ours:
        raise SettingsError(
            f"A {kind} cannot be named {name!r}. Use letters, digits and underscores, and no name "
            "of kpconv's own."
        )
    if like not in ours:
        raise SettingsError(f"like must be one of {', '.join(ours)}; not {like!r}.")


def _calling_module() -> str:
    """The name by which to import the module that registers. A script's is that of its file."""
    names = sys._getframe(2).f_globals
    module = names.get("__name__", "__main__")
    return Path(names.get("__file__", module)).stem if module == "__main__" else module
