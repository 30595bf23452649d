"""Point-cloud segmentation with kernel point convolution.

docs/python.md lists the public modules and names. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # ruff: noqa: F401
    from kpconv.batch import Batch
    from kpconv.cloud import Cloud
    from kpconv.config import Config
    from kpconv.data.loader import make_batch
    from kpconv.errors import KPConvError
    from kpconv.inference.labelling import Prediction
    from kpconv.inference.predictor import Predictor
    from kpconv.io import read_cloud, write_cloud
    from kpconv.metrics import Scores
    from kpconv.model.loading import load_model, save_model
    from kpconv.scoring.tester import ModelTester
    from kpconv.training.finetuning import finetuning_config
    from kpconv.training.prepare import prepare
    from kpconv.training.trainer import ModelTrainer

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "Batch": "batch",
    "Cloud": "cloud",
    "Config": "config",
    "KPConvError": "errors",
    "ModelTester": "scoring.tester",
    "ModelTrainer": "training.trainer",
    "Prediction": "inference.labelling",
    "Predictor": "inference.predictor",
    "Scores": "metrics",
    "finetuning_config": "training.finetuning",
    "load_model": "model.loading",
    "make_batch": "data.loader",
    "prepare": "training.prepare",
    "read_cloud": "io",
    "save_model": "model.loading",
    "write_cloud": "io",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kpconv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kpconv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
