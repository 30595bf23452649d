"""Labels for new data."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kpconv.cloud import Cloud
from kpconv.data._labels import class_codes
from kpconv.data._source import Source
from kpconv.errors import DataError
from kpconv.inference._labelling import Labeller, Prediction
from kpconv.inference._output import CodeChanges, Output
from kpconv.io._formats import PathLike, check_into, check_output, write_with_additions
from kpconv.model._loading import (
    change_for_use,
    choose_device,
    load_checkpoint,
    load_weights,
    network_for,
)


class Predictor:
    """Labels clouds and files with a trained model: a run folder or a checkpoint.

    The same input always gets the same labels. Pass `net` if the model is a network of your own.
    `settings` may change how data is read, as in {"unit": "foot"}.
    """

    def __init__(
        self,
        model: PathLike,
        device: torch.device | str | None = None,
        *,
        net: nn.Module | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._labeller = load_labeller(model, device, settings or {}, net)
        self.config = self._labeller.config

    def predict(self, cloud: Cloud, votes: int = 1) -> Prediction:
        """Each vote after the first is another pass, shifted and augmented."""
        return self._labeller.label(Source.of_cloud(cloud), votes).prediction(slice(None))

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
        """Write the file again as `out`, as `kpconv predict` does. LAS and LAZ are streamed."""
        source = Source.of_file(Path(path), columns=self.config.columns)
        label_file(self._labeller, source, Path(out), votes, Output(extra, into, keep))


def load_labeller(
    model: PathLike,
    device: torch.device | str | None,
    changes: dict[str, Any],
    net: nn.Module | None = None,
) -> Labeller:
    checkpoint = load_checkpoint(model)
    config = change_for_use(checkpoint.config, changes)
    net = load_weights(network_for(checkpoint) if net is None else net, checkpoint)
    return Labeller(net, config, choose_device(device))


def label_file(
    labeller: Labeller, source: Source, out: Path, votes: int, output: Output
) -> CodeChanges:
    path, config = source.files[0], labeller.config
    if path.exists() and out.exists() and path.samefile(out):
        raise DataError(f"{out} is the input. Choose another name for the output.")
    check_output(out)
    if output.into is not None:
        check_into(path, out, output.into, class_codes(config))
    changes: CodeChanges = Counter()
    additions = output.additions(labeller.label(source, votes), changes)
    write_with_additions(path, config.columns, out, additions)
    return changes
