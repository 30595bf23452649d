"""Point-cloud segmentation with kernel point convolution.

docs/python.md lists the public modules and names. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kpconv.batch import Batch
    from kpconv.cloud import Cloud
    from kpconv.config import Config
    from kpconv.data.loader import make_batch
    from kpconv.errors import KPConvError
    from kpconv.inference.labelling import Prediction
    from kpconv.inference.predictor import Predictor
    from kpconv.inference.tester import ModelTester
    from kpconv.io import read_cloud, write_cloud
    from kpconv.metrics import Scores
    from kpconv.model.loading import save_model
    from kpconv.training.prepare import prepare
    from kpconv.training.trainer import ModelTrainer

__all__ = [
    "Batch",
    "Cloud",
    "Config",
    "KPConvError",
    "ModelTester",
    "ModelTrainer",
    "Prediction",
    "Predictor",
    "Scores",
    "make_batch",
    "prepare",
    "read_cloud",
    "save_model",
    "write_cloud",
]

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "Batch": "batch",
    "Cloud": "cloud",
    "Config": "config",
    "KPConvError": "errors",
    "ModelTester": "inference.tester",
    "ModelTrainer": "training.trainer",
    "Prediction": "inference.labelling",
    "Predictor": "inference.predictor",
    "Scores": "metrics",
    "make_batch": "data.loader",
    "prepare": "training.prepare",
    "read_cloud": "io",
    "save_model": "model.loading",
    "write_cloud": "io",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kpconv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kpconv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
