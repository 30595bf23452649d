"""What a test leaves for a viewer such as CloudCompare, and for a benchmark's server."""

from pathlib import Path

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data._labels import class_codes
from kpconv.data._source import Source
from kpconv.inference._labelling import Labelling
from kpconv.io import write_cloud


def write_test_files(folder: Path, source: Source, labelling: Labelling, ply: bool) -> None:
    config, prediction = labelling.task.config, labelling.prediction(slice(None))
    if source.submit is not None:
        source.submit(folder, prediction.labels)
    if not ply:
        return
    xyz = np.concatenate([part.xyz for part in source.read()])
    fields = {"preds": prediction.labels, "confidence": prediction.confidence}
    ours = tuple(fields)
    if source.labelled:
        codes = np.append(class_codes(config).astype(np.int32), np.int32(IGNORED))
        fields["class"] = codes[labelling.cells.truth]
    name = f"{source.name}.ply"
    write_cloud(
        folder / "predictions" / name,
        Cloud(xyz, fields, predicted_fields=ours, predicted_classes=config.classes),
    )
    probabilities = dict(zip(config.classes, prediction.probabilities.T, strict=True))
    write_cloud(folder / "probs" / name, Cloud(xyz, probabilities))
