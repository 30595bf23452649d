"""S3DIS: six areas of office buildings."""

import functools
import io
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.errors import DataError
from kpconv.settings import Splitting
from kpconv.specs import overlay

_log = logging.getLogger(__name__)

_CLASSES = common.numbered(
    "ceiling floor wall beam column window door chair table bookcase sofa board clutter"
)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\xff]+")
_MOST_FAULTS_IN_A_LINE = 6


def _find(root: Path, splitting: Splitting) -> common.Splits:
    """A cloud is an area, or with `rooms` one of its rooms. The original's PLY files have none."""
    sources: list[Source] = []
    for area in sorted(root.glob("Area_*")):
        for folder in sorted(area.glob("*")) if splitting.rooms else [area]:
            name = f"{area.name}_{folder.name}" if splitting.rooms else area.name
            if files := sorted(folder.glob("*/" * (folder == area) + "Annotations/[!.]*.txt")):
                sources.append(Source(name, tuple(files), functools.partial(_read, files)))
    found = set(map(_area_of, sources))
    files = sorted(root.glob("original_ply/Area_*.ply"))
    sources += [Source.of_file(file) for file in files if file.stem not in found]
    return common.split_by_name(sources, splitting, _area_of)


def _area_of(source: Source) -> str:
    is_native = source.files[0].suffix == ".txt"
    return source.files[0].parents[2].name if is_native else source.name


def _read(files: list[Path]) -> Iterator[Cloud]:
    for number, file in enumerate(files, 1):
        name = file.stem.rpartition("_")[0].replace("stairs", "clutter")
        if name not in _CLASSES:
            raise DataError(f"{file}: {name!r} is not a class of S3DIS.")
        content = file.read_bytes()
        if _CONTROL_BYTES.search(content):
            _log.warning("%s has stray control bytes. They are repaired in memory only.", file)
            content = b"\n".join(map(_repair, content.split(b"\n")))
        rows = common.parse_rows(io.BytesIO(content), file, columns=6)
        fields = dict(zip(("red", "green", "blue"), rows[:, 3:].T, strict=True))
        fields["class"] = np.full(len(rows), _CLASSES[name][0])
        fields["instance"] = np.full(len(rows), number, np.int32)
        yield Cloud(rows[:, :3], fields, name=str(file))


def _repair(line: bytes) -> bytes:
    """A stray byte lies inside a number or stands for a space: whichever leaves six numbers."""
    first, *rest = _CONTROL_BYTES.split(line)
    for fillers in itertools.product([b"", b" "], repeat=min(len(rest), _MOST_FAULTS_IN_A_LINE)):
        repaired = first + b"".join(map(bytes.__add__, fillers, rest))
        words = repaired.split()
        if len(words) in (0, 6) and all(re.fullmatch(rb"-?\d+\.?\d*", word) for word in words):
            return repaired
    return line


S3DIS = common.Benchmark(
    name="S3DIS",
    home="the Stanford 2D-3D-S project (Stanford3dDataset_v1.2)",
    layout="Area_N/<room>/Annotations/<class>_<i>.txt, or original_ply/Area_N.ply",
    find=_find,
    folds=[f"Area_{number}" for number in range(1, 7)],
    recipe={
        **common.PUBLISHED,
        "classes": _CLASSES,
        "held_out": ["Area_5"],
        "architecture": common.DEFORMABLE_ENCODER + common.DECODER,
        "features": ["one", "color", "absolute_height"],
        "cell_size": 0.03,
        "crop_radius": 1.2,
        "crops_per_batch": 6,
    },
)

# KPConvX-L (Thomas et al., CVPR 2024). Four crops at a time, six times over, make its step of 24.
LARGE_RECIPE = {
    **overlay(S3DIS.recipe, {"network": "kpconvx_paper_large"}),
    "dataset": S3DIS.name,
    "rooms": True,
    "features": ["one", "standard_color", "z"],
    "sampling": "clouds",
    "augment_noise": 0.005,
    "test_protocol": "whole",
    "cell_size": 0.04,
    "crop_radius": 2.1,
    "crops_per_batch": 4,
    "accumulate": 6,
    "neighbor_limits": [12, 16, 20, 20, 20],
    "turn_grids": False,
    "batch_norm_momentum": 0.1,
    "optimizer": "adamw",
    "learning_rate": 5e-3,
    "momentum": 0.9,
    "weight_decay": 0.05,
    "warmup": 30 / 450,
    "warmup_curve": "exponential",
    "steady_epochs": 35,
    "tenfold_decay_epochs": 120,
    "epochs": 450,
    "steps_per_epoch": 300,
}
