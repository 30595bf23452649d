"""NPM3D, Toronto3D and SensatUrban: outdoor scenes, one PLY file each."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.config import Config
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.io.files import write_atomically, write_text

_LABEL_PROPERTY = re.compile(rb"property\s+\w+\s+(scalar_)?(class|label)\s", re.IGNORECASE)


def _find(
    pattern: str, submit: Callable[[str, Path, np.ndarray], None] | None, root: Path, config: Config
) -> common.Splits:
    """Files of the right name at any depth, but not the original's subsampled `input_*` copies."""
    sources: dict[str, Source] = {}
    for file in sorted(root.rglob("*.ply"), key=lambda file: (len(file.parts), file)):
        if re.fullmatch(pattern, file.stem) and not file.parent.name.startswith("input_"):
            with file.open("rb") as stream:
                labelled = bool(_LABEL_PROPERTY.search(stream.read(4096).split(b"end_header")[0]))
            writer = None if submit is None or labelled else functools.partial(submit, file.stem)
            sources.setdefault(
                file.stem, replace(Source.of_file(file), labelled=labelled, submit=writer)
            )
    return common.split_by_name(list(sources.values()), config)


def _submit_lines(name: str, folder: Path, codes: np.ndarray) -> None:
    write_text(folder / "submission" / f"{name}.txt", "".join(f"{c}\n" for c in codes.tolist()))


def _submit_bytes(name: str, folder: Path, codes: np.ndarray) -> None:
    with write_atomically(folder / "submission" / f"{name}.label") as stream:
        stream.write(codes.astype(np.uint8).tobytes())


NPM3D = common.Benchmark(
    name="NPM3D",
    home="the Paris-Lille-3D benchmark of Mines Paris (10 classes)",
    layout="Lille1_1.ply, Lille1_2.ply, Lille2.ply, Paris.ply; to submit, also its test files",
    find=functools.partial(_find, r"Lille\d(_\d)?|Paris|ajaccio_\d+|dijon_\d+", _submit_lines),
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
        "held_out": [f"cambridge_block_{n}" for n in (1, 7, 13, 20, 28)]
        + [f"birmingham_block_{n}" for n in (4, 7)],
        "architecture": common.DEFORMABLE_ENCODER + common.DECODER,
        "deform_radius": 6,
        "features": ["one", "color", "absolute_height"],
        "cell_size": 0.2,
        "crop_radius": 4,
        "crops_per_batch": 6,
        "class_weights": "inverse_sqrt",
    },
)
