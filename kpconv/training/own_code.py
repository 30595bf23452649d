"""A run stores only the names of the user's own parts, so it needs them again to go on."""

import functools
import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.model.checkpoint import pack

# The setting that records each part: what the part is, and how Python gives it.
OWN_PARTS = {
    "own_loss": ("a loss", "ModelTrainer(net, config, run, loss=...)"),
    "own_transform": ("a transform", "prepare(config, transform=...)"),
    "own_optimizer": ("an optimiser", "ModelTrainer(net, config, run, optimizer=...)"),
}


def name_of(part: object) -> str | None:
    if isinstance(part, functools.partial):
        return name_of(part.func)
    if isinstance(part, torch.optim.Optimizer):  # Runs with other rates are not seeds of one.
        return f"{type(part).__name__} at {part.defaults.get('lr')}"
    return None if part is None else getattr(part, "__name__", type(part).__name__)


def check_same_part(setting: str, old: Config, name: str | None) -> None:
    """Only whether there is one: it may have been renamed since."""
    (part, call), old_name = OWN_PARTS[setting], getattr(old, setting)
    if old_name and not name:
        raise ModelError(
            f"The run was trained with {part} of your own, {old_name}. Continue it from Python, "
            f"and give that again: {call}."
        )
    if name and not old_name:
        raise ModelError(
            f"The run was trained without {part} of your own. Fine-tune from it instead."
        )


def how_to_continue(config: Config, own_network: str | None, run: Path) -> str:
    if own_network or any(getattr(config, setting) for setting in OWN_PARTS):
        return f"Continue with your own code and ModelTrainer(net, config, {str(run)!r}, ...)"
    imports = "".join(f"--import {module} " for module in dict.fromkeys(config.imports.values()))
    return f"Continue with: kpconv {imports}train --resume {run}"


def refuse_own_parts(settings: Mapping[str, Any]) -> None:
    """For a command, which would train without them."""
    for setting, (part, _) in OWN_PARTS.items():
        if settings.get(setting):
            raise SettingsError(
                f"These settings name {part} of your own, {settings[setting]}, which only Python "
                f"can give. To train without it, add --set {setting}=null."
            )


def storable_state(part: Any) -> Any:
    """Its `state_dict()`. A checkpoint with a user's object in it would never open again."""
    state, buffer = part.state_dict(), io.BytesIO()
    try:
        torch.save(pack(state), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise ModelError(
            f"The state_dict() of {name_of(part)} cannot go into a checkpoint. It may hold only "
            "tensors, arrays of numbers, numbers and text, in lists and dicts."
        ) from None
    return state
