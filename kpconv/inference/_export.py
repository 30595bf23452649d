"""Writes a model as one ONNX file of standard operators, traced on the reference back end."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config, feature_width
from kpconv.data._pyramids import pyramid_for
from kpconv.errors import ModelError, SettingsError
from kpconv.inference._quantization import calibration_batches, quantize
from kpconv.io._atomic import write_atomically
from kpconv.io._formats import PathLike
from kpconv.model import _onnx
from kpconv.model._loading import build_network, load_checkpoint, load_weights
from kpconv.ops import use_backend

_log = logging.getLogger(__name__)

_OPSET = 18


def export_model(model: PathLike, out: Path, int8: bool, data: Sequence[Path]) -> None:
    """`data` calibrates int8, in place of the model's training data."""
    if out.suffix.lower() != _onnx.SUFFIX:
        raise SettingsError(f"--out needs a name that ends in {_onnx.SUFFIX}, got {out}.")
    if data and not int8:
        raise SettingsError("Data is used to calibrate --int8 only. Add it, or name no data.")
    for name in ("onnx", "onnxscript", "onnxruntime"):
        _onnx.import_extra(name)
    if out.exists():
        try:
            _onnx.read_exported(out)
        except (ModelError, OSError):
            raise ModelError(f"{out} exists, and is no earlier export. Choose another.") from None

    checkpoint = load_checkpoint(model)
    if _onnx.GRAPH in checkpoint.weights:
        raise ModelError(f"{model} is already exported. Give the run or the checkpoint instead.")
    config = checkpoint.config
    try:
        net = load_weights(build_network(config), checkpoint).eval()
    except ModelError:
        raise ModelError(
            f"{model} holds a network of your own, and only kpconv's can be exported."
        ) from None
    batches = calibration_batches(checkpoint, data) if int8 else []

    _log.info("Tracing the network.")
    with _quiet():
        graph = _trace(net, config)
        graph = quantize(graph, batches) if int8 else graph
    description = checkpoint.without_paths().description()
    graph.metadata_props.add(key=_onnx.METADATA_KEY, value=json.dumps(description))
    with write_atomically(out) as stream:
        stream.write(graph.SerializeToString())


class _FlatInputs(nn.Module):
    def __init__(self, net: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.net, self.names = net, names

    def forward(self, features: Tensor, *tensors: Tensor) -> Tensor:
        levels: dict[str, Any] = {part: [] for part in _onnx.LEVEL_PARTS}
        for name, tensor in zip(self.names[1:], tensors, strict=True):
            levels[name.rpartition("_")[0]].append(tensor)
        return self.net(Batch(features, **levels))


def _trace(net: nn.Module, config: Config) -> Any:
    inputs = _onnx.named_inputs(_example(config))
    first, *rest = (_free_axes(tensor) for tensor in inputs.values())
    with use_backend("reference"), torch.no_grad():
        program = torch.onnx.export(
            _FlatInputs(net, list(inputs)).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_shapes=(first, tuple(rest)),
            opset_version=_OPSET,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    _tidy(graph.graph)
    return graph


def _example(config: Config) -> Batch:
    """Three items, wide enough that no level is down to the one point that tracing would fix."""
    rng, lengths = np.random.default_rng(0), np.array([300, 400, 500])
    sides = np.geomspace(config.cell_size, 4 * config.cell_at(config.levels), lengths.sum())
    points = rng.permutation(sides)[:, None] * rng.uniform(-1, 1, (lengths.sum(), 3))
    limits = [8] * config.levels
    pyramid = pyramid_for(
        points.astype(np.float32), lengths, config.replace(neighbor_limits=limits)
    )
    levels: dict[str, Any] = {
        part: list(map(torch.from_numpy, arrays)) for part, arrays in vars(pyramid).items()
    }
    return Batch(torch.zeros(len(points), sum(map(feature_width, config.features))), **levels)


def _free_axes(tensor: Tensor) -> dict[int, Any]:
    is_table = tensor.ndim == 2 and not tensor.is_floating_point()
    columns = {1: torch.export.Dim.AUTO} if is_table else {}
    return {0: torch.export.Dim.DYNAMIC, **columns}


def _tidy(graph: Any) -> None:
    """Drop the inputs that nothing reads, and the stack traces, which name the user's folders."""
    read = {name for node in graph.node for name in node.input}
    for unread in [value for value in graph.input if value.name not in read]:
        graph.input.remove(unread)
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.value_info]:
        part.ClearField("metadata_props")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser talk about their own insides."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            yield
    finally:
        logging.disable(previous)
