"""SemanticKITTI: sequences of scans from a car, and the classes of its raw label ids."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML, YAMLError

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.errors import DataError
from kpconv.io import read_cloud
from kpconv.io.files import write_atomically
from kpconv.settings import Splitting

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
        content = YAML(typ="safe", pure=True).load(file.read_bytes())
        return {
            content["labels"][first]: [
                first,
                *(raw for raw, to in content["learning_map"].items() if to == code),
            ]
            for code, first in sorted(content["learning_map_inv"].items())
            if code != 0
        }
    except (YAMLError, KeyError, TypeError, AttributeError):
        raise DataError(f"{file} must hold labels, learning_map and learning_map_inv.") from None


class _Sequence:
    def __init__(self, folder: Path, labels: LabelMap, frames: int) -> None:
        self.folder, self.labels, self.frames = folder, labels, frames
        self.scans = sorted(folder.glob("velodyne/[0-9]*.bin"))
        self.labelled = (folder / "labels").is_dir()

    def source(self, number: int) -> Source:
        scan, earlier = self.scans[number], self.scans[max(number - self.frames + 1, 0) : number]
        files = [scan, *earlier]
        files += [self._label_file(file) for file in files if self.labelled]
        files += [self.folder / name for name in ("poses.txt", "calib.txt") if earlier]
        return Source(
            name=f"{self.folder.name}_{int(scan.stem):07d}",
            files=tuple(files),
            read=lambda: [self._read(scan)],
            halo=functools.partial(self._seen_from, scan, earlier),
            variant=self.labels.digest,
            cached=False,
            labelled=self.labelled,
            submit=functools.partial(self._submit, scan),
        )

    def _label_file(self, scan: Path) -> Path:
        return self.folder / "labels" / f"{scan.stem}.label"

    def _read(self, scan: Path) -> Cloud:
        cloud = read_cloud(scan)
        if not self.labelled:
            return cloud
        raw = np.fromfile(self._label_file(scan), "<u4")
        if len(raw) != len(cloud):
            raise DataError(
                f"{self._label_file(scan)} has {len(raw)} labels for {len(cloud)} points."
            )
        truth = {"class": self.labels.from_raw[raw & 0xFFFF], "instance": raw >> 16}
        return replace(cloud, fields=cloud.fields | truth)

    def _seen_from(self, scan: Path, earlier: list[Path]) -> Iterator[Cloud]:
        for other in earlier:
            move, cloud = np.linalg.inv(self._pose(scan)) @ self._pose(other), self._read(other)
            yield replace(cloud, xyz=np.einsum("ij,nj->ni", move[:3, :3], cloud.xyz) + move[:3, 3])

    def _pose(self, scan: Path) -> np.ndarray:
        if int(scan.stem) >= len(self._poses):
            raise DataError(f"{self.folder / 'poses.txt'} has no pose for {scan.name}.")
        return self._poses[int(scan.stem)]

    @functools.cached_property
    def _poses(self) -> np.ndarray:
        """Of the scanner; the file gives those of the camera."""
        poses, calibration = self.folder / "poses.txt", self.folder / "calib.txt"
        lines = [
            line[3:] for line in calibration.read_text().splitlines() if line.startswith("Tr:")
        ]
        if not lines:
            raise DataError(f"{calibration} has no line that begins with Tr:.")
        to_camera = _as_matrices(common.parse_rows(lines, calibration, 12))[0]
        return (
            np.linalg.inv(to_camera) @ _as_matrices(common.parse_rows(poses, poses, 12)) @ to_camera
        )

    def _submit(self, scan: Path, folder: Path, codes: np.ndarray) -> Path:
        path = folder / "sequences" / self.folder.name / f"predictions/{scan.stem}.label"
        with write_atomically(path) as stream:
            stream.write(self.labels.to_raw[codes].astype("<u4").tobytes())
        return path


def _as_matrices(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows, np.tile([0, 0, 0, 1], (len(rows), 1))]).reshape(-1, 4, 4)


def _stand_in(root: Path, splitting: Splitting) -> str | None:
    if splitting.held_out == ["08"] and not (root / "sequences/08").exists():
        return f"last {splitting.holdout:.0%} of scans, since sequence 08 is missing"
    return None


def _find(root: Path, splitting: Splitting) -> common.Splits:
    splits: common.Splits = {"train": [], "val": [], "test": []}
    labels, held_out = (
        label_map(root, splitting.frames),
        [name.zfill(2) for name in splitting.held_out],
    )
    for folder in sorted(root.glob("sequences/[0-9]*")):
        sequence = _Sequence(folder, labels, splitting.frames)
        sources = splits[
            "test" if not sequence.labelled else "val" if folder.name in held_out else "train"
        ]
        sources += map(sequence.source, range(len(sequence.scans)))
    if len(splits["train"]) > 1 and _stand_in(root, splitting):
        # The last scans, since a scan is merged with the ones before it.
        kept = min(round(len(splits["train"]) * (1 - splitting.holdout)), len(splits["train"]) - 1)
        splits["train"], splits["val"] = splits["train"][:kept], splits["train"][kept:]
    return splits


SEMANTIC_KITTI = common.Benchmark(
    name="SemanticKitti",
    home="semantic-kitti.org (the labels) and the KITTI odometry benchmark (the scans)",
    layout="sequences/NN/velodyne/*.bin, sequences/NN/labels/*.label, poses.txt and calib.txt",
    find=_find,
    stand_in=_stand_in,
    read_classes=lambda root, splitting: label_map(root, splitting.frames).classes,
    recipe={
        **common.PUBLISHED,
        "task": "slam_segmentation",
        "held_out": ["08"],
        "architecture": common.RIGID_ENCODER[:-1] + common.DECODER,
        "features": ["one", "z"],
        "sampling": "balanced",
        "cell_size": 0.06,
        "crop_radius": 4,
        "crops_per_batch": 8,
        "augment_scale": (0.8, 1.2),
        "epochs": 800,
        "val_steps": 200,
    },
)
