"""The report of a delivery. It is made from the delivered files, so it covers every shard's."""

import json
from collections import Counter
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from matplotlib.colors import LightSource, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rasterio.merge import merge
from rasterio.windows import Window

from kpconv.cloud import Cloud
from kpconv.data.labels import LAS_CLASS_NAMES
from kpconv.products.delivery import FACTS, FACTS_VERSION
from kpconv.report.page import image, row, save_page, table
from kpconv.report.picture import add_key

REPORT = "report.html"
_MAP_PIXELS, _MOST_PLACES = 1200, 15
_NAMES = LAS_CLASS_NAMES | {7: "low_noise", 18: "high_noise"}
_COLORS = {1: "#7a68c9", 2: "#c9b28a", 3: "#b4d670", 4: "#7dbb57", 5: "#3d8540", 6: "#d1583b"}
_COLORS |= {9: "#3f88c5", 14: "#111111", 15: "#e8b400", 17: "#b0489a"}
PALETTE = np.array(
    [to_rgb(_COLORS.get(code, "#8a8f98" if code else "white")) for code in range(256)]
)

Facts = dict[str, dict[str, Any]]  # by the tile's name


def write_report(
    folder: Path, names: list[str], failures: dict[Path, str], control: Cloud | None
) -> list[str]:
    """Returns lines to show the user."""
    paths = {name: folder / FACTS / f"{name}.json" for name in names}
    facts = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    facts = {name: tile for name, tile in facts.items() if tile["format_version"] == FACTS_VERSION}
    if not facts:
        return []
    points = sum(sum(tile["counts"].values()) for tile in facts.values())
    parts = [
        f"<p>{len(facts):,} of {len(names):,} tiles are delivered, with {points:,} points.</p>"
    ]
    parts += [f"<p>Failed: {escape(reason)}</p>" for reason in failures.values()]
    parts += _maps(folder, facts)
    lines = []
    if control is not None:
        summary, rows = _check_control(folder, facts, control)
        parts += ["<h2>Vertical accuracy</h2>", f"<p>{escape(summary)}</p>", table(rows)]
        lines.append(summary)
    parts += ["<h2>Places to look at</h2>", *_places(facts), "<h2>Tiles</h2>", _tiles(facts)]
    save_page(folder / REPORT, f"Delivery {folder.resolve().name}", parts)
    return [*lines, f"The report: {folder / REPORT}"]


def _maps(folder: Path, facts: Facts) -> Iterator[str]:
    by_system: dict[Any, dict[str, Any]] = {}
    for name in facts:
        if (path := folder / "dtm" / f"{name}.tif").exists():
            with rasterio.open(path) as tiff:
                by_system.setdefault((tiff.crs, tiff.res[0]), {})[name] = tiff.bounds
    for (crs, side), boxes in by_system.items():
        corners = np.reshape(list(boxes.values()), (-1, 2))
        shown = side * np.ceil(np.ptp(corners, axis=0).max() / side / _MAP_PIXELS)
        (heights, grid), (codes, _) = (
            merge([folder / kind / f"{name}.tif" for name in boxes], res=shown, masked=True)
            for kind in ("dtm", FACTS)
        )
        across, up = facts[next(iter(boxes))]["scales"]
        system = crs.wkt.split('"')[1] if crs else "no stated coordinate system"
        yield f"<h2>Maps</h2><p>In {escape(system)}, from pixels of {side * across:.3g} m.</p>"
        extent = (grid.c, grid.c + shown * codes.shape[2], grid.f - shown * codes.shape[1], grid.f)
        z = heights[0].filled(np.nan) * up
        shade = hillshade(z, shown * across)
        yield image(
            _draw(np.where(np.isnan(z), 1, shade), extent, {}), "A hillshade of the terrain"
        )
        key = {_name(code): PALETTE[code] for code in np.unique(codes.compressed())}
        yield image(_draw(PALETTE[codes[0].filled(0)], extent, key), "The class seen from above")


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


def _check_control(folder: Path, facts: Facts, control: Cloud) -> tuple[str, list[str]]:
    """The terrain is read bilinearly, between the centres of its pixels."""
    sums = np.zeros((2, len(control)))  # of weighted heights, and of the weights
    metres = np.ones(len(control))
    for name, tile in facts.items():
        with rasterio.open(folder / "dtm" / f"{name}.tif") as tiff:
            (left, _, _, top), side = tiff.bounds, tiff.res[0]
            places = (control.xyz[:, :2] - [left, top]) / [side, -side] - 0.5
            near = ((places > -1) & (places < [tiff.width, tiff.height])).all(axis=1)
            for number in np.flatnonzero(near):
                for corner in np.floor(places[number]) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]]):
                    if (corner >= 0).all() and (corner < [tiff.width, tiff.height]).all():
                        z = float(tiff.read(1, window=Window(*corner, 1, 1))[0, 0])
                        weight = np.prod(1 - np.abs(places[number] - corner)) * (z != tiff.nodata)
                        sums[:, number] += weight * z, weight
            metres[near] = tile["scales"][1]
    covered = np.flatnonzero((sums[1] >= 0.25) & np.isfinite(control.xyz[:, 2]))
    if len(covered) == 0:
        return (
            f"None of the {len(control):,} control points is on the terrain. Check their CRS.",
            [],
        )
    errors = sums[0, covered] / sums[1, covered] - control.xyz[covered, 2]
    scores = np.sqrt(np.mean(errors**2)), np.percentile(np.abs(errors), 95), errors.mean()
    unit = "m" if metres[covered[0]] == 1 else f"units of {metres[covered[0]]:.4g} m"
    summary = (
        f"At {len(covered):,} of {len(control):,} control points, the terrain has a vertical RMSE "
        "of {:.3f}, a 95th percentile of {:.3f} and a mean error of {:+.3f}".format(*scores)
    )
    rows = [row(["x", "y", "Surveyed z", "Terrain less that"], "th")]
    for worst in np.argsort(-np.abs(errors))[:_MOST_PLACES]:
        rows.append(
            row([f"{value:.3f}" for value in (*control.xyz[covered[worst]], errors[worst])])
        )
    return f"{summary}, in {unit}.", rows
