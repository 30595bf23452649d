"""Reads and runs an exported model: one ONNX file, with its settings in the metadata."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.errors import ModelError
from kpconv.model.checkpoint import Checkpoint
from kpconv.settings.network import LOGITS

SUFFIX = ".onnx"
METADATA_KEY = "kpconv"
GRAPH = "onnx_graph"  # As a checkpoint, the file has this one tensor: its own bytes.
OTHER_OUTPUT = "output_"  # before each name but that of the logits, so that none is an input's
LEVEL_PARTS = ("points", "lengths", "neighbors", "pools", "upsamples")


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ModelError(
            f"ONNX models need the export extra, but {error.name or name} is not installed. "
            "In kpconv's folder, run: pip install '.[export]'"
        ) from None


def named_inputs(batch: Batch) -> dict[str, Tensor]:
    """The batch as a graph takes it: features, points_0, neighbors_0, ..."""
    levels = {
        f"{part}_{level}": tensor
        for part in LEVEL_PARTS
        for level, tensor in enumerate(getattr(batch, part))
    }
    context = {} if batch.context is None else {"context": batch.context}
    return {"features": batch.features, **context, **levels}


def open_session(graph: bytes) -> Any:
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # No two batches have the same shape.
    # Its idle threads would spin on the cores that build the next batches.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def read_exported(path: Path) -> Checkpoint:
    import_extra("onnxruntime")
    graph = path.read_bytes()
    try:
        content = json.loads(open_session(graph).get_modelmeta().custom_metadata_map[METADATA_KEY])
        content["format_version"]
    except Exception:  # ONNX Runtime's errors share no other base.
        raise ModelError(f"{path} is damaged, or was not written by `kpconv export`.") from None
    weights = {GRAPH: torch.frombuffer(bytearray(graph), dtype=torch.uint8)}
    return Checkpoint.from_content(content | {"model_state_dict": weights, "progress": None}, path)


class OnnxNetwork(nn.Module):
    """Maps a `Batch` to logits, or to a dict of outputs, through ONNX Runtime, on the CPU."""

    def __init__(self, graph: Tensor) -> None:
        super().__init__()
        self.register_buffer(GRAPH, graph)
        self._session = open_session(graph.numpy().tobytes())

    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        inputs = named_inputs(batch)
        feed = {arg.name: inputs[arg.name].cpu().numpy() for arg in self._session.get_inputs()}
        names = [output.name.removeprefix(OTHER_OUTPUT) for output in self._session.get_outputs()]
        values = [
            torch.from_numpy(v).to(batch.features.device) for v in self._session.run(None, feed)
        ]
        return values[0] if names == [LOGITS] else dict(zip(names, values, strict=True))
