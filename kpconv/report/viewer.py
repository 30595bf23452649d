"""A cloud as one page that needs no network, or as a picture."""

import base64
import html
import json
import string
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.data.labels import find_label_field
from kpconv.errors import DataError, SettingsError
from kpconv.geometry import grid_subsample, nearest_neighbors
from kpconv.report.colors import Layer, class_layer, distinct_colors, layers_of
from kpconv.report.picture import check_target, draw_layers, png_of, save
from kpconv.report.summary import FileSummary, output_name, summarize_file
from kpconv.settings import CellSettings

MOST_POINTS = 2_000_000
_SCRIPTS = ("drawing", "camera", "edits", "profile", "page")
_ARRAY_TYPES = {"float32": "Float32Array", "uint16": "Uint16Array", "uint8": "Uint8Array"}
_METRES_IN_A_DEGREE = 111_320
_UNIT_NAMES = {1: "m", 0.305: "ft", 0.01: "cm", 0.001: "mm"}
_DOUBTS, _DOUBT_SIDE = 40, 15  # how many places, and their side in the spacing of the points


def view_file(path: Path, out: Path, config: CellSettings, colors: list[str]) -> str:
    """Writes a page or a picture, by the suffix of `out`. Returns what it shows, in words.

    `colors` names the layers to keep. A page has all by default, and a picture those of classes.
    """
    check_target(out, ".html", ".png")
    summary = summarize_file(path, config, MOST_POINTS)
    if len(summary.sample) == 0:
        raise DataError(f"{path} has no points to draw.")
    layers = {layer.name.lower(): layer for layer in layers_of(summary, config)}
    if unknown := [name for name in colors if name.lower() not in layers]:
        raise SettingsError(f"{path} can be coloured by {', '.join(layers)}; not {unknown[0]!r}.")
    chosen = [layers[name.lower()] for name in colors]
    origin, units = _frame(summary)
    xyz = (summary.sample.xyz - origin) * units
    if out.suffix.lower() == ".png":
        by_class = [layer for layer in layers.values() if layer.kind == "classes"]
        shown = chosen or by_class or [[*layers.values()][-1]]
        save(
            out,
            png_of(
                draw_layers(xyz[:, config.upright_axes], shown, f"{path.name}: {_caption(summary)}")
            ),
        )
    else:
        shown = chosen or list(layers.values())
        if not chosen and not any(layer.kind == "classes" for layer in shown):
            shown.append(class_layer("Labels", [], np.full(len(xyz), -1)))
        scene = _scene(xyz, shown) | _describe_axes(summary, origin, units)
        scene |= _for_correcting(summary, config, shown)
        save(out, _page(scene, path.name, _caption(summary)).encode(errors="replace"))
    return _caption(summary)


def _frame(summary: FileSummary) -> tuple[np.ndarray, np.ndarray]:
    """The middle, which float32 needs at zero, and the factors that give all axes one unit."""
    origin = np.quantile(summary.sample.xyz, [0.01, 0.99], axis=0).mean(axis=0)
    units = np.array(summary.sample.units or [1.0] * 3)
    degrees = [_METRES_IN_A_DEGREE * np.cos(np.radians(origin[1])), _METRES_IN_A_DEGREE, 1]
    return origin, np.where(np.isnan(units), degrees, units)


def _describe_axes(summary: FileSummary, origin: np.ndarray, units: np.ndarray) -> dict[str, Any]:
    """Coordinates are shown in the file's units, to a 10,000th of the cloud or a millimetre."""
    in_degrees = np.isnan(summary.sample.units or [1.0] * 3)
    names = [_UNIT_NAMES.get(round(unit, 3), "units") for unit in units.tolist()]
    finest = np.clip(np.max(np.ptp(summary.corners, axis=0) * units) / 1e4, 1e-9, 1e-3)
    return {
        "origin": origin.tolist(),
        "units": units.tolist(),
        "unitNames": [*np.where(in_degrees[:2], "°", names[:2]).tolist(), names[2]],
        "digits": np.ceil(np.log10(units / finest) - 1e-9).clip(0, 12).astype(int).tolist(),
    }


def _for_correcting(
    summary: FileSummary, config: CellSettings, shown: list[Layer]
) -> dict[str, Any]:
    """The prediction is what gets corrected, or else the file's own labels."""
    cloud, labels = summary.sample, summary.labels
    field = find_label_field(cloud, config) or "label"
    editable, classes = ("Truth", labels.classes) if labels.has_truth else ("Labels", {})
    if labels.has_prediction:
        field, editable, classes = output_name(cloud, "preds") or "", "Prediction", labels.classes
    header = {"format_version": 1, "file": cloud.name, "field": field}
    used = [color for layer in shown if layer.name == editable for color in layer.colors]
    codes = {code for pair in labels.pairs for code in pair} if editable != "Prediction" else set()
    return {
        "editable": editable,
        "edits": header | {"fingerprint": summary.fingerprint.of(field), "classes": classes},
        "codes": sorted(codes.union(*classes.values())),
        "spareColors": distinct_colors(used, 8).tolist(),
    }


def _doubts(xyz: np.ndarray, layers: list[Layer], spacing: float) -> list[int]:
    """A point in each of the places with the most doubt, where one correction teaches the most."""
    confidence = next((layer.values for layer in layers if layer.name == "Confidence"), xyz[:0, 0])
    unsure, side = np.flatnonzero((confidence > 0) & (confidence < 0.8)), _DOUBT_SIDE * spacing
    places = grid_subsample(xyz[unsure], side)
    weights, found = np.bincount(places.inverse, 1 - confidence[unsure]), list[int]()
    while weights.any() and len(found) < _DOUBTS:
        centre = places.points[weights.argmax()]
        found.append(int(unsure[np.linalg.norm(xyz[unsure] - centre, axis=1).argmin()]))
        weights[np.linalg.norm(places.points - centre, axis=1) < 2 * side] = 0
    return found


def _caption(summary: FileSummary) -> str:
    text = f"{summary.points:,} points"
    if len(summary.sample) < summary.points:
        text += f", thinned to {len(summary.sample):,}"
    scores = summary.labels.scores()
    return text + (f", mIoU {scores.miou:.3f}" if scores and scores.miou is not None else "")


def _packed(values: np.ndarray) -> dict[str, str]:
    data = zlib.compress(values.astype(values.dtype.newbyteorder("<")).tobytes(), 1)
    return {"type": _ARRAY_TYPES[values.dtype.name], "data": base64.b64encode(data).decode()}


def _scene(xyz: np.ndarray, layers: list[Layer]) -> dict[str, Any]:
    radius = float(np.quantile(np.linalg.norm(xyz, axis=1), 0.99)) or 1.0
    probes = xyz[:: -(-len(xyz) // 500)]
    fifth_nearest = xyz[nearest_neighbors(probes, xyz, min(5, len(xyz)))[:, -1]]
    spacing = float(np.median(np.linalg.norm(fifth_nearest - probes, axis=1))) or radius / 200
    described: list[dict[str, Any]] = [
        vars(layer)
        | {"values": _packed(layer.values), "colors": layer.colors.tolist()}
        | {"counts": np.bincount(layer.values).tolist() if layer.kind == "classes" else []}
        for layer in layers
    ]
    positions = _packed(xyz.astype(np.float32))
    heights, doubts = np.quantile(xyz[:, 2], [0.001, 0.999]).tolist(), _doubts(xyz, layers, spacing)
    sizes = {"radius": radius, "spacing": spacing, "heights": heights}
    return sizes | {"doubts": doubts, "positions": positions, "layers": described}


def _page(scene: dict[str, Any], title: str, caption: str) -> str:
    files = resources.files(__package__)
    return string.Template((files / "viewer.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        summary=caption,
        scene=json.dumps(scene).replace("<", "\\u003c"),  # or a name could close the element
        script="\n".join((files / f"viewer_{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )
