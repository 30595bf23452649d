"""ModelNet40, in the three layouts that it is passed around in."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.datasets.shapes import WHOLE_SHAPES
from kpconv.datasets.user_shapes import CLASSIFIER, with_label
from kpconv.errors import DataError
from kpconv.io.files import explaining_damage, stamp_of
from kpconv.io.formats import SUFFIXES, read_cloud
from kpconv.settings import Reading, Splitting
from kpconv.specs import overlay

_CLASSES = common.numbered(
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser "
    "flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano "
    "plant radio range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox"
)
_NORMALS = ("nx", "ny", "nz")
_BOTTLES_TO_MEASURE = 15


def _layout(root: Path) -> Literal["folders", "hdf5", "text"]:
    if (root / "modelnet40_train.txt").is_file() or (root / "modelnet40_test.txt").is_file():
        return "text"
    if _hdf5_files(root, "train") or _hdf5_files(root, "test"):
        return "hdf5"
    return "folders" if _class_folders(root) else "text"


def _up_axis(root: Path, splitting: Splitting) -> str | None:
    """Folders are made by anyone, from either kind of download. But a bottle stands upright."""
    if _layout(root) != "folders":
        return "y"
    bottles = _files_in(root / "bottle/train") or _files_in(root / "bottle/test")
    clouds = [read_cloud(file, splitting.columns) for file in bottles[:_BOTTLES_TO_MEASURE]]
    longest = [np.ptp(cloud.xyz, axis=0).argmax() for cloud in clouds if len(cloud)]
    return "xyz"[np.bincount(longest).argmax()] if longest else None


def _read_classes(root: Path, splitting: Splitting) -> dict[str, list[int]]:
    names = {
        "folders": _class_folders(root),
        "hdf5": _words(root / "shape_names.txt"),
        "text": _words(root / "modelnet40_shape_names.txt"),
    }[_layout(root)]
    return {name: [code] for code, name in enumerate(names)} or _CLASSES


def _find(root: Path, splitting: Splitting) -> common.Splits:
    shapes_of = {"folders": _in_folders, "hdf5": _in_hdf5, "text": _in_lists}[_layout(root)]
    train, test = (list(shapes_of(root, split, splitting)) for split in ("train", "test"))
    # A model keeps the axes of the layout that it was trained on, and may be scored on another.
    if (up := _up_axis(root, splitting)) and up != splitting.up:
        upright = Reading(up=up, swap_up=True).upright_axes
        axes = np.array(upright)[np.argsort(splitting.upright_axes)].tolist()
        train, test = ([_with_axes(source, axes) for source in part] for part in (train, test))
    return {"train": train, "val": test, "test": test}


def _with_axes(source: Source, axes: list[int]) -> Source:
    def read() -> Iterator[Cloud]:
        for cloud in source.read():
            found = [cloud.find(_NORMALS[axis]) for axis in axes]
            normals = {n: v for n, v in zip(_NORMALS, found, strict=True) if v is not None}
            yield replace(cloud, xyz=cloud.xyz[:, axes], fields=cloud.fields | normals)

    return replace(source, read=read, variant=f"{source.variant} axes {axes}")


def _shape(
    name: str, file: Path, kind: str, read: Callable[[], list[Cloud]], splitting: Splitting
) -> Source:
    return _labelled(Source(name, (file,), read, variant=name), kind, splitting)


def _labelled(source: Source, kind: str, splitting: Splitting) -> Source:
    if kind not in splitting.classes:
        raise DataError(f"{source.files[0]} has a shape of the kind {kind!r}, which is no class.")
    return with_label(source, splitting.classes[kind][0], splitting)


def _words(file: Path) -> list[str]:
    return file.read_text("utf-8-sig").split() if file.is_file() else []


def _class_folders(root: Path) -> list[str]:
    splits = [*root.glob("[!.]*/train"), *root.glob("[!.]*/test")]
    return sorted({folder.parent.name for folder in splits if folder.is_dir()})


def _files_in(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208
    return [folder / n for n in names if n.lower().endswith(SUFFIXES) and not n.startswith(".")]


def _in_folders(root: Path, split: str, splitting: Splitting) -> Iterator[Source]:
    for kind in _class_folders(root):
        for file in _files_in(root / kind / split):
            name = file.stem if file.stem.startswith(kind) else f"{kind}_{file.stem}"
            yield _labelled(Source.of_file(file, name, splitting.columns), kind, splitting)


def _in_lists(root: Path, split: str, splitting: Splitting) -> Iterator[Source]:
    for name in _words(root / f"modelnet40_{split}.txt"):
        kind = name.rpartition("_")[0]
        file = root / kind / f"{name}.txt"
        yield _shape(name, file, kind, functools.partial(_read_text, file), splitting)


def _read_text(file: Path) -> list[Cloud]:
    rows = common.parse_rows(file, file, columns=6, delimiter=",")
    return [Cloud(rows[:, :3], dict(zip(_NORMALS, rows[:, 3:].T, strict=True)), name=str(file))]


def _hdf5_files(root: Path, split: str) -> list[Path]:
    return sorted(root.glob(f"ply_data_{split}*.h5"))


def _in_hdf5(root: Path, split: str, splitting: Splitting) -> Iterator[Source]:
    kinds = list(_read_classes(root, splitting))
    for file in _hdf5_files(root, split):
        stamp = stamp_of(file)
        for row, label in enumerate(_load(file, stamp, "label").ravel().tolist()):
            kind = kinds[label] if label in range(len(kinds)) else str(label)
            read = functools.partial(_read_hdf5, file, stamp, row)
            yield _shape(f"{file.stem}_{row:04d}", file, kind, read, splitting)


def _read_hdf5(file: Path, stamp: str, row: int) -> list[Cloud]:
    normals = _load(file, stamp, "normal")
    fields = dict(zip(_NORMALS, normals[row].T, strict=True)) if len(normals) else {}
    return [Cloud(_load(file, stamp, "data")[row], fields, name=f"{file}, shape {row}")]


@functools.lru_cache(2)
def _load(file: Path, stamp: str, array: str) -> np.ndarray:
    """Whole, since shapes are compressed together. `stamp` keeps a changed file from the cache."""
    try:
        import h5py  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise DataError(f"Reading {file} needs h5py. Install it: pip install h5py") from None
    with explaining_damage(file, "ModelNet40's HDF5"), h5py.File(file, "r") as content:
        return np.empty(0) if array == "normal" and array not in content else content[array][:]


def _read_settings(root: Path, splitting: Splitting) -> dict[str, Any]:
    return {"up": _up_axis(root, splitting) or "z"}


MODELNET40 = common.Benchmark(
    name="ModelNet40",
    home="the PointNet projects (modelnet40_normal_resampled or modelnet40_ply_hdf5_2048)",
    layout="<class>/<class>_NNNN.txt with modelnet40_{shape_names,train,test}.txt; or "
    "ply_data_{train,test}N.h5; or point clouds (not meshes) in <class>/{train,test}/",
    find=_find,
    read_classes=_read_classes,
    read_settings=_read_settings,
    scored_split="test",
    recipe={
        **WHOLE_SHAPES,
        "task": "classification",
        "architecture": [*common.RIGID_ENCODER, "global_average"],
        "normalize_shapes": False,
        "width": 64,
        "sampling": "balanced",
        "crops_per_batch": 10,
        "augment_mirror": ["x", "y", "z"],
        "tenfold_decay_epochs": 100,
        "batch_norm_momentum": 0.05,
        "steps_per_epoch": 300,
        "val_steps": 30,
    },
)

# Ours: the proposal for aligned shapes, with finer cells, votes, and more to hold a long run back.
FAST_RECIPE = {
    **overlay(MODELNET40.recipe, CLASSIFIER),
    "optimizer": "muon",
    "momentum": 0.9,
    "warmup": 0.05,
    "tenfold_decay_epochs": None,
    "epochs": None,
    "batch_norm_momentum": 0.1,
    "turn_grids": False,
    "augment_mirror": ["x"],
    "dataset": MODELNET40.name,
    "normalize_shapes": True,
    "architecture": ["stem", *["cell_pool", "kpconvd_slim", "kpconvd_slim"] * 2, "global_pool"],
    "cell_size": 0.07,
    "augment_scale": (0.75, 1.25),
    "weight_decay": 0.05,
    "stochastic_depth": 0.1,
}
