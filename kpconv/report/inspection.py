"""What files and models hold, as plain values, and what would go wrong in training on them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyproj

from kpconv.config import Config
from kpconv.data.frame import in_metres
from kpconv.data.instances import lack_of_ids
from kpconv.data.labels import find_label_field, holds_predictions, usable_points
from kpconv.datasets.registry import dataset_for
from kpconv.errors import KPConvError
from kpconv.geometry import grid_subsample
from kpconv.io.finding import find_clouds
from kpconv.io.geopackage import read_points
from kpconv.io.ownership import REVIEW, records_of
from kpconv.model.loading import count_parameters, load_checkpoint, names_a_model
from kpconv.products.folder import DeliveryFolder
from kpconv.products.places import LAYER
from kpconv.progress import first_few, progress
from kpconv.report.summary import FileSummary, summarize_file

Facts = dict[str, Any]

_SAMPLE, _MOST_PLACES = 200_000, 5
_POINTS_IN_A_PATCH = 50
_TINY_SHARE, _TINY_COUNT = 0.001, 100
_SHOWN_SETTINGS = ("classes", "features", "cell_size", "crop_radius", "network")


def inspect_paths(paths: Sequence[str], config: Config) -> Facts:
    """A file that cannot be read has only its `path` and an `error`."""
    models = [_model_facts(path) for path in paths if names_a_model(path)]
    clouds, files, problems = find_clouds(p for p in paths if not names_a_model(p)), [], []
    with progress("Reading") as report:
        for path in clouds:
            try:
                facts, found = _file_facts(path, config)
            except (KPConvError, OSError) as error:
                facts, found = {"path": str(path), "error": str(error)}, []
            files.append(facts)
            problems += found
            report(len(files) / len(clouds), path.name)

    whole, settings = [file for file in files if "error" not in file], None
    problems += _problems_together(whole)
    if labelled := [file["path"] for file in whole if file["classes"] and not file["predicted"]]:
        try:
            proposed = dataset_for(config).propose(config.replace(train_data=labelled))
            settings = {name: getattr(proposed, name) for name in _SHOWN_SETTINGS}
        except KPConvError as error:
            problems.append(f"Training would stop: {error}")
    return {"files": files, "models": models, "settings": settings, "problems": problems}


def _model_facts(model: str) -> Facts:
    checkpoint = load_checkpoint(model)
    shown = (*_SHOWN_SETTINGS, "task", "dataset", "trained_density")
    return {
        "path": model,
        **{name: getattr(checkpoint.config, name) for name in shown},
        "parameters": count_parameters(checkpoint),
        "bytes": checkpoint.path.stat().st_size,
        "weights": checkpoint.describe(),
        "score": checkpoint.score,
        "card": checkpoint.card,
    }


def _file_facts(path: Path, config: Config) -> tuple[Facts, list[str]]:
    summary = summarize_file(path, config, _SAMPLE)
    labelled, predicted = (summary.labels.counts(predicted=side) for side in (False, True))
    if not predicted and holds_predictions(summary.sample, config):  # as a delivered tile does
        as_labels = config.replace(label_field=find_label_field(summary.sample, config))
        predicted = summarize_file(path, as_labels, most=1).labels.counts(predicted=False)
    cloud, scores, problems = (
        summary.sample,
        summary.labels.scores(),
        list(_problems_of(summary, config)),
    )
    try:
        density = _density(in_metres(cloud, config), summary.points)
    except KPConvError as error:
        density = None
        problems.append(str(error))
    return {
        "path": str(path),
        "points": summary.points,
        "fields": list(cloud.fields),
        "extent": dict(zip(("min", "max"), summary.corners.tolist(), strict=True))
        if len(cloud)
        else None,
        "density": density,
        "crs": _crs_name(cloud.crs),
        "classes": labelled,
        "predicted": predicted,
        "places": _places_in(path),
        "scores": scores and scores.as_dict(),
    }, problems


def _places_in(path: Path) -> list[Facts]:
    """The first of those that a delivery lists for one of its tiles."""
    fields = ("rank", "x", "y", "description")
    # Its list may be missing, or have been changed in a GIS.
    with contextlib.suppress(KPConvError, OSError, LookupError, ValueError):
        delivery = records_of(path)[-1].folder.resolve()
        name = DeliveryFolder(delivery).name_of(path.resolve())
        _, places = read_points(delivery / REVIEW, LAYER)
        own = np.flatnonzero(places["file"] == name)[:_MOST_PLACES]
        columns = (places[field][own].tolist() for field in fields)
        return [dict(zip(fields, place, strict=True)) for place in zip(*columns, strict=True)]
    return []


def _crs_name(wkt: str | None) -> str | None:
    try:
        return wkt and pyproj.CRS(wkt).name
    except pyproj.exceptions.CRSError:
        return "not understood"


def _density(xyz: np.ndarray, points: int) -> float | None:
    """Points on a square metre of the ground that has any, seen from above."""
    if len(xyz) < _POINTS_IN_A_PATCH:
        return None
    low, high = np.quantile(xyz[:, :2], [0.01, 0.99], axis=0)
    area = float(np.prod(high - low)) * _POINTS_IN_A_PATCH / len(xyz)
    if area < 1e-10:
        return None
    patches = grid_subsample((xyz - [*low, 0]) * [1, 1, 0], area**0.5)
    counts = np.bincount(patches.inverse)
    return float(np.median(counts)) * points / len(xyz) / area


def _problems_of(summary: FileSummary, config: Config) -> Iterator[str]:
    cloud, name = summary.sample, summary.sample.name
    if summary.unplaced:
        yield f"{name}: {summary.unplaced:,} points have a coordinate that is not finite."
    if len(cloud) == 0:
        yield f"{name} has no points."
        return
    if config.instances and (reason := lack_of_ids(cloud, config)):
        yield f"{name} has no true instances: {reason}."
    if unusable := (~usable_points(cloud, config)).mean():
        yield (
            f"{name}: {100 * unusable:.2g}% of the points are noise or withheld. They are left "
            "out, except for noise whose code a model has a class for."
        )
    low, high = np.quantile(cloud.xyz, [0.01, 0.99], axis=0, method="nearest")
    reach = (high - low) + 0.1 * (high - low).max()
    for axis in np.flatnonzero(
        (summary.corners[0] < low - reach) | (summary.corners[1] > high + reach)
    ):
        whole, bulk = (
            " to ".join(f"{end[axis]:,.1f}" for end in ends)
            for ends in (summary.corners, (low, high))
        )
        yield f"{name} has outliers: {'xyz'[axis]} runs from {whole}, but 98% lies from {bulk}."
    if (scores := summary.labels.scores()) and scores.accuracy == 1 and cloud.predicted_classes:
        yield f"{name}: the truth equals the prediction. Was it written with --into?"


def _some(files: list[Facts]) -> str:
    return first_few([Path(file["path"]).name for file in files], 3)


def _problems_together(files: list[Facts]) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for field in dict.fromkeys(field for file in files for field in file["fields"]):
        if without := [file for file in files if field not in file["fields"]]:
            lacking.setdefault(_some(without), []).append(field)
    for names, fields in lacking.items():
        yield f"Missing from {names}, and so of no use as features: {', '.join(fields)}."
    totals = sum((Counter(file["classes"]) for file in files), Counter[str]())
    if totals and (unlabelled := [file for file in files if not file["classes"]]):
        yield f"There are no labels to train on in {_some(unlabelled)}."
    for name, count in totals.items():
        if count < max(_TINY_COUNT, _TINY_SHARE * totals.total()):
            yield (
                f"The class {name} has only {count:,} points, too few to learn. "
                "Merge it or leave it out, with --class."
            )
    densities = [file["density"] for file in files if file["density"]]
    if densities and max(densities) > 10 * min(densities):
        yield (
            f"The files have from {min(densities):.3g} to {max(densities):.3g} points a square "
            "metre, and one cell size will not suit them all."
        )
