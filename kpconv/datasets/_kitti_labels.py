"""SemanticKITTI's raw label ids, and the classes that it scores."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from kpconv.errors import DataError

# In the order of their codes, from 1. A prediction is submitted as the first id.
_STILL = {
    "car": [10],
    "bicycle": [11],
    "motorcycle": [15],
    "truck": [18],
    "other-vehicle": [20, 13, 16],
    "person": [30],
    "bicyclist": [31],
    "motorcyclist": [32],
    "road": [40, 60],
    "parking": [44],
    "sidewalk": [48],
    "other-ground": [49],
    "building": [50],
    "fence": [51],
    "vegetation": [70],
    "trunk": [71],
    "terrain": [72],
    "pole": [80],
    "traffic-sign": [81],
}
# Classes of their own when several frames are merged; one frame cannot show movement.
_MOVING = {
    "car": [252],
    "bicyclist": [253],
    "person": [254],
    "motorcyclist": [255],
    "other-vehicle": [259, 256, 257],
    "truck": [258],
}


@dataclass(frozen=True)
class LabelMap:
    classes: dict[str, list[int]]
    from_raw: np.ndarray  # the code of each 16-bit id; 0 is ignored
    to_raw: np.ndarray
    digest: str


def label_map(root: Path, frames: int) -> LabelMap:
    """From the data set's own YAML file if it is there, which people edit; else the standard."""
    file = root / ("semantic-kitti.yaml" if frames == 1 else "semantic-kitti-all.yaml")
    if file.is_file():
        ids = _read_ids(file)
    elif frames == 1:
        ids = {name: still + _MOVING.get(name, []) for name, still in _STILL.items()}
    else:
        ids = _STILL | {f"moving-{name}": moving for name, moving in _MOVING.items()}
    from_raw = np.zeros(1 << 16, np.uint8)
    for code, raw in enumerate(ids.values(), 1):
        from_raw[raw] = code
    return LabelMap(
        classes={name: [code] for code, name in enumerate(ids, 1)},
        from_raw=from_raw,
        to_raw=np.array([0, *(raw[0] for raw in ids.values())]),
        digest=hashlib.sha256(from_raw.tobytes()).hexdigest(),
    )


def _read_ids(file: Path) -> dict[str, list[int]]:
    try:
        content = yaml.safe_load(file.read_bytes())
        return {
            content["labels"][first]: [
                first,
                *(raw for raw, to in content["learning_map"].items() if to == code),
            ]
            for code, first in sorted(content["learning_map_inv"].items())
            if code != 0
        }
    except (yaml.YAMLError, KeyError, TypeError, AttributeError):
        raise DataError(f"{file} must hold labels, learning_map and learning_map_inv.") from None
