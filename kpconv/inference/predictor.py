"""Labels for new data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.errors import ModelError
from kpconv.inference.driver import Run, label_files
from kpconv.inference.engine import Engine
from kpconv.inference.labelling import Prediction
from kpconv.inference.output_fields import output_for
from kpconv.io.formats import PathLike
from kpconv.model.loading import (
    change_for_use,
    load_checkpoint,
    load_weights,
    network_for,
)
from kpconv.runtime import choose_device
from kpconv.settings.data import for_this_call


class Predictor:
    """Labels clouds and files with a trained model. The same input always gets the same labels.

    Args:
        model: A run folder, a checkpoint, an exported file or the name of a built-in model.
        device: Such as "cpu" or "cuda:1". By default, a GPU if there is one.
        net: The network to load the weights into, if it is your own and is not registered.
        settings: Changes to how data is read, as in {"unit": "foot"}.

    Attributes:
        config: The model's settings.

    Raises:
        ModelError: The model is missing or damaged, or its weights do not fit `net`.
        SettingsError: The device cannot be used, or a setting is fixed by the training.
    """

    def __init__(
        self,
        model: PathLike,
        device: torch.device | str | None = None,
        *,
        net: nn.Module | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._engine = load_engine(model, device, for_this_call(settings or {}), net)
        self.config = self._engine.config

    def predict(self, cloud: Cloud, votes: int = 1) -> Prediction:
        """Label a cloud that is in memory.

        Args:
            cloud: It must have the fields that the model's features read.
            votes: Passes to average. Each one after the first is shifted and augmented.

        Returns:
            A class, a confidence and probabilities for every point.

        Raises:
            DataError: A field is missing, or the coordinates are in degrees or not finite.
            ModelError: The model gives no class scores.
            SettingsError: `votes` is below 1.
        """
        return self._engine.label(Source.of_cloud(cloud), votes).prediction(slice(None))

    def embed(self, cloud: Cloud) -> np.ndarray:
        """Give each point the features that the network's head would get.

        Args:
            cloud: As for `predict`.

        Returns:
            (N, C) float32, in the cloud's order. The points of a cell share a row.

        Raises:
            DataError: As for `predict`, or the cloud is empty.
            ModelError: The model is exported, or is a network of your own with no `embed`.
        """
        if not callable(getattr(self._engine.net, "embed", None)):
            raise ModelError(f"{type(self._engine.net).__name__} has no embed(batch) method.")
        return self._engine.average(Source.of_cloud(cloud), "embedding")[""]

    def outputs(self, cloud: Cloud) -> Any:
        """Give each point the network's own outputs, such as the values of a regression.

        Args:
            cloud: As for `predict`.

        Returns:
            (N, outputs) float32, in the cloud's order. If the network returns a dict, so does this,
            with each of its tensors that has a row for each point.

        Raises:
            DataError: As for `predict`, or the cloud is empty.
        """
        outputs = self._engine.average(Source.of_cloud(cloud), "outputs")
        return outputs[""].reshape(len(cloud), -1) if "" in outputs else outputs

    def predict_file(
        self,
        path: PathLike,
        out: PathLike,
        votes: int = 1,
        *,
        extra: Sequence[str] = ("preds", "confidence"),
        into: str | None = None,
        keep: Sequence[int] | None = None,
    ) -> None:
        """Write a file again with its labels, as `kpconv predict` does. LAS and LAZ are streamed.

        Args:
            path: The cloud to label. It is never changed.
            out: The file to write; its extension chooses the format.
            votes: As in `predict`.
            extra: The fields to add, of "preds", "confidence", "probabilities", and the names of
                the network's other outputs. One of three columns becomes name_0, name_1 and name_2.
            into: A field that takes the classes too, such as "classification".
            keep: The old codes that `into` leaves alone. By default, those that the model does
                not cover, except 0 and 1. Noise is left alone too, unless this is empty.

        Raises:
            DataError: The input cannot be labelled, or `out` exists and is not as kpconv wrote it.
            SettingsError: The options are not valid.
        """
        output = output_for(self._engine, [extra] if isinstance(extra, str) else extra, into, keep)
        label_files(Run(self._engine, {Path(path): Path(out)}, output, votes))


def load_engine(
    model: PathLike,
    device: torch.device | str | None,
    changes: dict[str, Any],
    net: nn.Module | None = None,
    on_own_data: bool = False,
) -> Engine:
    checkpoint = load_checkpoint(model)
    config = change_for_use(checkpoint.config, changes, on_own_data)
    net = load_weights(network_for(checkpoint) if net is None else net, checkpoint)
    return Engine(net, config, choose_device(device))
