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

from kpconv.config import Config
from kpconv.errors import DataError, SettingsError
from kpconv.geometry import nearest_neighbors
from kpconv.report.colors import Layer, layers_of
from kpconv.report.picture import check_target, draw_layers, png_of, save
from kpconv.report.summary import FileSummary, summarize_file

MOST_POINTS = 2_000_000
_SCRIPTS = ("viewer_drawing.js", "viewer_camera.js", "viewer_page.js")
_ARRAY_TYPES = {"float32": "Float32Array", "uint16": "Uint16Array", "uint8": "Uint8Array"}
_METRES_IN_A_DEGREE = 111_320


def view_file(path: Path, out: Path, config: Config, colors: list[str]) -> str:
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
    axes = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}[config.up]
    xyz = (summary.sample.xyz - origin) * units
    if out.suffix.lower() == ".png":
        by_class = [layer for layer in layers.values() if layer.kind == "classes"]
        shown = chosen or by_class or [[*layers.values()][-1]]
        save(out, png_of(draw_layers(xyz[:, axes], shown, f"{path.name}: {_caption(summary)}")))
    else:
        scene = _scene(xyz, chosen or list(layers.values()))
        scene |= {"origin": origin.tolist(), "units": units.tolist()}
        save(out, _page(scene, path.name, _caption(summary)).encode(errors="replace"))
    return _caption(summary)


def _frame(summary: FileSummary) -> tuple[np.ndarray, np.ndarray]:
    """The middle, which float32 needs at zero, and the factors that give all axes one unit."""
    origin = np.quantile(summary.sample.xyz, [0.01, 0.99], axis=0).mean(axis=0)
    units = np.array(summary.sample.units or [1.0] * 3)
    degrees = [_METRES_IN_A_DEGREE * np.cos(np.radians(origin[1])), _METRES_IN_A_DEGREE, 1]
    return origin, np.where(np.isnan(units), degrees, units)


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
    return {"radius": radius, "spacing": spacing, "positions": positions, "layers": described}


def _page(scene: dict[str, Any], title: str, caption: str) -> str:
    files = resources.files(__package__)
    return string.Template((files / "viewer.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        summary=caption,
        scene=json.dumps(scene).replace("<", "\\u003c"),  # or a name could close the element
        script="\n".join((files / name).read_text("utf-8") for name in _SCRIPTS),
    )
