"""ScanNet and other data as Pointcept prepares it: a folder of .npy files for each scene."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.datasets.s3dis import LARGE_RECIPE
from kpconv.errors import DataError
from kpconv.io.files import explaining_damage
from kpconv.settings import Splitting
from kpconv.settings.data import MOST_CLASSES

_TRIPLES = {"color": ("red", "green", "blue"), "normal": ("nx", "ny", "nz")}
# In the order of their codes, each with the NYU40 id that ScanNet's server takes.
_SCANNET = {
    **{"wall": 1, "floor": 2, "cabinet": 3, "bed": 4, "chair": 5, "sofa": 6, "table": 7, "door": 8},
    **{"window": 9, "bookshelf": 10, "picture": 11, "counter": 12, "desk": 14, "curtain": 16},
    **{"refrigerator": 24, "shower_curtain": 28, "toilet": 33, "sink": 34, "bathtub": 36},
    "other_furniture": 39,
}


def _load(file: Path) -> np.ndarray:
    with explaining_damage(file, "a NumPy array"):
        return np.array(np.load(file, mmap_mode="r"))


def _first_column(values: np.ndarray) -> np.ndarray:
    """ScanNet++ gives a point several labels, of which Pointcept trains on the first."""
    return values[:, 0] if values.ndim == 2 else values


def _scenes(root: Path) -> list[Path]:
    """Structured3D has its rooms one level deeper."""
    files = (file for depth in (2, 3) for file in root.glob("[!.]*/" * depth + "coord.npy"))
    return sorted(file.parent for file in files)


def _is_part(folder: str, name: str) -> bool:
    """Pointcept's scripts also cut a split into chunks, in a folder such as `val_grid1mm`."""
    return folder == name or folder.startswith(f"{name}_")


def _read(scene: Path, labels: str) -> Iterator[Cloud]:
    """Any other array with a row for each point, such as `instance`, is a field of its name."""
    arrays = {file.stem: _load(file) for file in sorted(scene.glob("[!.]*.npy"))}
    xyz, fields = arrays.pop("coord"), dict[str, np.ndarray]()
    for name, values in arrays.items():
        if name in _TRIPLES and values.shape[1:] == (3,):
            fields |= dict(zip(_TRIPLES[name], values.T, strict=True))
        elif name == labels or values.shape[:1] == xyz.shape[:1]:
            column = _first_column(values) if name == labels or values.shape[1:] == (1,) else values
            fields["label" if name == labels else name] = column
    yield Cloud(xyz, fields, name=str(scene))


def _find(
    labels: str, submit: Callable[..., Path] | None, root: Path, splitting: Splitting
) -> common.Splits:
    """`held_out` names folders of scenes: `val`, or for Pointcept's S3DIS such as `Area_5`."""
    scenes = _scenes(root)
    repeats = len({scene.name for scene in scenes}) < len(scenes)
    splits: common.Splits = {"train": [], "val": [], "test": []}
    for scene in scenes:
        parts = scene.relative_to(root).parts
        folder, labelled = parts[0], (scene / f"{labels}.npy").is_file()
        source = Source(
            "_".join(parts if repeats else parts[1:]),
            tuple(sorted(scene.glob("[!.]*.npy"))),
            functools.partial(_read, scene, labels),
            variant=labels,
            labelled=labelled,
            submit=functools.partial(submit, scene.name) if submit and not labelled else None,
        )
        if _is_part(folder, "test"):
            splits["test"].append(source)
        elif labelled:
            is_held_out = any(_is_part(folder, name) for name in splitting.held_out)
            splits["val" if is_held_out else "train"].append(source)
    return splits


def _read_classes(root: Path, splitting: Splitting) -> dict[str, list[int]]:
    files = filter(Path.is_file, (scene / "segment.npy" for scene in _scenes(root)))
    highest = max((int(_first_column(_load(f)).max(initial=0)) for f in files), default=1)
    if highest >= MOST_CLASSES:
        raise DataError(f"{root} has the label {highest}. Name the classes in the settings.")
    return {f"class_{code}": [code] for code in range(highest + 1)}


def _submit_scannet(name: str, folder: Path, codes: np.ndarray) -> Path:
    return common.submit_lines(name, folder, np.array(list(_SCANNET.values()))[codes])


# The KPConvX authors' recipe for S3DIS, with the cells that are usual for these rooms.
_RECIPE = {
    name: value for name, value in LARGE_RECIPE.items() if name not in ("classes", "dataset")
}
_RECIPE |= {"held_out": ["val"], "rooms": False, "cell_size": 0.02, "crop_radius": 1.5}
_RECIPE["no_instance"] = -1  # Its instances count from 0.

POINTCEPT = common.Benchmark(
    name="Pointcept",
    home="any data set that Pointcept's scripts have prepared",
    layout="train/<scene>/ and val/<scene>/, each with coord.npy, color.npy and segment.npy",
    find=functools.partial(_find, "segment", None),
    recipe=_RECIPE,
    read_classes=_read_classes,
)

SCANNET = common.Benchmark(
    name="ScanNet",
    home="the ScanNet project, prepared by Pointcept's scripts",
    layout="train/<scene>/ and val/<scene>/, each with coord.npy, color.npy and segment20.npy",
    find=functools.partial(_find, "segment20", _submit_scannet),
    recipe=_RECIPE | {"classes": common.numbered(" ".join(_SCANNET))},
)
