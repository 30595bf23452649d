"""ModelNet40 and ShapeNetPart: whole shapes, stored with y up."""

import functools
import json
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.errors import DataError
from kpconv.settings import Splitting

_MODELNET_CLASSES = common.numbered(
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser "
    "flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano "
    "plant radio range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox"
)
# In the order of the part codes.
_PART_COUNTS = {
    **{"Airplane": 4, "Bag": 2, "Cap": 2, "Car": 4, "Chair": 4, "Earphone": 3, "Guitar": 3},
    **{"Knife": 2, "Lamp": 4, "Laptop": 2, "Motorbike": 6, "Mug": 2, "Pistol": 3, "Rocket": 3},
    **{"Skateboard": 3, "Table": 3},
}
_CATEGORIES = {name: [f"{name}_{i}" for i in range(n)] for name, n in _PART_COUNTS.items()}
_WHOLE_SHAPES = {
    **common.PUBLISHED,
    "up": "y",
    "swap_up": True,  # as the original does
    "crop_shape": "whole",
    "cell_size": 0.02,
    "augment_rotation": "none",
    "augment_scale": (0.8, 1.2),
}


def _read(file: Path, code: int | None) -> list[Cloud]:
    """With a `code` the rows are ModelNet's; without, ShapeNet's, which end in the part."""
    if code is None:
        rows = common.parse_rows(file, file, columns=7)
    else:
        rows = common.parse_rows(file, file, columns=6, delimiter=",")
    fields = {"nx": rows[:, 3], "ny": rows[:, 4], "nz": rows[:, 5]}
    fields["class"] = rows[:, 6] if code is None else np.full(len(rows), code)
    return [Cloud(rows[:, :3], fields, name=str(file))]


def _source(name: str, file: Path, code: int | None) -> Source:
    return Source(name, (file,), functools.partial(_read, file, code), variant=str(code))


def _words(file: Path) -> list[str]:
    return file.read_text("utf-8-sig").split() if file.is_file() else []


def _modelnet_classes(root: Path, splitting: Splitting) -> dict[str, list[int]]:
    return (
        common.numbered(" ".join(_words(root / "modelnet40_shape_names.txt"))) or _MODELNET_CLASSES
    )


def _find_modelnet(root: Path, splitting: Splitting) -> common.Splits:
    def listed(list_name: str) -> list[Source]:
        sources = []
        for shape in _words(root / f"modelnet40_{list_name}.txt"):
            name = shape.rpartition("_")[0]
            if name not in splitting.classes:
                raise DataError(f"{root} lists the shape {shape}, but {name!r} is not a class.")
            sources.append(_source(shape, root / name / f"{shape}.txt", splitting.classes[name][0]))
        return sources

    return {"train": listed("train"), "val": listed("test"), "test": listed("test")}


def _find_shapenet(root: Path, splitting: Splitting) -> common.Splits:
    def listed(list_name: str) -> list[Source]:
        file = root / "train_test_split" / f"shuffled_{list_name}_file_list.json"
        try:
            entries = (
                [e.split("/")[-2:] for e in json.loads(file.read_bytes())] if file.is_file() else []
            )
            return [_source(f"{s}_{i}", root / s / f"{i}.txt", None) for s, i in entries]
        except (ValueError, TypeError, AttributeError):
            raise DataError(f"{file} must be a JSON list of shape_data/<synset>/<id>.") from None

    return {"train": listed("train"), "val": listed("val"), "test": listed("test")}


MODELNET40 = common.Benchmark(
    name="ModelNet40",
    home="the PointNet++ project (modelnet40_normal_resampled)",
    layout="<class>/<class>_NNNN.txt, modelnet40_{shape_names,train,test}.txt",
    find=_find_modelnet,
    read_classes=_modelnet_classes,
    recipe={
        **_WHOLE_SHAPES,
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

SHAPENET_PART = common.Benchmark(
    name="ShapeNetPart",
    home="ShapeNet (shapenetcore_partanno_segmentation_benchmark_v0_normal)",
    layout="<synset>/<id>.txt, train_test_split/shuffled_{train,val,test}_file_list.json",
    find=_find_shapenet,
    scored_split="test",
    recipe={
        **_WHOLE_SHAPES,
        "task": "part_segmentation",
        "classes": [part for parts in _CATEGORIES.values() for part in parts],
        "categories": _CATEGORIES,
        "normalize_shapes": True,
        "crops_per_batch": 16,
    },
)
