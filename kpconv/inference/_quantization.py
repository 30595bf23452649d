"""int8 for the products with the weights. Distances, influences and indices stay exact."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.batch import Batch
from kpconv.data._augment import Augmentation
from kpconv.data._batching import make_batch
from kpconv.data._source import Source
from kpconv.data._subsampling import subsample_source
from kpconv.datasets._registry import dataset_for
from kpconv.datasets._simulator import simulate_survey
from kpconv.errors import DataError
from kpconv.inference._windows import plan_windows
from kpconv.model._checkpoint import Checkpoint
from kpconv.model._loading import BUILT_IN
from kpconv.model._onnx import import_extra, named_inputs

_log = logging.getLogger(__name__)

_MOST_SOURCES, _CROPS = 8, 32
_PRODUCTS = ["MatMul", "Gemm"]


def _calibration_sources(checkpoint: Checkpoint, data: Sequence[Path]) -> list[Source]:
    config, paths = checkpoint.config, list(map(str, data))
    dataset = dataset_for(config)
    if paths and dataset.is_root(paths, config):
        config, paths = config.replace(train_data=paths), []
    if paths or config.train_data:
        return dataset.at(paths, config) if paths else dataset.sources(config, "train")
    if checkpoint.path != BUILT_IN["aerial"]:
        raise DataError("--int8 needs clouds to calibrate on: kpconv export MODEL PATH... --int8")
    _log.warning("Calibrating on a simulated survey. Name some of your own tiles to do better.")
    return [Source.of_cloud(simulate_survey(0))]


def calibration_batches(checkpoint: Checkpoint, data: Sequence[Path]) -> list[Batch]:
    """Windows spread over `data`, which needs no labels, or else over the training data."""
    config, sources = checkpoint.config, _calibration_sources(checkpoint, data)
    sources = _spread(sources, _CROPS if config.crop_shape == "whole" else _MOST_SOURCES)
    batches = []
    for source in sources:
        cells, _ = subsample_source(source, config, labelled=False)
        for window in _spread(plan_windows(cells, 1, config), _CROPS // len(sources)):
            crop = cells.crop(0, window.centre, config)
            batches.append(make_batch([crop], [Augmentation()], config))
    if not batches:
        raise DataError("The data to calibrate on holds no points.")
    return batches


def _spread(items: list, most: int) -> list:
    return items[:: max(1, -(-len(items) // most))]


def _isolate_products(graph: Any) -> list[str]:
    """Names the products to quantise, and gives each its own copy of its input.

    Otherwise the shortcuts and skips that share the input would get the rounded values too.
    """
    weights = {tensor.name for tensor in graph.initializer}
    places = [
        place
        for place, node in enumerate(graph.node)
        if node.op_type in _PRODUCTS and node.input[1] in weights
    ][1:-1]  # The first sees the raw features and the last gives the logits; both are tiny.
    names = [graph.node[place].name for place in places]
    for place in reversed(places):
        product = graph.node[place]
        shared, product.input[0] = product.input[0], f"{product.name}_input"
        copy = import_extra("onnx").helper.make_node("Identity", [shared], [product.input[0]])
        graph.node.insert(place, copy)
    return names


def quantize(graph: Any, batches: Sequence[Batch]) -> Any:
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
