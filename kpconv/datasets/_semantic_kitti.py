"""SemanticKITTI: sequences of scans from a car."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data._source import Source
from kpconv.datasets import _benchmark as common
from kpconv.datasets._kitti_labels import LabelMap, label_map
from kpconv.errors import DataError
from kpconv.io import read_cloud
from kpconv.io._atomic import write_atomically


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
            context=functools.partial(self._seen_from, scan, earlier),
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
        return replace(cloud, fields={**cloud.fields, "class": self.labels.from_raw[raw & 0xFFFF]})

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

    def _submit(self, scan: Path, folder: Path, codes: np.ndarray) -> None:
        path = folder / "submission/sequences" / self.folder.name / f"predictions/{scan.stem}.label"
        with write_atomically(path) as stream:
            stream.write(self.labels.to_raw[codes].astype("<u4").tobytes())


def _as_matrices(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows, np.tile([0, 0, 0, 1], (len(rows), 1))]).reshape(-1, 4, 4)


def _stand_in(root: Path, config: Config) -> str | None:
    if config.held_out == ["08"] and not (root / "sequences/08").exists():
        return f"last {config.holdout:.0%} of scans, since sequence 08 is missing"
    return None


def _find(root: Path, config: Config) -> common.Splits:
    splits: common.Splits = {"train": [], "val": [], "test": []}
    labels, held_out = label_map(root, config.frames), [name.zfill(2) for name in config.held_out]
    for folder in sorted(root.glob("sequences/[0-9]*")):
        sequence = _Sequence(folder, labels, config.frames)
        sources = splits[
            "test" if not sequence.labelled else "val" if folder.name in held_out else "train"
        ]
        sources += map(sequence.source, range(len(sequence.scans)))
    if len(splits["train"]) > 1 and _stand_in(root, config):
        # The last scans, since a scan's context is the ones before it.
        kept = min(round(len(splits["train"]) * (1 - config.holdout)), len(splits["train"]) - 1)
        splits["train"], splits["val"] = splits["train"][:kept], splits["train"][kept:]
    return splits


SEMANTIC_KITTI = common.Benchmark(
    name="SemanticKitti",
    home="semantic-kitti.org (the labels) and the KITTI odometry benchmark (the scans)",
    layout="sequences/NN/velodyne/*.bin, sequences/NN/labels/*.label, poses.txt and calib.txt",
    find=_find,
    stand_in=_stand_in,
    read_classes=lambda root, config: label_map(root, config.frames).classes,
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
