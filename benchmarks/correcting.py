"""Fine-tunes throw-away copies of the built-in model on a few labels. See docs/correcting.md."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import AERIAL_CLASSES, aerial_data
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from score_asprs import CLASSES, unlabelled

from kpconv import Cloud, Predictor, read_cloud, write_cloud
from kpconv.cli.options import parse_overrides
from kpconv.data.labels import allowed_classes, classes_of
from kpconv.scoring.tester import score_model
from kpconv.training.runs import start_run

_PATCHES, _PATCH_SIDE, _WATER = 5, 30, 9
_ROUNDS, _STROKES, _BRUSH = 3, 10, 4  # the last is a radius in metres
_BUILDING, _SHED, _SHED_AREA = 6, 23, 40  # two codes; square metres
_CORRECTED = ("fr_forest_houses", "nl_car_park", "br_school_quinta_do_sol")


def fine_tune(model: str, cloud: Cloud, codes: np.ndarray, folder: Path, settings: dict) -> Path:
    write_cloud(folder / "a.laz", replace(cloud, fields=cloud.fields | {"classification": codes}))
    settings = {"train_data": folder / "a.laz", "minutes": 1} | settings
    return start_run(settings, folder / "run", finetune=model)


def add_water(path: Path, folder: Path, settings: dict) -> None:
    """Three patches lie on water, and two anywhere."""
    cloud, rng = read_cloud(path), np.random.default_rng(0)
    truth, xy = cloud.fields["classification"], cloud.xyz[:, :2]
    centres = [*rng.choice(xy[truth == _WATER], 3), *rng.choice(xy, _PATCHES - 3)]
    inside = KDTree(centres).query(xy, p=np.inf)[0] < _PATCH_SIDE / 2
    partial = {"vegetation": [70, 71], "building": [70], "other": [70, 71]}
    classes = {name: codes + partial.get(name, []) for name, codes in AERIAL_CLASSES.items()}
    settings = {"classes": classes | {"water": [_WATER]}} | settings
    run = fine_tune("aerial", cloud, truth * inside, folder, settings)

    scored = ~inside & (truth != 0)
    found, real = Predictor(run).predict(unlabelled(cloud)).labels == _WATER, truth == _WATER
    iou = (found & real)[scored].sum() / (found | real)[scored].sum()
    before, after = (
        score_model(m, [aerial_data() / "val"], 1, None, {}).miou for m in ("aerial", run)
    )
    print(f"{path.stem}: water IoU {iou:.3f}; aerial/val from {before:.3f} to {after:.3f}")


def correct(path: Path, folder: Path, settings: dict) -> None:
    """A simulated corrector: each stroke gives the true labels of a disc, where most are wrong."""
    cloud, allowed = read_cloud(path), allowed_classes(CLASSES)
    truth, tree = cloud.fields["classification"], KDTree(cloud.xyz[:, :2])
    labels, stroked, history = classes_of(truth, CLASSES), np.zeros(len(cloud), bool), []
    model: Path | str = "asprs"
    for number in range(_ROUNDS + 1):
        found = classes_of(Predictor(model).predict(unlabelled(cloud)).labels, CLASSES)
        history.append((labels >= 0) & ~allowed[labels, found])
        if number == _ROUNDS:
            break
        for _ in range(_STROKES):
            wrong = cloud.xyz[history[-1] & ~stroked, :2]
            if len(wrong) == 0:
                break
            crowds = KDTree(wrong).query_ball_point(wrong, _BRUSH, return_length=True)
            stroked[tree.query_ball_point(wrong[crowds.argmax()], _BRUSH)] = True
        own = {"classes": CLASSES.classes, "holdout": 0} | settings
        model = fine_tune("asprs", cloud, truth * stroked, folder / str(number), own)
    every, outside = ([int(wrong[rows].sum()) for wrong in history] for rows in (..., ~stroked))
    print(f"{path.stem}: the model's errors by round {every}; outside the strokes {outside}")


def teach_sheds(path: Path, folder: Path, settings: dict) -> None:
    """Only a new class is painted, on the three largest buildings of under 40 square metres."""
    cloud, old = read_cloud(path), Predictor("asprs")
    truth, before = cloud.fields["classification"], old.predict(unlabelled(cloud)).labels
    roofs = np.flatnonzero(truth == _BUILDING)
    tree = KDTree(cloud.xyz[roofs])
    objects = connected_components(tree.sparse_distance_matrix(tree, 1), directed=False)[1]
    buildings = [roofs[objects == number] for number in np.argsort(-np.bincount(objects))]
    sheds = [rows for rows in buildings if _area(cloud.xyz[rows]) < _SHED_AREA][:3]
    painted = np.isin(np.arange(len(cloud)), np.concatenate(sheds))

    settings = {"classes": old.config.classes | {"shed": [_SHED]}, "holdout": 0} | settings
    run = fine_tune("asprs", cloud, np.uint8(_SHED * painted), folder, settings)
    after = Predictor(run).predict(unlabelled(cloud)).labels
    first, last = (_old_miou(truth[~painted], found[~painted]) for found in (before, after))
    learnt = (after[painted] == _SHED).mean()
    print(
        f"{path.stem}: the rest from {first:.3f} to {last:.3f}; {learnt:.0%} of the paint is shed"
    )


def _area(xyz: np.ndarray) -> float:
    return len(np.unique(xyz[:, :2] // 0.5, axis=0)) / 4


def _old_miou(truth: np.ndarray, found: np.ndarray) -> float:
    """A point that is now of a class that the truth lacks counts as missed."""
    labelled = np.isin(truth, np.concatenate(list(AERIAL_CLASSES.values())))
    sides = [
        [np.isin(codes[labelled], own) for codes in (truth, found)]
        for own in AERIAL_CLASSES.values()
    ]
    return float(np.mean([(real & said).sum() / (real | said).sum() for real, said in sides]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    surveys = aerial_data().parent / "surveys"
    corrected = [surveys / f"val/{name}.laz" for name in _CORRECTED]
    parser.add_argument("--water", nargs="*", type=Path, default=[surveys / "test/ca_lakes.laz"])
    parser.add_argument("--strokes", nargs="*", type=Path, default=corrected)
    with_sheds = [aerial_data() / "val/suburb_4.laz", surveys / "val/fr_forest_houses.laz"]
    parser.add_argument("--sheds", nargs="*", type=Path, default=with_sheds)
    parser.add_argument("--set", nargs="+", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    works = {add_water: arguments.water, correct: arguments.strokes, teach_sheds: arguments.sheds}
    for work, paths in works.items():
        for path in paths:
            with tempfile.TemporaryDirectory() as folder:
                work(path, Path(folder), parse_overrides(arguments.set))


if __name__ == "__main__":
    main()
