"""A delivery's maps, with its places and control points marked on them."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from rasterio.windows import Window

from kpconv.crs import horizontal_system, parse
from kpconv.data.labels import LAS_VEGETATION
from kpconv.products.codes import name_of_code
from kpconv.products.control import ControlCheck
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.places import Entry
from kpconv.products.rasters import open_raster
from kpconv.report.page import png_image
from kpconv.runtime import in_parallel

_MAP_PIXELS, _TALLEST = 1200, 900  # The second is on the screen.
_ROWS_AT_ONCE = 256  # as a raster's blocks have
_COLORS = {0: "#ffffff", 1: "#7a68c9", 2: "#c9b28a", 3: "#b4d670", 4: "#7dbb57", 5: "#3d8540"}
_COLORS |= {6: "#d1583b", 9: "#3f88c5", 14: "#111111", 15: "#e8b400", 17: "#b0489a"}
_SPARE_COLORS = "#8a8f98", "#19b3b3", "#f08fb5", "#7a4a21", "#23408e", "#f5892a", "#565b63"
_LIGHT = np.array([-0.5, 0.5, 0.5**0.5])  # from the north-west, 45 degrees up


def _color(code: int) -> str:
    return _COLORS.get(code) or _SPARE_COLORS[code % len(_SPARE_COLORS)]


PALETTE = np.array([ImageColor.getrgb(_color(code)) for code in range(256)]) / 255


def draw_maps(
    folder: DeliveryFolder,
    tiles: dict[str, Facts],
    places: Sequence[Entry],
    control: ControlCheck | None,
) -> Iterator[str]:
    """Two for each coordinate system and size of pixel."""
    by_grid = defaultdict[tuple, dict[str, Facts]](dict)
    for name, facts in tiles.items():
        by_grid[horizontal_system(facts.crs), facts.side][name] = facts
    for (_, side), own in by_grid.items():
        first, corners = next(iter(own.values())), np.vstack([f.bounds for f in own.values()])
        (left, bottom), (right, top) = corners.min(axis=0), corners.max(axis=0)
        shown = side * np.ceil(np.ptp(corners, axis=0).max() / side / _MAP_PIXELS)
        xs, ys = np.arange(left + side / 2, right, shown), np.arange(top - side / 2, bottom, -shown)
        box = np.array([[left, top - shown * len(ys)], [left + shown * len(xs), top]])
        marks = _marks(box, own, places, control)

        (across, up), system = first.scales, parse(first.crs)
        words = system.name if system else "no stated coordinate system"
        signs = "numbers are the places to look at"
        signs += ", and the diamonds control points" if control else ""
        yield "<h2>Maps</h2>"
        yield f"<p>In {escape(words)}, from pixels of {side * across:.3g} m. The {signs}.</p>"
        heights = _mosaic([folder.raster("dtm", name) for name in own], xs, ys)
        shade = np.where(np.isnan(heights), 1, hillshade(heights * up, shown * across))
        terrain = Image.fromarray(np.rint(255 * shade).astype(np.uint8))
        yield _figure(terrain, "A hillshade of the terrain", box, marks, {})

        codes = np.nan_to_num(_mosaic(list(map(folder.class_raster, own)), xs, ys)).astype(np.uint8)
        classes = Image.fromarray(codes)
        classes.putpalette(np.rint(255 * PALETTE).astype(np.uint8).tobytes())
        names = {code: name for facts in own.values() for code, name in facts.names.items()}
        seen = np.flatnonzero(np.bincount(codes.ravel())).tolist()
        key = {_label(code, names): _color(code) for code in seen if code}
        yield _figure(classes, "The class seen from above", box, marks, key)


def _label(code: int, names: dict[int, str]) -> str:
    return "vegetation" if code in LAS_VEGETATION else name_of_code(code, names)


def _mosaic(rasters: list[Path], xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The rasters' values on a grid, or NaN. A user may have changed, damaged or removed one."""

    def sample(path: Path) -> list[tuple[tuple, np.ndarray]]:
        found = []
        with contextlib.suppress(OSError, ValueError), open_raster(path) as tiff:
            rows = np.floor((tiff.bounds.top - ys) / tiff.res[1]).astype(int)
            columns = np.floor((xs - tiff.bounds.left) / tiff.res[0]).astype(int)
            across = np.flatnonzero((columns >= 0) & (columns < tiff.width))
            for start in range(0, tiff.height, _ROWS_AT_ONCE):
                count = min(_ROWS_AT_ONCE, tiff.height - start)
                if len(down := np.flatnonzero((rows >= start) & (rows < start + count))):
                    band = tiff.read(1, window=Window(0, start, tiff.width, count))
                    some = band[np.ix_(rows[down] - start, columns[across])].astype(np.float32)
                    found.append(
                        (np.ix_(down, across), np.where(some == tiff.nodata, np.nan, some))
                    )
        return found

    values = np.full((len(ys), len(xs)), np.nan, np.float32)
    for parts in in_parallel(sample, rasters):
        for where, found in parts:
            values[where] = np.where(np.isnan(found), values[where], found)
    return values


def hillshade(z: np.ndarray, side: float) -> np.ndarray:
    """From 0 to 1, lit from the north-west. North is up, and `z` and `side` are in one unit."""
    padded = np.pad(z, 1, "edge")
    south, east = (np.nan_to_num(slope[1:-1, 1:-1]) for slope in np.gradient(padded, side))
    lit = -east * _LIGHT[0] + south * _LIGHT[1] + _LIGHT[2]
    return (lit / np.sqrt(east**2 + south**2 + 1)).clip(0, 1)


def _marks(
    box: np.ndarray, tiles: dict[str, Facts], places: Sequence[Entry], control: ControlCheck | None
) -> str:
    """Elements over the picture, so that they stay sharp and a place links to its row."""

    def at(x: float, y: float) -> str | None:
        across, up = 100 * ([x, y] - box[0]) / (box[1] - box[0])
        is_inside = 0 <= across <= 100 and 0 <= up <= 100
        return f"left:{across:.2f}%;top:{100 - up:.2f}%" if is_inside else None

    marks = []
    for name, (x, y, _) in zip(control.names, control.xyz, strict=True) if control else ():
        if style := at(x, y):
            marks.append(f'<i style="{style}" title="{escape(name)}"></i>')
    for rank, (place, tile, _, _) in enumerate(places, 1):
        if tile in tiles and (style := at(place.x, place.y)):
            marks.append(
                f'<a class="{escape(place.kind)}" href="#place-{rank}" '
                f'title="{escape(place.description)}" '
                f'style="{style};z-index:{len(places) + 1 - rank}">{rank}</a>'
            )
    return "".join(marks)


def _figure(
    picture: Image.Image, description: str, box: np.ndarray, marks: str, key: dict[str, str]
) -> str:
    picture.save(png := io.BytesIO(), "png", compress_level=3)
    south_west, north_east = (f"{x:.0f}, {y:.0f}" for x, y in box)
    swatches = "".join(
        f'<span><i style="background:{color}"></i>{escape(name)}</span>'
        for name, color in key.items()
    )
    return (
        f'<figure style="max-width:{max(_TALLEST * picture.width // picture.height, 60)}px">'
        f'<span>{north_east}</span><div class="map">{png_image(png.getvalue(), description)}{marks}'
        f"</div><span>{south_west}</span><figcaption>{swatches}</figcaption></figure>"
    )
