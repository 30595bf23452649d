"""The built-in model against its ONNX exports, on the aerial tiles. See docs/export.md."""

import tempfile
from pathlib import Path

import numpy as np
from harness import AERIAL_CLASSES, aerial_data
from networks import read_folder, score

import kpconv
from kpconv.export.exporter import export_model
from kpconv.model.loading import load_checkpoint


def main() -> None:
    data, built_in = aerial_data(), "aerial"
    val, first = read_folder(data / "val"), None
    with tempfile.TemporaryDirectory() as folder:
        models = {"fused": built_in} | {
            kind: Path(folder, f"{kind}.onnx") for kind in ("float", "int8")
        }
        export_model(built_in, models["float"], False, [])
        export_model(built_in, models["int8"], True, [data / "train"])
        for name, model in models.items():
            predictor = kpconv.Predictor(model)
            scores, rate, labels = score(
                lambda cloud, p=predictor: p.predict(cloud).labels, val, AERIAL_CLASSES
            )
            first = labels if first is None else first
            size = load_checkpoint(model).path.stat().st_size
            print(
                f"{name}: {size / 1e6:.1f} MB, mIoU {scores.miou:.4f}, "
                f"{np.mean(labels == first):.4%} the same labels, {rate:,.0f} points/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
