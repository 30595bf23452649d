"""ShapeNetPart, and what the recipes of 2019 for whole shapes have in common."""

import functools
import json
from pathlib import Path

from kpconv.cloud import Cloud
from kpconv.data.source import Source
from kpconv.datasets import dataset as common
from kpconv.errors import DataError
from kpconv.settings import Splitting

# In the order of the part codes.
_PART_COUNTS = {
    **{"Airplane": 4, "Bag": 2, "Cap": 2, "Car": 4, "Chair": 4, "Earphone": 3, "Guitar": 3},
    **{"Knife": 2, "Lamp": 4, "Laptop": 2, "Motorbike": 6, "Mug": 2, "Pistol": 3, "Rocket": 3},
    **{"Skateboard": 3, "Table": 3},
}
_CATEGORIES = {name: [f"{name}_{i}" for i in range(n)] for name, n in _PART_COUNTS.items()}
WHOLE_SHAPES = {
    **common.PUBLISHED,
    "swap_up": True,  # as the original does
    "crop_shape": "whole",
    "cell_size": 0.02,
    "augment_rotation": "none",
    "augment_scale": (0.8, 1.2),
}


def _read(file: Path) -> list[Cloud]:
    rows = common.parse_rows(file, file, columns=7)
    fields = dict(zip(("nx", "ny", "nz", "class"), rows[:, 3:].T, strict=True))
    return [Cloud(rows[:, :3], fields, name=str(file))]


def _source(name: str, file: Path) -> Source:
    return Source(name, (file,), functools.partial(_read, file))


def _find_shapenet(root: Path, splitting: Splitting) -> common.Splits:
    def listed(list_name: str) -> list[Source]:
        file = root / "train_test_split" / f"shuffled_{list_name}_file_list.json"
        try:
            entries = (
                [e.split("/")[-2:] for e in json.loads(file.read_bytes())] if file.is_file() else []
            )
            return [_source(f"{s}_{i}", root / s / f"{i}.txt") for s, i in entries]
        except (ValueError, TypeError, AttributeError):
            raise DataError(f"{file} must be a JSON list of shape_data/<synset>/<id>.") from None

    return {"train": listed("train"), "val": listed("val"), "test": listed("test")}


SHAPENET_PART = common.Benchmark(
    name="ShapeNetPart",
    home="ShapeNet (shapenetcore_partanno_segmentation_benchmark_v0_normal)",
    layout="<synset>/<id>.txt, train_test_split/shuffled_{train,val,test}_file_list.json",
    find=_find_shapenet,
    scored_split="test",
    recipe={
        **WHOLE_SHAPES,
        "up": "y",
        "task": "part_segmentation",
        "classes": [part for parts in _CATEGORIES.values() for part in parts],
        "categories": _CATEGORIES,
        "normalize_shapes": True,
        "crops_per_batch": 16,
    },
)
