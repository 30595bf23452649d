"""Labels for new data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from kpconv.cloud import Cloud
from kpconv.data._labels import class_codes
from kpconv.data._source import Source
from kpconv.errors import DataError
from kpconv.inference._labelling import Labeller, Labelling
from kpconv.io._added import Additions
from kpconv.io._formats import PathLike, check_output, write_with_additions
from kpconv.model._loading import build_network, choose_device, load_checkpoint, load_weights


@dataclass(frozen=True)
class Prediction:
    """For each point, in the cloud's order."""

    labels: np.ndarray  # (N,) the first code of the point's class
    confidence: np.ndarray  # (N,) float32: that class's probability
    probabilities: np.ndarray  # (N, classes) float32, in the order of `config.classes`


class Predictor:
    """Labels clouds and files with a trained model: a run folder or a checkpoint.

    The same input always gets the same labels. Pass `net` if the model is a network of your own.
    """

    def __init__(
        self,
        model: PathLike,
        device: torch.device | str | None = None,
        *,
        net: nn.Module | None = None,
    ) -> None:
        checkpoint = load_checkpoint(model)
        self.config = checkpoint.config
        net = load_weights(build_network(self.config) if net is None else net, checkpoint)
        self._labeller = Labeller(net, self.config, choose_device(device))

    def predict(self, cloud: Cloud, votes: int = 1) -> Prediction:
        """Each vote after the first is another pass, shifted and augmented."""
        return prediction_at(self._labeller.label(Source.of_cloud(cloud), votes), slice(None))

    def predict_file(self, path: PathLike, out: PathLike, votes: int = 1) -> None:
        """Write the file again as `out`, with the fields `preds` and `confidence` added."""
        path, out = Path(path), Path(out)
        if path.exists() and out.exists() and path.samefile(out):
            raise DataError(f"{out} is the input. Choose another name for the output.")
        check_output(out)
        labelling = self._labeller.label(Source.of_file(path), votes)

        def fields(points: slice) -> dict[str, np.ndarray]:
            prediction = prediction_at(labelling, points)
            return {"preds": prediction.labels, "confidence": prediction.confidence}

        write_with_additions(path, out, Additions(fields, self.config.classes))


def prediction_at(labelling: Labelling, points: slice) -> Prediction:
    classes, probabilities = labelling.at(points)
    confidence = probabilities[np.arange(len(classes)), classes]
    return Prediction(class_codes(labelling.task.config)[classes], confidence, probabilities)
