"""Our checkpoint: one file with the weights and all that is needed to use them."""

import io
import warnings
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpconv.config import Config
from kpconv.errors import ModelError, SettingsError
from kpconv.io.files import write_atomically
from kpconv.settings.data import PATHS
from kpconv.settings.upgrades import FORMAT_VERSION, upgrade

CHECKPOINTS, CURRENT, BEST = "checkpoints", "current_chkp.tar", "best_chkp.tar"
START = "start_chkp.tar"  # the model that a fine-tuning is held to
_ARRAY = "numpy array"  # marks a tensor that is to be read back as a NumPy array


def last_is_best(config: Config) -> bool:
    """Whether a run keeps its last weights as its best, whatever they score.

    A few held-out labels cannot tell a better model from a luckier one, and a test set must not
    choose the model that it scores.
    """
    are_few = config.holdout_shape == "squares" and not config.best_by
    return not config.val_data and (are_few or config.val_folders == "test")


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, Tensor]
    epoch: int = 0  # how many were finished
    score: float | None = None  # the headline score of the last validation
    progress: dict[str, Any] | None = None  # what a resumed run needs besides
    path: Path = field(default=Path(), compare=False)
    card: str | None = None  # of a built-in model
    own_network: str | None = None  # in words, if the settings alone do not build the network
    is_original: bool = False  # whether it was translated from KPConv-PyTorch's

    def describe(self) -> str:
        best = "last " if last_is_best(self.config) else "best "
        kind = {BEST: best, CURRENT: "last "}.get(self.path.name, "")
        return f"{kind}checkpoint (epoch {self.epoch})"

    def without_paths(self) -> "Checkpoint":
        """A copy to give to others. It names none of the user's folders, and cannot be resumed."""
        return replace(self, config=self.config.replace(**dict.fromkeys(PATHS, ())), progress=None)

    def description(self) -> dict[str, Any]:
        """Plain values: all but the weights and the progress."""
        config = self.config.model_dump(mode="json")
        facts: dict[str, Any] = {"config": config, "epoch": self.epoch, "score": self.score}
        facts["own_network"] = self.own_network
        return {"format_version": FORMAT_VERSION, **facts}

    def save(self, path: Path) -> None:
        content = self.description()
        content |= {"model_state_dict": self.weights, "progress": pack(self.progress)}
        # Through memory, because torch turns a full disk into an error that does not say so.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        with write_atomically(path) as stream:
            stream.write(buffer.getbuffer())

    @classmethod
    def from_content(cls, content: dict[str, Any], path: Path) -> "Checkpoint":
        stored: Any = content.get("config")
        try:
            settings = upgrade(stored, content["format_version"], path, ModelError)
            return cls(
                Config(**settings),
                content["model_state_dict"],
                int(content["epoch"]),
                None if content["score"] is None else float(content["score"]),
                _unpack(content["progress"]),
                path,
                own_network=content.get("own_network"),
            )
        except (KeyError, TypeError, ValueError, AttributeError, SettingsError) as error:
            raise ModelError(f"{path} is not a whole checkpoint: {error}") from None


def read_content(path: Path) -> dict[str, Any]:
    """Tensors and plain values only, so that opening a model never runs code."""
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            # torch does not verify the checksums of the zip that it writes.
            if zipfile.is_zipfile(stream) and zipfile.ZipFile(stream).testzip() is not None:
                raise zipfile.BadZipFile
            stream.seek(0)
            content = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception:  # A damaged file fails in any of a dozen ways.
            content = None
    weights = content.get("model_state_dict") if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise ModelError(
            f"{path} is not a checkpoint, is damaged, or holds more than weights and settings."
        )
    return dict(content)


def pack(value: Any) -> Any:
    """NumPy's values become what `read_content` accepts."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value)}
    if isinstance(value, dict):
        return {key: pack(item) for key, item in value.items()}
    return type(value)(map(pack, value)) if isinstance(value, list | tuple) else value


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy()
        return {key: _unpack(item) for key, item in value.items()}
    return type(value)(map(_unpack, value)) if isinstance(value, list | tuple) else value
