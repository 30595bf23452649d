"""`kpconv export`: checks the request, and finds the windows that calibrate int8."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.registry import check_still_there, find_sources
from kpconv.datasets.simulator import simulate_survey
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.export.graph import write_exported
from kpconv.inference.windows import plan_windows
from kpconv.io.formats import PathLike
from kpconv.io.ownership import check_replaceable
from kpconv.model import onnx
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network, load_checkpoint, load_weights

_log = logging.getLogger(__name__)

_WINDOWS, _FEWEST_WINDOWS_OF_A_CLOUD = 32, 4


def export_model(model: PathLike, out: Path, int8: bool, data: Sequence[Path]) -> None:
    """`data` calibrates int8, in place of the model's training data."""
    if out.suffix.lower() != onnx.SUFFIX:
        raise SettingsError(f"--out needs a name that ends in {onnx.SUFFIX}, got {out}.")
    if data and not int8:
        raise SettingsError("Data is used to calibrate --int8 only. Add it, or name no data.")
    for name in ("onnx", "onnxscript", "onnxruntime"):
        onnx.import_extra(name)
    check_replaceable(out)

    checkpoint = load_checkpoint(model)
    if onnx.GRAPH in checkpoint.weights:
        raise ModelError(f"{model} is already exported. Give the run or the checkpoint instead.")
    net = build_network(checkpoint.config).eval()
    try:
        load_weights(net, checkpoint)
    except ModelError:
        raise ModelError(
            f"{model} holds a network of your own, and only kpconv's or a registered one can be "
            "exported. See kpconv.nn.register_network."
        ) from None
    batches = _calibration_batches(checkpoint, data) if int8 else []

    _log.info("Tracing the network.")
    try:
        write_exported(out, net, checkpoint, batches)
    except torch.onnx.OnnxExporterError as error:
        if not checkpoint.config.imports:
            raise
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"{model} cannot be traced with your {', '.join(checkpoint.config.imports)}: {reason} "
            "Your code must pass torch.export, so its path must not depend on a tensor's values."
        ) from None


def _calibration_sources(checkpoint: Checkpoint, data: Sequence[Path]) -> list[Source]:
    if not data:
        check_still_there(checkpoint.config, "Name clouds to calibrate on: export MODEL PATH...")
    if data or checkpoint.config.train_data:
        return find_sources(checkpoint.config, data, "train")[0]
    if checkpoint.card is None:
        raise DataError("--int8 needs clouds to calibrate on: kpconv export MODEL PATH... --int8")
    _log.warning("Calibrating on a simulated survey. Name some of your own tiles to do better.")
    return [Source.of_cloud(simulate_survey(0))]


def _calibration_batches(checkpoint: Checkpoint, data: Sequence[Path]) -> list[Batch]:
    """Windows spread over `data`, which needs no labels, or else over the training data."""
    config, sources = checkpoint.config, _spread(_calibration_sources(checkpoint, data), _WINDOWS)
    batches: list[Batch] = []
    # Large clouds give several windows each, so that few of them need to be read.
    each = max(_WINDOWS // len(sources), _FEWEST_WINDOWS_OF_A_CLOUD)
    for number in np.random.default_rng(0).permutation(len(sources)):
        cells, _ = subsample_source(sources[number], config, labelled=False)
        for window in _spread(plan_windows(cells, 1, config), each):
            batches.append(
                stack_crops([cells.crop(0, window.centre, config)], [Augmentation()], config)
            )
        if len(batches) >= _WINDOWS:
            break
    if not batches:
        raise DataError("The data to calibrate on holds no points.")
    return batches


def _spread(items: list, most: int) -> list:
    return items[:: max(1, -(-len(items) // most))]
