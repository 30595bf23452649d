"""Traces a network into an ONNX graph, and quantises it."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.data.batches import as_batch
from kpconv.features.table import input_width
from kpconv.geometry.pyramid import pyramid_for
from kpconv.io.ownership import write_output
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.onnx import LEVEL_PARTS, METADATA_KEY, OTHER_OUTPUT, import_extra, named_inputs
from kpconv.nn.outputs import by_name
from kpconv.ops import use_backend
from kpconv.settings import Architecture
from kpconv.settings.network import LOGITS

_OPSET = 18
_PRODUCTS = ["MatMul", "Gemm"]


def write_exported(
    out: Path, net: nn.Module, checkpoint: Checkpoint, calibration: Sequence[Batch]
) -> None:
    """Trace `net` on the reference back end, so that the file has standard operators only.

    With batches to calibrate on, the products with the weights become int8. Distances, influences
    and indices stay exact.
    """
    with _quiet():
        graph = _trace(net, checkpoint.config)
        graph = _quantize(graph, calibration) if calibration else graph
    description = checkpoint.without_paths().description()
    graph.metadata_props.add(key=METADATA_KEY, value=json.dumps(description))
    with write_output(out) as stream:
        stream.write(graph.SerializeToString())


class _FlatInputs(nn.Module):
    def __init__(self, net: nn.Module, names: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.net, self.names, self.outputs = net, names, outputs

    def forward(self, features: Tensor, *tensors: Tensor) -> Any:
        parts: dict[str, Any] = {part: [] for part in LEVEL_PARTS}
        for name, tensor in zip(self.names[1:], tensors, strict=True):
            if name == "context":
                parts[name] = tensor
            else:
                parts[name.rpartition("_")[0]].append(tensor)
        result = self.net(Batch(features, **parts))
        return tuple(result[name] for name in self.outputs) if isinstance(result, dict) else result


def _trace(net: nn.Module, config: Architecture) -> Any:
    inputs = named_inputs(example := _example(config))
    first, *rest = (_free_axes(tensor) for tensor in inputs.values())
    with use_backend("reference"), torch.no_grad():
        rows = example.lengths[0] if config.task == "classification" else example.features
        outputs = list(by_name(net(example), len(rows)))
        program = torch.onnx.export(
            _FlatInputs(net, list(inputs), outputs).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[LOGITS if n in ("", LOGITS) else OTHER_OUTPUT + n for n in outputs],
            dynamic_shapes=(first, tuple(rest)),
            opset_version=_OPSET,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    _tidy(graph.graph)
    return graph


def _example(config: Architecture) -> Batch:
    """Three items with several points at every level: tracing takes a size of 1 for a constant."""
    rng, lengths = np.random.default_rng(0), np.array([300, 400, 500])
    sides = np.geomspace(config.cell_size, 4 * config.cell_at(config.levels), lengths.sum())
    points = rng.permutation(sides)[:, None] * rng.uniform(-1, 1, (lengths.sum(), 3))
    spec = config.replace(neighbor_limits=[8] * config.levels).pyramid
    pyramid = pyramid_for(points.astype(np.float32), lengths, spec)
    features = [
        np.zeros((len(xyz), input_width(config.features)), np.float32) for xyz in pyramid.points
    ]
    context = features[spec.context_level] if spec.context_level else None
    return as_batch(pyramid, features=features[0], context=context)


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


def _isolate_products(graph: Any) -> list[str]:
    """Names the products to quantise, and gives each its own copy of its input.

    Otherwise the shortcuts and skips that share the input would get the rounded values too.
    """
    weights = {tensor.name for tensor in graph.initializer}
    places = [
        place
        for place, node in enumerate(graph.node)
        if node.op_type in _PRODUCTS and node.input[1] in weights and node.input[0] != "context"
    ]
    # Those on raw features are spared, and the last: the logits', and two for each other head.
    places = places[1 : 1 - 2 * len(graph.output)]
    names = [graph.node[place].name for place in places]
    for place in reversed(places):
        product = graph.node[place]
        shared, product.input[0] = product.input[0], f"{product.name}_input"
        copy = import_extra("onnx").helper.make_node("Identity", [shared], [product.input[0]])
        graph.node.insert(place, copy)
    return names


def _quantize(graph: Any, batches: Sequence[Batch]) -> Any:
    onnx, quantization = import_extra("onnx"), import_extra("onnxruntime.quantization")
    products = _isolate_products(graph.graph)
    wanted = [value.name for value in graph.graph.input]

    class Reader:
        remaining = iter(batches)

        def get_next(self) -> dict[str, np.ndarray] | None:
            batch = next(self.remaining, None)
            return {name: named_inputs(batch)[name].numpy() for name in wanted} if batch else None

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=_PRODUCTS,
            nodes_to_quantize=products,
            per_channel=True,
            reduce_range=True,  # or the sums overflow on x86 processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS},
        )
        return onnx.load(target)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the messages of the exporter and the quantiser, which mean nothing to a user."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            yield
    finally:
        logging.disable(previous)
