"""Small simulated copies of the benchmarks, in their native layouts, to try a script with."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.cache import cache_folder
from kpconv.io import write_cloud

_VERSION = 2  # Raise it when a layout changes, or an old copy would be used.
_SCENE_KINDS = ("floor", "wall", "box", "pole", "ball")
_COLORS = np.array([[120, 110, 90], [220, 220, 210], [60, 80, 190], [90, 90, 90], [60, 150, 60]])


def simulated_root(name: str) -> Path:
    """Made on first use, in the cache."""
    root = cache_folder() / "simulated" / f"{name}_{_VERSION}"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=root.parent))
        try:
            _WRITERS[name](partial, np.random.default_rng(0))
            partial.rename(root)
        except OSError:
            if not root.exists():  # Otherwise another process was quicker.
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return root


def solid(kind: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points and normals (count, 6) on a box, a pole or a ball that reaches from -1 to 1."""
    directions = rng.normal(size=(count, 3))
    if kind == "box":
        axis = np.eye(3)[np.abs(directions).argmax(axis=1)]
        normals = axis * np.sign(directions)
        return np.hstack([normals + (1 - axis) * rng.uniform(-1, 1, (count, 3)), normals])
    flat = kind == "pole"
    directions[:, 2] *= not flat
    normals = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return np.hstack([normals + flat * rng.uniform(-1, 1, (count, 1)) * [0, 0, 1], normals])


def _scene(side: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A floor and a wall with things before it, and each point's place in _SCENE_KINDS."""
    parts = [rng.random((9000, 3)) * [1, 1, 0], rng.random((3500, 3)) * [1, 0, 0.4]]
    kinds = [0, 1]
    half_sizes = {2: [0.07, 0.05, 0.04], 3: [0.012, 0.012, 0.15], 4: [0.06] * 3}
    for place, kind in enumerate(rng.permutation([2, 3, 4] * 3)):
        half = np.array(half_sizes[kind]) * rng.uniform(0.8, 1.2)
        centre = [0.2 + place % 3 * 0.3, 0.25 + place // 3 * 0.3, half[2] + 0.05 * (kind == 4)]
        parts.append(solid(_SCENE_KINDS[kind], 600, rng)[:, :3] * half + centre)
        kinds.append(kind)
    return np.concatenate(parts) * side, np.repeat(kinds, [len(part) for part in parts])


def _colors(kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (_COLORS[kinds] + rng.integers(-30, 30, (len(kinds), 3))).astype(np.uint8)


def _save_text(file: Path, rows: np.ndarray, delimiter: str = " ") -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(file, rows, "%.4f", delimiter)


def _write_s3dis(root: Path, rng: np.random.Generator) -> None:
    for area in range(1, 7):
        xyz, kinds = _scene(3, rng)
        rows = np.hstack([xyz, _colors(kinds, rng)])
        for kind, name in enumerate(["floor", "wall", "table", "column", "clutter"]):
            _save_text(root / f"Area_{area}/office_1/Annotations/{name}_1.txt", rows[kinds == kind])


def _write_scenes(
    root: Path,
    rng: np.random.Generator,
    side: float,
    codes: Sequence[int],
    labelled: str,
    unlabelled: str = "",
    label_field: str = "class",
) -> None:
    for name in (labelled + " " + unlabelled).split():
        xyz, kinds = _scene(side, rng)
        fields = dict(zip(("red", "green", "blue"), _colors(kinds, rng).T, strict=True))
        if name in labelled.split():
            fields[label_field] = np.array(codes, np.uint8)[kinds]
        write_cloud(root / f"{name}.ply", Cloud(xyz, fields))


def _write_dales(root: Path, rng: np.random.Generator) -> None:
    for name in ("train/tile_1", "train/tile_2", "train/tile_3", "test/tile_4"):
        xyz, kinds = _scene(40, rng)
        codes = np.array([1, 8, 3, 7, 2], np.uint8)[kinds]
        write_cloud(root / f"{name}.las", Cloud(xyz, {"classification": codes}))


def _write_oakland(root: Path, rng: np.random.Generator) -> None:
    for name in (
        "training/oakland_part3_an",
        "validation/oakland_part3_am",
        "testing/oakland_part2_ac",
    ):
        xyz, kinds = _scene(30, rng)
        codes = np.array([1200, 1400, 1100, 1103, 1004])[kinds]
        _save_text(root / f"{name}.xyz_label_conf", np.column_stack([xyz, codes, 2 + 0 * codes]))


def _write_pointcept(root: Path, rng: np.random.Generator, labels: str, codes: list[int]) -> None:
    for number, split in enumerate(["train"] * 3 + ["val", "test"]):
        (xyz, kinds), folder = _scene(2.2, rng), root / split / f"scene{number:04d}_00"
        arrays = {"coord": xyz.astype(np.float32), "color": _colors(kinds, rng)}
        arrays |= {} if split == "test" else {labels: np.array(codes, np.int16)[kinds]}
        folder.mkdir(parents=True)
        for name, values in arrays.items():
            np.save(folder / f"{name}.npy", values)


def _write_kitti(root: Path, rng: np.random.Generator) -> None:
    """The scanner drives along x. The camera, whose poses are stored, has z forward and y down."""
    to_camera = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]])
    for sequence in ("00", "01", "08", "11"):
        folder, (xyz, kinds) = root / "sequences" / sequence, _scene(10, rng)
        travels = np.arange(3) * 0.5
        _save_text(folder / "poses.txt", np.array([[*np.eye(3, 4).flat[:11], t] for t in travels]))
        (folder / "calib.txt").write_text("Tr: " + " ".join(map(str, to_camera.flat)) + "\n")
        for number, travel in enumerate(travels):
            seen = rng.random(len(xyz)) < 0.7
            scan = np.column_stack([xyz[seen] - [5 + travel, 5, 1.7], rng.random(seen.sum())])
            files = {f"velodyne/{number:06d}.bin": scan.astype("<f4")}
            if sequence != "11":
                raw_ids = np.array([40, 50, 10, 80, 70], "<u4")[kinds[seen]]
                files[f"labels/{number:06d}.label"] = raw_ids + (np.uint32(7) << 16)
            for name, values in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                values.tofile(folder / name)


def _y_up(rows: np.ndarray) -> np.ndarray:
    return rows[:, [0, 2, 1, 3, 5, 4, *range(6, rows.shape[1])]]


def _write_modelnet(root: Path, rng: np.random.Generator) -> None:
    classes = {"bottle": "pole", "bowl": "ball", "glass_box": "box"}
    (root / "modelnet40_shape_names.txt").write_text("\n".join(classes))
    for list_name, numbers in (("train", range(1, 9)), ("test", range(9, 13))):
        shapes = [(name, f"{name}_{number:04d}") for name in classes for number in numbers]
        (root / f"modelnet40_{list_name}.txt").write_text("\n".join(s for _, s in shapes))
        for name, shape in shapes:
            rows = solid(classes[name], 700, rng)
            rows[:, :3] *= rng.uniform(0.12, 0.2, 3)
            _save_text(root / name / f"{shape}.txt", _y_up(rows), ",")


def _write_shapenet(root: Path, rng: np.random.Generator) -> None:
    """Tables and lamps: a top or a shade, on a pole."""
    categories = {
        "04379243": ("box", [1, 1, 0.08], 47, 48),
        "03636649": ("ball", [0.5] * 3, 25, 27),
    }
    (root / "synsetoffset2category.txt").write_text("Table\t04379243\nLamp\t03636649\n")
    (root / "train_test_split").mkdir()
    for list_name, numbers in (
        ("train", range(10)),
        ("val", range(10, 13)),
        ("test", range(13, 16)),
    ):
        entries = [f"shape_data/{synset}/s{number}" for synset in categories for number in numbers]
        (root / f"train_test_split/shuffled_{list_name}_file_list.json").write_text(
            json.dumps(entries)
        )
        for _, synset, shape in (entry.split("/") for entry in entries):
            kind, half, top_code, pole_code = categories[synset]
            top, pole = solid(kind, 500, rng), solid("pole", 250, rng)
            top[:, :3] = top[:, :3] * half * rng.uniform(0.8, 1.2) + [0, 0, 1 + half[2]]
            pole[:, :2] *= rng.uniform(0.08, 0.15)
            rows = np.column_stack([np.vstack([top, pole]), [top_code] * 500 + [pole_code] * 250])
            _save_text(root / synset / f"{shape}.txt", _y_up(rows))


_WRITERS = {
    "S3DIS": _write_s3dis,
    "NPM3D": lambda root, rng: _write_scenes(
        root, rng, 7, [1, 2, 8, 3, 9], "Lille1_1 Lille1_2 Lille2 Paris", "ajaccio_2"
    ),
    "Toronto3D": lambda root, rng: _write_scenes(
        root, rng, 8, [1, 4, 7, 6, 3], "L001 L002 L003 L004", label_field="scalar_Label"
    ),
    "SensatUrban": lambda root, rng: _write_scenes(
        root,
        rng,
        18,
        [0, 2, 9, 8, 1],
        "train/cambridge_block_7 train/cambridge_block_2 train/birmingham_block_3",
        "test/birmingham_block_2",
    ),
    "DALES": _write_dales,
    "Oakland": _write_oakland,
    "ScanNet": lambda root, rng: _write_pointcept(root, rng, "segment20", [1, 0, 6, 13, 4]),
    "Pointcept": lambda root, rng: _write_pointcept(root, rng, "segment", [0, 1, 2, 3, 4]),
    "SemanticKitti": _write_kitti,
    "ModelNet40": _write_modelnet,
    "ShapeNetPart": _write_shapenet,
}
