"""A survey's bodies of water, each whole, from the shores that its pieces show.

Calm water often returns nothing. But so do shadows, dark roofs and what was never flown, so a gap
is water only if it has returns from water, or lies in a basin with a level rim.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import shapely

from kpconv.products.levels import Body, Waters, find_level
from kpconv.products.masks import polygons_in, without_small_holes
from kpconv.products.pixels import Key, Pixels
from kpconv.products.shores import WIDEST_COVER, Shores, bank_spacing

_SMALLEST, _SMALLEST_ISLAND = 25, 25  # square metres
_FEWEST_PIXELS, _NARROWEST = 6, 1.5  # the second in metres
_RAGGED_EDGE = 3  # metres within the survey's hull, where gaps say nothing
_WIDE = 40  # metres. A wider part of a gap needs evidence of its own: it may be a missing tile.
_FEWEST_RETURNS, _AREA_OF_A_RETURN = 2, 2000  # lone ones within a gap; the second in square metres
_LEAST_WET_RIM = 0.3  # of the samples around a gap
_LEAST_WET_CUT = 0.9  # the same, of one that may be a missing tile
_WIDE_MOUTH = 0.25  # of a gap's outline, on the survey's edge
_STRAIGHT, _BLUNTEST = 2.5, 8  # pixels that a tile's side may stray, and its corner lack
_SHORTEST_SIDE = 40  # pixels. Over fewer, any shore may look straight.
_SQUARE = 0.15  # the largest cosine of such a corner
_LEAST_DEPTH = 0.4  # metres below the banks, of a lone point that is classed as ground
_ROUGHEST_WATER = 0.15  # metres between the quartiles of such points
_LARGEST_OFFCUT = 300  # square metres
_HIGHEST_BANK = 4  # metres above the water, for most of a shore
_SMALLEST_BASIN = 50  # square metres
_LEAST_RISE, _LEAST_RISING = 0.04, 0.75  # metres behind a basin's shore; the share of the shore
_ROUGHEST_RIM, _STEEPEST_RIVER = 0.4, 0.02  # metres between its quartiles; a gradient


def find_water(pieces: Mapping[Key, Shores], pixels: Pixels) -> Waters:
    """From the shores of every piece that has points. The `pixels` give only their size."""
    if not pieces:
        return Waters([])
    in_order = (pieces[key] for key in sorted(pieces))
    shores = Shores(*map(np.concatenate, zip(*in_order, strict=True)))
    return Waters(_Survey(shores, pixels).bodies())


class _Samples:
    """Rows that begin with x and y, to be looked up by place."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows[rows[:, 0].argsort(kind="stable")]
        self._x = self._rows[:, 0].copy()

    def within(self, shape: shapely.Geometry) -> np.ndarray:
        left, _, right, _ = shape.bounds
        rows = self._rows[slice(*np.searchsorted(self._x, [left, right]))]
        shapely.prepare(shape)
        return rows[shapely.contains_xy(shape, rows[:, 0], rows[:, 1])]


class _Survey:
    def __init__(self, shores: Shores, pixels: Pixels) -> None:
        self._metres, self._spacing = pixels.metres, bank_spacing(pixels)
        self._surface, self._beds, self._banks = map(
            _Samples, (shores.surface, shores.beds, shores.banks)
        )
        self._hull = shapely.convex_hull(shapely.geometrycollections(shores.hull))
        self._core = self._hull.buffer(-max(_RAGGED_EDGE / self._metres, 1.5))
        unflown = polygons_in(self._hull.difference(shapely.union_all(shores.searched)))
        self._wet, self._gaps = _joined(shores.wet), _joined([*shores.gaps, *unflown])
        self._covers = shapely.STRtree([*shores.covers, *shores.gaps])

    def bodies(self) -> list[Body]:
        smallest = max(self._area(_SMALLEST), _FEWEST_PIXELS)
        gaps = polygons_in(shapely.intersection(self._gaps, self._core))
        parts = [part for gap in gaps if gap.area >= smallest / 2 for part in self._wet_parts(gap)]
        # A few stray returns are no pond, however much cover is around them.
        seeds = [seed for seed in _joined([*self._wet, *parts]) if seed.area >= smallest / 2]
        shapes = _joined(list(map(self._with_its_covers, seeds)))
        # Boats and bridges cut a canal into gaps that are too small to have evidence of their own.
        small = gaps[shapely.area(gaps) <= self._area(_LARGEST_OFFCUT)]
        offcuts = small[np.unique(shapely.STRtree(small).query(shapes, "intersects")[1])]
        outlines = self._smoothed(_joined([*shapes, *map(self._with_its_covers, offcuts)]))
        bodies = (self._body(outline) for outline in outlines if outline.area >= smallest)
        return sorted(filter(None, bodies), key=lambda body: body.outline.bounds)

    def _area(self, square_metres: float) -> float:
        return square_metres / self._metres**2

    def _wet_parts(self, gap: shapely.Polygon) -> list[shapely.Polygon]:
        """A gap less its wide parts that are dry, and less what is dry of the rest."""
        gap = without_small_holes(gap, self._area(_SMALLEST_ISLAND))
        radius = _WIDE / 2 / self._metres
        if gap.area > np.pi * radius**2:
            cores = polygons_in(gap.simplify(1.5).buffer(-radius, quad_segs=2))
            reaches = shapely.buffer(cores, radius + 3, join_style="mitre", mitre_limit=2)
            dry = [reach for reach in reaches if not self._is_wet(reach.intersection(gap))]
            gap = gap.difference(shapely.union_all(dry)) if dry else gap
        least = self._area(_SMALLEST) / 2
        return [part for part in polygons_in(gap) if part.area >= least and self._is_wet(part)]

    def _is_wet(self, gap: shapely.Geometry) -> bool:
        beside = self._surface.within(self._widened(gap, 2 * self._spacing))
        if not len(beside) and gap.area < self._area(_SMALLEST_BASIN):
            return False
        banks, sunken = self._banks_of(self._with_its_covers(gap))
        lone = len(self._surface.within(gap)) + len(sunken)
        has_returns = lone >= max(_FEWEST_RETURNS, gap.area / self._area(_AREA_OF_A_RETURN))
        # A missing tile may cut through a lake and its banks, so some wet rim proves nothing.
        least_wet_rim = _LEAST_WET_CUT if self._may_be_a_missing_tile(gap) else _LEAST_WET_RIM
        # A sample of water stands for twice the length that one of a bank does.
        has_returns |= 2 * len(beside) > least_wet_rim * (2 * len(beside) + len(banks))
        if not has_returns:
            return self._is_a_basin(gap, banks)
        level = np.median([*beside[:, 2], *sunken[:, 2]])
        return not len(banks) or np.median(banks[:, 2]) < level + _HIGHEST_BANK

    def _may_be_a_missing_tile(self, gap: shapely.Geometry) -> bool:
        """Whether it lies open to the survey's edge, or has a corner that nature does not make."""
        smooth = self._widened(gap, 1)
        is_open = self._core.boundary.intersection(smooth).length > _WIDE_MOUTH * smooth.length
        return is_open or _has_a_square_corner(gap, max(_WIDE / self._metres, _SHORTEST_SIDE))

    def _is_a_basin(self, gap: shapely.Geometry, banks: np.ndarray) -> bool:
        """Whether the land falls towards it, to a rim that is as level as a river's at least."""
        if len(banks) < max(gap.length / self._spacing / 4, 8):
            return False
        if np.mean(banks[:, 3] > _LEAST_RISE) < _LEAST_RISING:
            return False
        centred = (banks[:, :3] - banks[:, :3].mean(axis=0)) * [self._metres, self._metres, 1]
        gradient = np.linalg.lstsq(centred[:, :2], centred[:, 2])[0]
        if np.hypot(*gradient) > _STEEPEST_RIVER:
            gradient = np.zeros(2)
        low, high = np.percentile(centred[:, 2] - centred[:, :2] @ gradient, [25, 75])
        return high - low <= _ROUGHEST_RIM

    def _banks_of(self, shape: shapely.Geometry) -> tuple[np.ndarray, np.ndarray]:
        """The ground along its edge; and lone points well below that, which are water misnamed."""
        islet = self._area(_SMALLEST_ISLAND)
        shape = shapely.multipolygons([without_small_holes(p, islet) for p in polygons_in(shape)])
        near, edge = self._banks.within(self._widened(shape, 2.5)), shape.boundary
        shapely.prepare(edge)
        is_bank = shapely.dwithin(edge, shapely.points(near[:, :2]), 3)
        banks, lone = near[is_bank], near[~is_bank]
        if not len(banks):
            return banks, banks
        sunken = lone[lone[:, 2] < np.percentile(banks[:, 2], 25) - _LEAST_DEPTH]
        is_level = len(sunken) and np.ptp(np.percentile(sunken[:, 2], [25, 75])) < _ROUGHEST_WATER
        return banks, sunken if is_level else sunken[:0]

    def _widened(self, shape: shapely.Geometry, pixels: float) -> shapely.Geometry:
        return shapely.simplify(shape, 0.75).buffer(pixels, quad_segs=2)

    def _with_its_covers(self, shape: shapely.Geometry) -> shapely.Geometry:
        reach = self._widened(shape, WIDEST_COVER / self._metres).intersection(self._hull)
        covers = self._covers.geometries[np.sort(self._covers.query(reach, "intersects"))]
        parts = _joined([shape, *polygons_in(shapely.intersection(covers, reach))])
        return shapely.multipolygons(parts[shapely.intersects(parts, shape)])

    def _smoothed(self, shapes: np.ndarray) -> list[shapely.Polygon]:
        """Without the pixels' steps, and without tails and islets."""
        whole = list(map(self._with_islands, shapes))
        radius = max(_NARROWEST / self._metres, 1.5) / 2
        cores = shapely.buffer(shapely.simplify(whole, 0.75), -radius, quad_segs=2)
        # Land that shares a pixel with water takes all of it, so the water gets a part back.
        smooth = _joined(shapely.buffer(cores, radius + 0.25, quad_segs=2))
        return list(polygons_in(shapely.intersection(shapely.simplify(smooth, 0.6), self._hull)))

    def _with_islands(self, shape: shapely.Polygon) -> shapely.Polygon:
        """Its only holes are those that have land."""
        holes = without_small_holes(shape, max(self._area(_SMALLEST_ISLAND), _FEWEST_PIXELS))
        islands = [r for r in holes.interiors if len(self._banks.within(shapely.Polygon(r))) > 1]
        return shapely.Polygon(shape.exterior, islands)

    def _body(self, outline: shapely.Polygon) -> Body | None:
        banks, sunken = self._banks_of(outline)
        surface = np.vstack([self._surface.within(outline), sunken[:, :3]])
        if not len(surface) and not len(banks):
            return None
        level, flat = find_level(outline, surface, banks[:, :3], self._metres)
        return Body(outline, level, flat, has_bed=len(self._beds.within(outline)) > 0)


def _has_a_square_corner(shape: shapely.Geometry, shortest: float) -> bool:
    """Whether two straight sides, of that many pixels at least, meet at a right angle."""
    rings = shapely.get_rings(polygons_in(shapely.simplify(shape, _STRAIGHT)))
    xy, ring = shapely.get_coordinates(rings, return_index=True)
    lengths = np.linalg.norm(np.diff(xy, axis=0), axis=1)
    long = np.flatnonzero((np.diff(ring) == 0) & (lengths >= shortest))
    starts, ends = xy[long], xy[long + 1]
    directions = (ends - starts) / lengths[long, None]
    do_meet = np.linalg.norm(ends[:, None] - starts, axis=2) <= _BLUNTEST
    return bool((do_meet & (np.abs(directions @ directions.T) < _SQUARE)).any())


def _joined(shapes: Sequence[shapely.Geometry] | np.ndarray) -> np.ndarray:
    """The polygons of their union."""
    return polygons_in(shapely.disjoint_subset_union_all(shapes))
