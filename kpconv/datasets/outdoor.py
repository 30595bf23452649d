"""NPM3D, Toronto3D, SensatUrban and DALES: outdoor scenes, one file each."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.io import ply
from kpconv.io.files import write_atomically
from kpconv.settings import Splitting

_LABEL_PROPERTY = re.compile(rb"property\s+\w+\s+(scalar_)?(class|label)\s", re.IGNORECASE)
# SensatUrban's own download has fewer points in these than their headers promise.
_CUT_SHORT = {f"cambridge_block_{number}" for number in (0, 1, 34)}
# Folders with the same land: the original's subsampled copies, and NPM3D's in other classes.
_OTHER_COPY = re.compile(r"input_.*|.*50_classes")


def _find(
    pattern: str,
    submit: Callable[[str, Path, np.ndarray], Path] | None,
    root: Path,
    splitting: Splitting,
) -> common.Splits:
    """Files of the right name at any depth."""
    sources: dict[str, Source] = {}
    for file in sorted(root.rglob("*.ply"), key=lambda file: (len(file.parts), file)):
        is_other = any(map(_OTHER_COPY.fullmatch, file.relative_to(root).parts[:-1]))
        if re.fullmatch(pattern, file.stem) and not is_other:
            with file.open("rb") as stream:
                labelled = bool(_LABEL_PROPERTY.search(stream.read(4096).split(b"end_header")[0]))
            writer = None if submit is None or labelled else functools.partial(submit, file.stem)
            source = replace(Source.of_file(file), labelled=labelled, submit=writer)
            if file.stem in _CUT_SHORT:
                source = replace(source, read=functools.partial(ply.read_whole_rows, file))
            sources.setdefault(file.stem, source)
    return common.split_by_name(list(sources.values()), splitting)


def _submit_bytes(name: str, folder: Path, codes: np.ndarray) -> Path:
    with write_atomically(folder / f"{name}.label") as stream:
        stream.write(codes.astype(np.uint8).tobytes())
    return folder / f"{name}.label"


def _find_dales(root: Path, splitting: Splitting) -> common.Splits:
    """It has no validation split. Unless `held_out` names tiles, every tenth one serves."""

    def tiles(split: str) -> list[Source]:
        files = sorted(root.glob(f"{split}/[!.]*"), reverse=True)
        by_name = {f.stem: f for f in files if f.suffix.lower() in (".las", ".laz", ".ply")}
        return [Source.of_file(by_name[name]) for name in sorted(by_name)]

    training = tiles("train")
    held_out = splitting.held_out or [source.name for source in training[1::10]]
    return common.split_by_name(training, splitting.replace(held_out=held_out)) | {
        "test": tiles("test")
    }


NPM3D = common.Benchmark(
    name="NPM3D",
    home="the Paris-Lille-3D benchmark of Mines Paris (10 classes)",
    layout="Lille1_1.ply, Lille1_2.ply, Lille2.ply, Paris.ply; to submit, also its test files",
    find=functools.partial(
        _find, r"Lille1_[12]|Lille2|Paris|ajaccio_(2|57)|dijon_9", common.submit_lines
    ),
    recipe={
        **common.PUBLISHED,
        "classes": common.numbered(
            "ground building pole bollard trash barrier pedestrian car natural", first_code=1
        ),
        "held_out": ["Lille1_2"],
        "cell_size": 0.06,
        "crop_radius": 3,
        "crops_per_batch": 6,
    },
)

TORONTO3D = common.Benchmark(
    name="Toronto3D",
    home="the Toronto-3D project of the University of Waterloo",
    layout="L001.ply, L002.ply, L003.ply, L004.ply",
    find=functools.partial(_find, r"L00\d", None),
    recipe={
        **common.PUBLISHED,
        "classes": common.numbered(
            "road road_marking natural building utility_line pole car fence", first_code=1
        ),
        "held_out": ["L002"],
        "features": ["one", "color"],
        "cell_size": 0.08,
        "crop_radius": 3,
        "crops_per_batch": 4,
        "aggregation": "closest",
        "extent": 1.0,
        "epochs": 400,
    },
)

SENSATURBAN = common.Benchmark(
    name="SensatUrban",
    home="the SensatUrban project of the University of Oxford",
    layout="train/<city>_block_<n>.ply; to submit, test/<city>_block_<n>.ply",
    find=functools.partial(_find, r"[a-z]+_block_\d+", _submit_bytes),
    recipe={
        **common.PUBLISHED,
        "classes": common.numbered(
            "ground vegetation building wall bridge parking rail traffic_road street_furniture "
            "car footpath bike water"
        ),
        # The organisers' own split.
        "held_out": [f"birmingham_block_{n}" for n in (1, 5)]
        + [f"cambridge_block_{n}" for n in (7, 10)],
        "architecture": common.DEFORMABLE_ENCODER + common.DECODER,
        "deform_radius": 6,
        "features": ["one", "color", "absolute_height"],
        "cell_size": 0.2,
        "crop_radius": 4,
        "crops_per_batch": 6,
        "class_weights": "inverse_sqrt",
    },
)

DALES = common.Benchmark(
    name="DALES",
    home="the Dayton Annotated Laser Earth Scan of the University of Dayton",
    layout="train/<tile>.las and test/<tile>.las, or the same as PLY",
    find=_find_dales,
    recipe={
        "classes": common.numbered(
            "ground vegetation car truck power_line fence pole building", first_code=1
        ),
        "features": ["one", "above_terrain"],
        "cell_size": 0.25,
        "crop_shape": "cylinder",
        "crop_radius": 12,
        "crops_per_batch": 6,
        "width": 64,
        "learning_rate": 5e-3,
        "epochs": 200,
        "steps_per_epoch": 500,
    },
    scored_split="test",
)
