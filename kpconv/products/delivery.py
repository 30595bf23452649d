"""`kpconv deliver`: a classified LAZ and three rasters for each file, and facts for the report."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.crs import unit_name
from kpconv.data.frame import crs_for
from kpconv.data.labels import (
    LAS_GROUND,
    LAS_NOISE,
    LAS_OVERLAP,
    LAS_UNCLASSIFIED,
    LAS_VEGETATION,
    LAS_WATER,
    is_among,
)
from kpconv.data.source import Source
from kpconv.errors import DataError, SettingsError
from kpconv.inference.driver import CodeChanges, Writer, label_files
from kpconv.inference.engine import Engine
from kpconv.inference.folders import FolderRun, pair_outputs
from kpconv.inference.labelling import Labelling, Mosaic
from kpconv.inference.mosaics import MOST_POINTS_IN_A_MOSAIC
from kpconv.inference.output import check_las_codes, count_changes, kept_codes
from kpconv.io.additions import Additions
from kpconv.io.decoded import decoding_once
from kpconv.io.disk import GrowingArray, release, row_slices
from kpconv.io.formats import read_extent, write_with_additions
from kpconv.io.ownership import Opener
from kpconv.products.codes import LAS_BED, LAS_KEY_POINT, TERRAIN, Scheme, las_scheme
from kpconv.products.folder import RASTERS, DeliveryFolder
from kpconv.products.layout import Layout, map_scales, pixel_side, propose_resolution
from kpconv.products.pixels import BLOCK, Pixels
from kpconv.products.rasters import open_raster, write_rasters
from kpconv.products.surfaces import REACH, Terrain
from kpconv.runtime import in_parallel
from kpconv.settings import CellSettings

_log = logging.getLogger(__name__)

_DOUBT, _PLACE, _MOST_PLACES = 0.6, 10, 10  # a confidence; a side in metres; for each file
_LEAST_BUMP = 0.5  # metres
_MOST_BLOCKS = 600  # or a pixel for each point, whichever is more
_MOST_PIXELS_BETWEEN_POINTS, _FINE_PIXEL = 20, 0.25  # the second in metres
_BED_SQUARE = 4  # metres. In such a square, a measured bed takes the place of the water.
# A point that is not real is noise, withheld, or only in a halo.
_POINT = np.dtype([("xyz", "f8", 3), ("code", "u1"), ("is_kept", "?"), ("is_real", "?")])


def deliver(
    engine: Engine,
    paths: Sequence[Path],
    out: Path,
    shard: tuple[int, int] = (0, 1),
    resolution: float | None = None,
    bands: Sequence[float] = (0.5, 2),
    keep: Sequence[int] | None = None,
    control: Path | None = None,
) -> tuple[FolderRun, list[str]]:
    """Returns what was done, and the name of every tile among the `paths`."""
    if resolution is not None and not 0.01 <= resolution <= 100:
        raise SettingsError(f"--resolution must be from 0.01 to 100 metres, got {resolution:g}.")
    if len(bands) != 2 or not 0 <= bands[0] <= bands[1]:
        raise SettingsError("--bands needs two heights in metres, the lower first, such as 0.5,2.")
    check_las_codes(keep)
    scheme, folder = las_scheme(engine.config), DeliveryFolder(out)
    engine = _with_codes_of_las(engine, scheme)
    outputs = pair_outputs(paths, out, lambda name: "laz" / name.with_suffix(".laz"))
    # The surveyed points may lie in the folder of tiles.
    outputs = {
        path: laz for path, laz in outputs.items() if not (control and path.samefile(control))
    }
    names = {path: folder.name_of(laz) for path, laz in outputs.items()}
    layout, is_proposed = Layout(list(outputs), engine.config), resolution is None
    keep = None if keep is None else sorted(set(keep))
    # Measuring the density reads files too. Those of one mosaic can wait on disk to be labelled.
    is_one_mosaic = layout.points <= MOST_POINTS_IN_A_MOSAIC and shard[1] == 1
    with decoding_once(outputs.keys() if is_one_mosaic else set(), layout.points):
        if resolution is None:
            resolution = _default_resolution(layout, folder, set(names.values()))
        elif resolution < _FINE_PIXEL:
            _check_resolution(resolution, layout)
        is_exact = layout.is_in_metres or not is_proposed
        delivery = Delivery(
            resolution, is_exact, tuple(bands), keep, folder, layout, scheme, is_proposed
        )
        label_files(run := FolderRun(engine, outputs, delivery, 1, out, shard))
    for path in run.inputs:
        folder.note_outcome(names[path], path, run.failures.get(path))
    return run, list(names.values())


def _with_codes_of_las(engine: Engine, scheme: Scheme) -> Engine:
    """Says how the classes are renumbered, and keeps a model's own 7 from claiming LAS's noise."""
    classes = engine.config.classes
    codes = dict(zip(classes, scheme.codes.tolist(), strict=True))
    if any(code != classes[name][0] for name, code in codes.items()):
        _log.info("LAS codes: %s.", ", ".join(f"{name} {code}" for name, code in codes.items()))
    if scheme.is_las:
        return engine
    unused = {name: [-2 - place] for place, name in enumerate(classes)}
    return Engine(engine.net, engine.config.replace(classes=unused), engine.device)


def _default_resolution(layout: Layout, folder: DeliveryFolder, names: set[str]) -> float:
    """A folder keeps its pixels, so that adding tiles neither redoes the rest nor mixes grids."""
    standing = Counter(
        facts["resolution"]
        for name, facts in folder.tiles().items()
        if facts["is_proposed"] or name not in names
    )
    if standing:
        return float(standing.most_common(1)[0][0])
    density = layout.density() or 1
    resolution = propose_resolution(density)
    _log.info("Pixels of about %g m, for %.2g points a square metre.", resolution, density)
    return resolution


def _check_resolution(resolution: float, layout: Layout) -> None:
    spacing = (layout.density() or math.inf) ** -0.5
    if spacing > _MOST_PIXELS_BETWEEN_POINTS * resolution:
        raise SettingsError(
            f"--resolution {resolution:g} is far finer than the points, which are {spacing:.2g} m "
            f"apart. Give {propose_resolution(spacing**-2):g}, or leave the option out."
        )


@dataclass
class _Tile:
    """What is known of a file between reading it and writing it."""

    rows: slice  # among the points of its mosaic
    crs: str | None  # of all its products
    scales: tuple[float, float]  # the metres in a unit of the map, and of height
    box: np.ndarray  # (2, 2), without the noise
    doubts: Counter[tuple[int, int]]
    density: float


@dataclass(frozen=True)
class Delivery:
    """Its text form is part of what marks an output as up to date."""

    resolution: float  # in metres
    is_exact: bool  # or else it is rounded, in each file's own unit
    bands: tuple[float, ...]
    keep: Sequence[int] | None
    folder: DeliveryFolder = field(repr=False)
    layout: Layout = field(repr=False)
    scheme: Scheme = field(repr=False)
    is_proposed: bool = field(repr=False)
    margin = REACH
    needs_probabilities = False
    joins_overlaps = True  # Suppliers part one place by flight line, or by class.

    def files(self, out: Path) -> list[Path]:
        return self.folder.files(self.folder.name_of(out))

    def takes_up(self, path: Path, out: Path, config: CellSettings) -> bool:
        """If it has as many points as this input, and the pixels that are asked for."""
        if (facts := self.folder.facts(self.folder.name_of(out))) is None:
            return False
        points = read_extent(path, config.columns, trust_header=True)[2]
        has_the_pixels = self.is_proposed or math.isclose(facts["resolution"], self.resolution)
        return has_the_pixels and sum(facts["counts"].values()) == points

    def check(self, path: Path, out: Path, config: CellSettings) -> None:
        scales = map_scales(read_extent(path, config.columns, trust_header=True)[0], config)
        earlier = self.folder.facts(self.folder.name_of(out)) or {}
        is_forgotten = earlier.get("has_given_units") and not config.has_given_units
        if is_forgotten and not np.allclose(scales, earlier["scales"], rtol=1e-3):
            across, up = map(unit_name, earlier["scales"])
            raise DataError(
                f"{path} was delivered with x and y in the {across} and z in the {up}, as that "
                "call said. Say the units again, with --set unit= or --set z_unit=."
            )

    def writer(self, mosaic: Mosaic) -> Writer:
        """All of the mosaic's ground is needed before any of its files can be written."""
        stored, margins = GrowingArray(), GrowingArray()
        tiles = {s.files[0]: self._classify(s, own, stored) for s, own in mosaic.parts}
        margins.append(np.empty(0, _POINT))
        for source, labelling in mosaic.margins:
            self._classify(source, labelling, margins, only_real=True)
        points, (source, labelling) = stored.finish(), mosaic.parts[0]
        metres_in_unit = tiles[source.files[0]].scales[0]  # A mosaic's files share their unit.
        side = pixel_side(self.resolution, metres_in_unit, self.is_exact)
        pixels = Pixels(side, side * metres_in_unit)
        most_blocks = max(_MOST_BLOCKS, 2 * len(labelling.cells) // BLOCK**2)
        _gather([points, margins.finish()], pixels, most_blocks)
        terrain = Terrain(pixels)
        terrain.prepare()
        return functools.partial(self._write, tiles, points, terrain)

    def _classify(
        self, source: Source, labelling: Labelling, stored: GrowingArray, only_real: bool = False
    ) -> _Tile:
        config, first, done = labelling.task.config, stored.rows, 0
        corners, doubts = [np.full(2, np.nan)], Counter[tuple[int, int]]()
        for cloud in source.read():
            scales = map_scales(cloud, config)
            rows = slice(done, done := done + len(cloud))
            classes, confidence = labelling.classes(rows), labelling.confidence(rows)
            old, is_kept = self._own_codes(cloud)
            is_kept |= confidence == 0
            new = np.where(is_kept, old, self.scheme.codes[classes])
            is_real = (confidence > 0) & ~is_among(new, LAS_NOISE)
            points = np.empty(len(cloud), _POINT)
            points["code"] = np.where((new >= 1) & (new <= 255), new, LAS_UNCLASSIFIED)
            points["xyz"], points["is_kept"], points["is_real"] = cloud.xyz, is_kept, is_real
            stored.append(points[is_real] if only_real else points)

            xyz = cloud.xyz if is_real.all() else cloud.xyz[is_real]
            if len(xyz):
                corners += [np.array([end(xyz[:, 0]), end(xyz[:, 1])]) for end in (np.min, np.max)]
            places = xyz[confidence[is_real] < _DOUBT, :2] * scales[0] // _PLACE @ [1, 1j]
            for place, count in zip(*np.unique(places, return_counts=True), strict=True):
                doubts[int(place.real), int(place.imag)] += int(count)
        box = np.array([np.fmin.reduce(corners), np.fmax.reduce(corners)])
        return _Tile(
            slice(first, stored.rows),
            crs_for(cloud, config),
            scales,
            box,
            doubts,
            labelling.counts.density,
        )

    def _own_codes(self, cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
        """The supplier's codes as LAS 1.4 has them, and which of them stay.

        There, overlap and key points are flags, which the writer sets.
        """
        if (codes := cloud.find("classification")) is None:
            return np.zeros(len(cloud), np.uint8), np.zeros(len(cloud), bool)
        is_kept = kept_codes(codes, self.scheme.covered, self.keep)
        if LAS_OVERLAP not in (self.keep or ()):
            is_kept &= codes != LAS_OVERLAP
            codes = np.where(codes == LAS_OVERLAP, LAS_UNCLASSIFIED, codes)
        if "scan_angle_rank" in cloud.fields:  # point formats 0 to 5
            is_kept |= (codes == LAS_KEY_POINT) & (LAS_GROUND in (self.keep or ()))
            codes = np.where(codes == LAS_KEY_POINT, LAS_GROUND, codes)
        return codes, is_kept

    def _write(
        self,
        tiles: dict[Path, _Tile],
        points: np.ndarray,
        terrain: Terrain,
        labelling: Labelling,
        path: Path,
        out: Path,
        opener: Opener,
    ) -> CodeChanges:
        tile, changes, name = tiles.pop(path), CodeChanges(), self.folder.name_of(out)
        config = labelling.task.config
        if np.isnan(tile.box).any():
            raise DataError(f"{path} has no points other than noise, so nothing can be delivered.")
        window = self.layout.window(tile.box, terrain.pixels)
        if tile.crs is None:
            _log.warning("%s states no coordinate system, so its outputs state none.", path)
        # The points first: they are what a file is most likely to be refused for.
        additions = self._additions(points[tile.rows], tile, terrain, changes)
        write_with_additions(path, config.columns, out, additions, opener)
        rasters = [self.folder.raster(kind, name) for kind in RASTERS]
        rasters.append(self.folder.class_raster(name))
        bumps = write_rasters(rasters, opener, terrain, *window, tile.crs, tile.scales[1])
        counts = sum((Counter({str(new): n}) for (_, new), n in changes.items()), Counter[str]())
        if not any(counts[str(code)] for code in TERRAIN) and _is_blank(rasters[0]):
            _log.warning("%s has no ground, and none within reach, so its terrain is empty.", path)
        bumps = [bump for bump in bumps if abs(bump[2]) * tile.scales[1] > _LEAST_BUMP]
        facts = {
            "resolution": self.resolution,
            "is_proposed": self.is_proposed,
            "density": tile.density,
            "counts": counts,
            "scales": tile.scales,
            "has_given_units": config.has_given_units,
            "doubts": [
                [*(np.add(place, 0.5) * _PLACE / tile.scales[0]), count]
                for place, count in tile.doubts.most_common(_MOST_PLACES)
            ],
            "bumps": sorted(bumps, key=lambda bump: -abs(bump[2]))[:_MOST_PLACES],
        }
        self.folder.write_facts(name, facts, opener)
        return changes

    def _additions(
        self, points: np.ndarray, tile: _Tile, terrain: Terrain, changes: CodeChanges
    ) -> Additions:
        @functools.lru_cache(1)  # Both the field and the bands need them.
        def heights(start: int, stop: int) -> np.ndarray:
            xyz = np.ascontiguousarray(points["xyz"][start:stop])
            release(points)
            return (xyz[:, 2] - terrain.under(np.nan_to_num(xyz)[:, :2])).astype(np.float32)

        def merge(old: np.ndarray | None, rows: slice) -> np.ndarray:
            codes, is_kept = points["code"][rows].copy(), points["is_kept"][rows]
            plants = np.flatnonzero(is_among(codes, LAS_VEGETATION) & ~is_kept)
            metres = heights(rows.start, rows.stop)[plants] * tile.scales[1]
            codes[plants] = LAS_VEGETATION[0] + np.digitize(metres, self.bands)
            changes.update(count_changes(0 * codes if old is None else old, codes))
            return codes

        def fields(rows: slice) -> dict[str, np.ndarray]:
            return {"HeightAboveGround": heights(rows.start, rows.stop)}

        def found_noise(rows: slice) -> np.ndarray:
            return is_among(points["code"][rows], LAS_NOISE) & ~points["is_kept"][rows]

        return Additions(
            fields, {}, "classification", merge, as_las_1_4=True, crs=tile.crs, withheld=found_noise
        )


def _gather(stores: list[np.ndarray], pixels: Pixels, most_blocks: int) -> None:
    """Put the real points into the pixels. Water is terrain only where no bed was measured."""
    parts = [store[rows] for store in stores for rows in row_slices(len(store))]

    def squares_of(xyz: np.ndarray) -> np.ndarray:
        return xyz[:, :2] // (_BED_SQUARE * pixels.side / pixels.metres) @ [1, 1j]

    beds = np.empty(0, complex)
    for part in parts:
        is_bed = (part["code"] == LAS_BED) & part["is_real"]
        beds = np.union1d(beds, squares_of(part["xyz"][is_bed]))
        release(part)

    def add(part: np.ndarray) -> None:
        real = np.flatnonzero(part["is_real"])
        xyz, codes = part["xyz"][real], part["code"][real]
        release(part)
        is_ground = is_among(codes, TERRAIN)
        if len(beds):
            water = np.flatnonzero(codes == LAS_WATER)
            is_ground[water] = ~np.isin(squares_of(xyz[water]), beds)
        pixels.add(xyz, codes, is_ground)
        if len(pixels.blocks) > most_blocks:
            raise DataError("The rasters need too many pixels. Give a larger --resolution.")

    list(in_parallel(add, parts))


def _is_blank(raster: Path) -> bool:
    with open_raster(raster) as tiff:
        return not any(tiff.read_masks(1, window=part).any() for _, part in tiff.block_windows())
