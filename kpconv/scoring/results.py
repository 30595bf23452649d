"""What a benchmark's test writes, a part of a cloud at a time: PLY files, and a submission."""

import functools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.labels import label_codes
from kpconv.data.source import Source
from kpconv.inference.labelling import Labelling
from kpconv.io import ply
from kpconv.io.disk import release
from kpconv.io.files import write_atomically
from kpconv.io.ownership import write_output

SUBMISSION = "submission"


def all_codes(labelling: Labelling) -> np.ndarray:
    parts = labelling.task.scored_together(len(labelling))
    return np.concatenate([labelling.codes(points) for points in parts])


@functools.lru_cache(1)
def _palette(*classes: str) -> np.ndarray:
    from kpconv.io.palette import class_colors  # It loads matplotlib.

    return class_colors(classes)


def write_clouds(folder: Path, source: Source, labelling: Labelling) -> None:
    config, truth = labelling.task.config, labelling.cells.truth
    palette = _palette(*config.classes)

    def predictions() -> Iterator[Cloud]:
        for points, xyz in source.positions():
            prediction = labelling.prediction(points)
            fields = {"preds": prediction.labels, "confidence": prediction.confidence}
            if prediction.instances is not None:
                fields["instance"] = prediction.instances
            colors = palette[labelling.classes(points)]
            fields |= zip(("red", "green", "blue"), colors.T, strict=True)
            ours = tuple(fields)
            if source.labelled:
                fields["class"] = label_codes(config)[truth[points]]
                release(truth)
            yield Cloud(xyz, fields, predicted_fields=ours, predicted_classes=config.classes)

    probabilities = (
        Cloud(xyz, dict(zip(config.classes, labelling.probabilities(points).T, strict=True)))
        for points, xyz in source.positions()
    )
    for name, parts in (("predictions", predictions()), ("probs", probabilities)):
        with write_output(folder / name / f"{source.name}.ply", folder) as stream:
            ply.write_parts(stream, parts, len(labelling))


def pack_submission(folder: Path, files: Sequence[Path]) -> None:
    """Beside the folder. SemanticKITTI's validator wants an entry for each folder too."""
    names = {file.relative_to(folder) for file in files}
    names |= {parent for name in names for parent in name.parents[:-1]}
    with (
        write_atomically(folder.with_suffix(".zip")) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in sorted(names):
            archive.write(folder / name, name)
