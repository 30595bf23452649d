"""A cloud as one page that needs no network, or as a picture."""

import base64
import html
import json
import string
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.data.edits import FORMAT_VERSION as EDITS_VERSION
from kpconv.data.labels import LAS_NOISE, allowed_classes, classes_of, is_among, usable_points
from kpconv.errors import SettingsError
from kpconv.geometry import grid_subsample, nearest_neighbors
from kpconv.io.palette import distinct_colors
from kpconv.progress import first_few
from kpconv.report.colors import Layer, class_layer, layers_of
from kpconv.report.picture import check_target, draw_layers, png_of, save
from kpconv.report.summary import stored_codes
from kpconv.report.viewer_points import LAS_NAMES, Box, Viewed, read_view, review_places
from kpconv.settings import CellSettings, ClassScheme

MOST_POINTS = 2_000_000
_SCRIPTS = ("drawing", "camera", "strokes", "edits", "profile", "places", "page")
_METRES_IN_A_DEGREE = 111_320
_UNIT_NAMES = {1: "m", 0.305: "ft", 0.01: "cm", 0.001: "mm"}
_DOUBTS, _DOUBT_SIDE = 40, 15  # how many places, and their side in the spacing of the points
# A class that is added under one of these names gets its code of LAS.
_USUAL_CODES = {name: code for code, name in LAS_NAMES.items()}
_USUAL_CODES |= {"other": 1, "vegetation": 5, "road": 11, "wire": 14, "pylon": 15, "bridge": 17}


def view_file(
    path: Path | Sequence[Path],
    out: Path,
    config: CellSettings,
    colors: list[str],
    box: Box | None = None,
) -> str:
    """Writes a page or a picture, by the suffix of `out`. Returns what it shows, in words.

    `colors` names the layers to keep. A page has all by default, and a picture those of classes.
    """
    check_target(out, ".html", ".png")
    viewed = read_view([path] if isinstance(path, Path) else path, box, config, MOST_POINTS)
    title, caption = _title(viewed.files), _caption(viewed)
    layers = {layer.name.lower(): layer for layer in layers_of(viewed, config)}
    if unknown := [name for name in colors if name.lower() not in layers]:
        raise SettingsError(f"{title} can be coloured by {', '.join(layers)}; not {unknown[0]!r}.")
    chosen = [layers[name.lower()] for name in colors]
    origin, units = _frame(viewed)
    xyz = (viewed.sample.xyz - origin) * units
    if out.suffix.lower() == ".png":
        by_class = [layer for layer in layers.values() if layer.kind == "classes"]
        by_class += [layer for layer in layers.values() if layer.ids is not None]
        shown = chosen or by_class or [[*layers.values()][-1]]
        save(out, png_of(draw_layers(xyz[:, config.upright_axes], shown, f"{title}: {caption}")))
    else:
        shown = chosen or list(layers.values())
        if not chosen and not any(layer.kind == "classes" for layer in shown):
            shown.append(class_layer("Labels", [], np.full(len(xyz), -1)))
        scene = _scene(xyz, shown) | _describe_axes(viewed, origin, units)
        scene |= _for_correcting(viewed, shown) | _for_scoring(viewed, config)
        review = _reviewed(viewed)
        doubts = review or _doubts(xyz, shown, scene["spacing"])
        scene |= {"doubts": doubts, "hasReview": bool(review)}
        save(out, _page(scene, title, caption).encode(errors="replace"))
    return caption


def _title(files: list[Path]) -> str:
    return first_few([file.name for file in files], 2)


def _frame(viewed: Viewed) -> tuple[np.ndarray, np.ndarray]:
    """The middle, which float32 needs at zero, and the factors that give all axes one unit."""
    origin = np.quantile(viewed.sample.xyz, [0.01, 0.99], axis=0).mean(axis=0)
    units = np.array(viewed.sample.units or [1.0] * 3)
    degrees = [_METRES_IN_A_DEGREE * np.cos(np.radians(origin[1])), _METRES_IN_A_DEGREE, 1]
    return origin, np.where(np.isnan(units), degrees, units)


def _describe_axes(viewed: Viewed, origin: np.ndarray, units: np.ndarray) -> dict[str, Any]:
    """Coordinates are shown in the file's units, to a 10,000th of the cloud or a millimetre."""
    in_degrees = np.isnan(viewed.sample.units or [1.0] * 3)
    names = [_UNIT_NAMES.get(round(unit, 3), "units") for unit in units.tolist()]
    finest = np.clip(np.max(np.ptp(viewed.corners, axis=0) * units) / 1e4, 1e-9, 1e-3)
    return {
        "origin": origin.tolist(),
        "units": units.tolist(),
        "corners": ((viewed.corners - origin) * units).tolist(),
        "unitNames": [*np.where(in_degrees[:2], "°", names[:2]).tolist(), names[2]],
        "digits": np.ceil(np.log10(units / finest) - 1e-9).clip(0, 12).astype(int).tolist(),
    }


def _for_correcting(viewed: Viewed, shown: list[Layer]) -> dict[str, Any]:
    """The prediction is what gets corrected, or else the file's own labels."""
    cloud, labels = viewed.sample, viewed.labels
    editable = "Prediction" if labels.has_prediction else "Truth" if labels.has_truth else "Labels"
    classes = {} if editable == "Labels" else labels.classes
    used = [color for layer in shown if layer.name == editable for color in layer.colors]
    in_use = {code for pair in labels.pairs for code in pair} if editable != "Prediction" else set()

    # A prediction's own field has a class for noise and withheld points, like any other.
    is_kept = np.zeros(len(cloud), bool)
    if cloud.las_codes and viewed.field == "classification":
        is_kept = is_among(cloud.fields[viewed.field], LAS_NOISE)
    if viewed.field not in cloud.predicted_fields:
        is_kept |= ~usable_points(cloud, ClassScheme(classes=classes))
    return {
        "editable": editable,
        "edits": {
            "format_version": EDITS_VERSION,
            "file": _title(viewed.files),
            "fingerprint": viewed.fingerprint,
            "field": viewed.field,
            "is_prediction": labels.has_prediction,
        },
        "editsName": f"{viewed.files[0].stem}.edits.json",
        "classes": list(classes.items()),  # as pairs, since a script would sort names like "2"
        "codesInUse": sorted(in_use),
        "usualCodes": list(_USUAL_CODES.items()),
        "hasLasCodes": cloud.las_codes and (viewed.field == "classification"),
        "kept": _packed(is_kept.astype(np.uint8)),
        "isThinned": len(cloud) == MOST_POINTS < viewed.points,
        "spareColors": distinct_colors(used, 8).tolist(),
    }


def _for_scoring(viewed: Viewed, config: CellSettings) -> dict[str, Any]:
    """What the page needs to follow the mIoU: each point's label, and what that allows."""
    labels, scores = viewed.labels, viewed.labels.scores()
    if scores is None or scores.miou is None:
        return {"score": None}
    scheme = ClassScheme(classes=labels.classes)
    allowed = allowed_classes(scheme)
    if labels.rest is not None and not scores.confusion[labels.rest].any():
        allowed[labels.rest] = ~scores.confusion.any(axis=1)
    truth = classes_of(stored_codes(viewed.sample, config)[0], scheme) % (len(allowed) + 1)
    scored = [place for place, iou in enumerate(scores.iou.values()) if iou is not None]
    facts = {"miou": scores.miou, "allowed": allowed.tolist(), "scored": scored}
    return {"score": facts | {"truth": _packed(truth.astype(np.uint16))}}


def _reviewed(viewed: Viewed) -> list[tuple[int, str]]:
    """The point at each place of a delivery's review, and what is wrong there."""
    if not (places := list(review_places(viewed))):
        return []
    xyz = np.array([[*xy, 0] for xy, _ in places])
    rows = nearest_neighbors(xyz, viewed.sample.xyz * [1, 1, 0])[:, 0].tolist()
    return [(row, reason) for row, (_, reason) in zip(rows, places, strict=True)]


def _doubts(xyz: np.ndarray, layers: list[Layer], spacing: float) -> list[tuple[int, str]]:
    """A point in each of the places with the most doubt, where one correction teaches the most."""
    confidence = next((layer.values for layer in layers if layer.name == "Confidence"), xyz[:0, 0])
    unsure, side = np.flatnonzero((confidence > 0) & (confidence < 0.8)), _DOUBT_SIDE * spacing
    places = grid_subsample(xyz[unsure], side)
    weights, found = np.bincount(places.inverse, 1 - confidence[unsure]), list[int]()
    while weights.any() and len(found) < _DOUBTS:
        centre = places.points[weights.argmax()]
        found.append(int(unsure[np.linalg.norm(xyz[unsure] - centre, axis=1).argmin()]))
        weights[np.linalg.norm(places.points - centre, axis=1) < 2 * side] = 0
    return [(row, f"{rank}. The model is unsure here") for rank, row in enumerate(found, 1)]


def _caption(viewed: Viewed) -> str:
    text = f"{viewed.points:,} points"
    if len(viewed.sample) < viewed.points:
        text += f", thinned to {len(viewed.sample):,}"
    scores = viewed.labels.scores()
    return text + (f", mIoU {scores.miou:.3f}" if scores and scores.miou is not None else "")


def _packed(values: np.ndarray) -> dict[str, str]:
    data = zlib.compress(values.astype(values.dtype.newbyteorder("<")).tobytes(), 1)
    return {"type": f"{values.dtype.name.title()}Array", "data": base64.b64encode(data).decode()}


def _scene(xyz: np.ndarray, layers: list[Layer]) -> dict[str, Any]:
    radius = float(np.quantile(np.linalg.norm(xyz, axis=1), 0.99)) or 1.0
    probes = xyz[:: -(-len(xyz) // 500)]
    fifth_nearest = xyz[nearest_neighbors(probes, xyz, min(5, len(xyz)))[:, -1]]
    spacing = float(np.median(np.linalg.norm(fifth_nearest - probes, axis=1))) or radius / 200
    described: list[dict[str, Any]] = [
        vars(layer)
        | {"values": _packed(layer.values), "colors": layer.colors.tolist()}
        | {"ids": None if layer.ids is None else _packed(layer.ids)}
        | {"counts": np.bincount(layer.values).tolist() if layer.kind == "classes" else []}
        for layer in layers
    ]
    positions = _packed(xyz.astype(np.float32))
    heights = np.quantile(xyz[:, 2], [0.001, 0.999]).tolist()
    sizes = {"radius": radius, "spacing": spacing, "heights": heights}
    return sizes | {"positions": positions, "layers": described}


def _page(scene: dict[str, Any], title: str, caption: str) -> str:
    files = resources.files(__package__)
    return string.Template((files / "viewer.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        summary=caption,
        scene=json.dumps(scene).replace("<", "\\u003c"),  # or a name could close the element
        script="\n".join((files / f"viewer_{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )
