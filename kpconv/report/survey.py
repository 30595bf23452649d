"""The report of a delivery. It describes the whole folder, whichever calls and shards filled it."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LightSource, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rasterio.windows import Window

from kpconv.cloud import Cloud
from kpconv.data.labels import LAS_CLASS_NAMES
from kpconv.io.ownership import MANIFEST, REPORT, State, check_replaceable, set_aside, standing_of
from kpconv.products.control import ControlCheck, check_control
from kpconv.products.folder import DeliveryFolder
from kpconv.products.rasters import open_raster
from kpconv.report.page import image, row, save_page, table
from kpconv.report.picture import add_key

_log = logging.getLogger(__name__)

_MAP_PIXELS, _MOST_PLACES = 1200, 15
_NAMES = LAS_CLASS_NAMES | {7: "low_noise", 18: "high_noise", 40: "bed", 41: "water_surface"}
_COLORS = {1: "#7a68c9", 2: "#c9b28a", 3: "#b4d670", 4: "#7dbb57", 5: "#3d8540", 6: "#d1583b"}
_COLORS |= {9: "#3f88c5", 14: "#111111", 15: "#e8b400", 17: "#b0489a"}
PALETTE = np.array(
    [to_rgb(_COLORS.get(code, "#8a8f98" if code else "white")) for code in range(256)]
)

Facts = dict[str, dict[str, Any]]  # by the tile's name


def check_report_name(folder: Path) -> None:
    """Refuse, before any work, a folder that is no delivery and has a page of the report's name."""
    if not ((folder / MANIFEST).exists() and DeliveryFolder(folder).tiles()):
        check_replaceable(folder / REPORT, folder=folder)


def write_report(path: Path, names: list[str], control: Cloud | None) -> list[str]:
    """`names` are the tiles that this call was given. Returns lines to show the user."""
    folder = DeliveryFolder(path)
    held, failures = folder.tiles(), folder.failures()
    if not held:
        return []
    repeats, control = folder.repeats(held), folder.control(control)
    facts = {name: tile for name, tile in held.items() if name not in {*failures, *repeats}}
    points = sum(sum(tile["counts"].values()) for tile in facts.values())
    every = {*names, *held, *failures} - repeats.keys()
    remarks = [f"{len(facts):,} of {len(every):,} tiles are delivered, with {points:,} points."]
    for name, reason in failures.items():
        earlier = " The folder has its files from an earlier run." if name in held else ""
        remarks.append(f"Failed: {reason}{earlier}")
    for old, new in repeats.items():
        remarks.append(f"{old} is the same tile as {new}, and is not counted. Remove one of them.")
        _log.warning("%s", remarks[-1])
    if waiting := sorted(every - {*held, *failures}):
        remarks.append(f"Not delivered yet: {', '.join(waiting)}.")
    if edited := [file for name in held for file in folder.edited(name)]:
        files = ", ".join(file.relative_to(path).as_posix() for file in edited)
        remarks.append(
            f"Edited since they were delivered: {files}. The other files of those tiles, and the "
            "counts below, do not follow the edits."
        )
    parts = [*(f"<p>{escape(remark)}</p>" for remark in remarks), *_maps(folder, facts)]
    lines = []
    if control is not None:
        check = check_control(folder, held, control)
        lines.append(check.summary())
        parts += ["<h2>Vertical accuracy</h2>", f"<p>{escape(lines[0])}</p>", _worst_control(check)]
    parts += ["<h2>Places to look at</h2>", *_places(facts), "<h2>Tiles</h2>", _tiles(facts)]
    if standing_of(report := path / REPORT).state not in (State.ABSENT, State.UNCHANGED):
        set_aside(report, "may hold edits", report.suffix)
    save_page(report, f"Delivery {path.resolve().name}", parts, path)
    return [*lines, f"The report: {report}"]


def _maps(folder: DeliveryFolder, facts: Facts) -> Iterator[str]:
    by_system: dict[Any, dict[str, Any]] = {}
    for name in facts:
        with open_raster(folder.class_raster(name)) as tiff:
            by_system.setdefault((tiff.crs, tiff.res[0]), {})[name] = tiff.bounds
    for (crs, side), boxes in by_system.items():
        corners = np.reshape(list(boxes.values()), (-1, 2))
        (left, bottom), (right, top) = corners.min(axis=0), corners.max(axis=0)
        shown = side * np.ceil(np.ptp(corners, axis=0).max() / side / _MAP_PIXELS)
        xs, ys = np.arange(left + side / 2, right, shown), np.arange(top - side / 2, bottom, -shown)
        heights = _mosaic([folder.raster("dtm", name) for name in boxes], xs, ys)
        codes = np.nan_to_num(_mosaic(list(map(folder.class_raster, boxes)), xs, ys)).astype(int)
        across, up = facts[next(iter(boxes))]["scales"]
        system = crs.wkt.split('"')[1] if crs else "no stated coordinate system"
        yield f"<h2>Maps</h2><p>In {escape(system)}, from pixels of {side * across:.3g} m.</p>"
        extent = (left, left + shown * len(xs), top - shown * len(ys), top)
        shade = np.where(np.isnan(heights), 1, hillshade(heights * up, shown * across))
        yield image(_draw(shade, extent, {}), "A hillshade of the terrain")
        key = {_name(code): PALETTE[code] for code in np.unique(codes) if code}
        yield image(_draw(PALETTE[codes], extent, key), "The class seen from above")


def _mosaic(rasters: list[Path], xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The rasters' values on a grid, or NaN. A user may have changed, damaged or removed one."""
    values = np.full((len(ys), len(xs)), np.nan)
    for path in rasters:
        with contextlib.suppress(OSError, ValueError), open_raster(path) as tiff:
            rows = np.floor((tiff.bounds.top - ys) / tiff.res[1]).astype(int)
            columns = np.floor((xs - tiff.bounds.left) / tiff.res[0]).astype(int)
            across = np.flatnonzero((columns >= 0) & (columns < tiff.width))
            for number in np.flatnonzero((rows >= 0) & (rows < tiff.height)):
                line = tiff.read(1, window=Window(0, rows[number], tiff.width, 1), masked=True)
                found = line[0, columns[across]].astype(float).filled(np.nan)
                values[number, across] = np.where(np.isnan(found), values[number, across], found)
    return values


def hillshade(z: np.ndarray, side: float) -> np.ndarray:
    """From 0 to 1, lit from the north-west. North is up, and `z` and `side` are in one unit."""
    padded = np.pad(z, 1, "edge")
    south, east = (np.nan_to_num(slope[1:-1, 1:-1]) for slope in np.gradient(padded, side))
    normals = np.stack([-east, south, np.ones_like(z)], axis=-1)
    return (normals @ LightSource().direction / np.linalg.norm(normals, axis=-1)).clip(0, 1)


def _draw(pixels: np.ndarray, extent: tuple, key: dict[str, np.ndarray]) -> Figure:
    height = 9 * np.clip(pixels.shape[0] / pixels.shape[1], 0.2, 1) + 0.7
    figure = Figure(figsize=(10, height), layout="constrained")
    axes = figure.subplots()
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, extent=extent, interpolation="antialiased")
    axes.ticklabel_format(style="plain", useOffset=False)
    if key:
        add_key(figure, [Patch(color=tuple(color)) for color in key.values()], list(key), 5)
    return figure


def _name(code: int) -> str:
    return f"{code} {_NAMES.get(int(code), '').replace('_', ' ')}".strip()


def _places(facts: Facts) -> Iterator[str]:
    def ranked(kind: str) -> list[tuple[str, list[float]]]:
        places = [(name, place) for name, tile in facts.items() for place in tile[kind]]
        return sorted(places, key=lambda pair: -abs(pair[1][2]))[:_MOST_PLACES]

    yield "<p>Coordinates and heights are in the files' own units.</p>"
    yield "<h3>Low confidence</h3><p>Squares of 10 m, by their points with less than 0.6.</p>"
    rows = [[name, f"{x:.1f}", f"{y:.1f}", f"{n:,}"] for name, (x, y, n) in ranked("doubts")]
    yield _table_of(["Tile", "x", "y", "Points"], rows)
    yield "<h3>Spikes and pits in the terrain</h3><p>Those of more than half a metre.</p>"
    rows = [
        [name, f"{x:.1f}", f"{y:.1f}", "spike" if z > 0 else "pit", f"{abs(z):.2f}"]
        for name, (x, y, z) in ranked("bumps")
    ]
    yield _table_of(["Tile", "x", "y", "Kind", "Height"], rows)


def _table_of(titles: list[str], rows: list[list[str]]) -> str:
    lines = [row(titles, "th"), *(row(cells[:1], "th") + row(cells[1:]) for cells in rows)]
    return table(lines) if rows else "<p>None.</p>"


def _tiles(facts: Facts) -> str:
    total = sum((Counter(tile["counts"]) for tile in facts.values()), Counter[str]())
    codes = sorted(total, key=int)

    def counts(by_code: dict[str, int]) -> list[str]:
        return [
            f"{count:,}" for count in (sum(by_code.values()), *(by_code.get(c, 0) for c in codes))
        ]

    rows = [
        [name, f"{tile['density']:.1f}", *counts(tile["counts"])] for name, tile in facts.items()
    ]
    titles = ["Tile", "Points/m²", "Points", *(_name(int(code)) for code in codes)]
    return _table_of(titles, [*rows, ["All", "", *counts(total)]])


def _worst_control(check: ControlCheck) -> str:
    rows = [row(["x", "y", "Surveyed z", "Terrain less that"], "th")]
    for worst in np.argsort(-np.abs(check.errors))[:_MOST_PLACES]:
        rows.append(row([f"{value:.3f}" for value in (*check.xyz[worst], check.errors[worst])]))
    return table(rows) if len(check.errors) else ""
