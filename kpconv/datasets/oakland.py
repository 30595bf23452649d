"""Oakland (Munoz et al., CVPR 2009): a street, scanned from a vehicle, in 17 pieces."""

import functools
import re
from pathlib import Path

from kpconv.cloud import Cloud
from kpconv.data.proposal import street_settings
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.settings import Splitting

_NATIVE = ".xyz_label_conf"
_PIECE = re.compile(r"(?:oakland_)?(part[23]_a[a-z])(?:_\w+)?")
_TRAINING, _VALIDATION = "part3_an", "part3_am"
# LAS's code; the benchmark's own; and then those of the fine labels that it merges into that one.
_CLASSES = {
    "ground": [2, 1200, 1202, 1203, 1206, 1301],
    "vegetation": [5, 1004, 1300, 1306],
    "facade": [6, 1400, 1401, 1412],
    "wire": [14, 1100, 1101, 1102],
    "pole": [15, 1103, 1110, 1302, 1303],
}


def _find(root: Path, splitting: Splitting) -> common.Splits:
    """At any depth. A download may have each piece twice, with all the labels in `original/`."""
    sources: dict[str, Source] = {}
    for file in sorted(root.rglob("*part*"), key=lambda f: (f.parent.name == "original", f)):
        piece = _PIECE.fullmatch(file.stem)
        if piece and file.suffix == _NATIVE:
            sources.setdefault(piece[1], Source(piece[1], (file,), functools.partial(_read, file)))
        elif piece and file.suffix.lower() in (".las", ".laz", ".ply"):
            sources.setdefault(piece[1], Source.of_file(file, piece[1]))
    splits: common.Splits = {"train": [], "val": [], "test": []}
    for name, source in sorted(sources.items()):
        is_test = name not in (_TRAINING, _VALIDATION)
        splits["test" if is_test else "val" if name in splitting.held_out else "train"].append(
            source
        )
    return splits


def _read(file: Path) -> list[Cloud]:
    rows = common.parse_rows(file, file, columns=5)  # x y z label confidence, after some comments
    return [Cloud(rows[:, :3], {"label": rows[:, 3]}, name=str(file))]


OAKLAND = common.Benchmark(
    name="Oakland",
    home="the Oakland 3-D Point Cloud Dataset of Carnegie Mellon University",
    layout=f"oakland_part<N>_<xx>{_NATIVE}, or part<N>_<xx>.laz with LAS's codes; at any depth",
    find=_find,
    scored_split="test",
    recipe={
        "classes": _CLASSES,
        "held_out": [_VALIDATION],
        # What is proposed for this street.
        **street_settings(cell_size=0.4, is_short=True),
        "features": ["one", "height", "relief"],
        "crop_shape": "cylinder",
        "cell_size": 0.4,
        "crop_radius": 8,
        # There are only 100,000 points to learn from, so a long run must be held back.
        "weight_decay": 0.1,
        "stochastic_depth": 0.2,
        "test_protocol": "original",
    },
)
