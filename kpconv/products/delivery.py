"""`kpconv deliver`: a classified LAZ and three rasters for each file, and facts for the report."""

import functools
import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kpconv.config import Config
from kpconv.data.disk import GrowingArray, release
from kpconv.data.labels import (
    LAS_GROUND,
    LAS_NOISE,
    LAS_OVERLAP,
    LAS_UNCLASSIFIED,
    LAS_VEGETATION,
    class_codes,
    ground_class,
)
from kpconv.data.source import Source
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.inference.engine import Engine, Mosaic
from kpconv.inference.folders import FolderResult, Writer, label_folder, pair_outputs
from kpconv.inference.labelling import Labelling
from kpconv.inference.output import CodeChanges, count_changes, kept_codes
from kpconv.io.additions import Additions
from kpconv.io.files import write_text
from kpconv.io.formats import check_output, write_with_additions
from kpconv.products.pixels import BLOCK, Pixels
from kpconv.products.rasters import (
    Layout,
    is_our_raster,
    map_scales,
    propose_resolution,
    write_rasters,
)
from kpconv.products.surfaces import REACH, Terrain

_log = logging.getLogger(__name__)

FACTS, FACTS_VERSION = ".kpconv", 1  # the folder of what the report is made from
_DOUBT, _PLACE, _MOST_PLACES = 0.6, 10, 10  # a confidence; a side in metres; for each file
_LEAST_BUMP = 0.5  # metres
_MOST_BLOCKS = 600  # or a pixel for each point, whichever is more
_POINT = np.dtype([("xyz", "f8", 3), ("code", "u1"), ("is_kept", "?")])


def deliver(
    engine: Engine,
    paths: Sequence[Path],
    out: Path,
    shard: tuple[int, int],
    resolution: float | None,
    bands: Sequence[float],
    keep: Sequence[int] | None,
    control: Path | None,
) -> tuple[FolderResult, list[str]]:
    """Returns what was done, and the name of every file of the survey."""
    if ground_class(engine.config) is None:
        raise ModelError("The model has no class named ground, or with the code 2.")
    if resolution is not None and not 0.01 <= resolution <= 100:
        raise SettingsError(f"--resolution must be from 0.01 to 100 metres, got {resolution:g}.")
    if len(bands) != 2 or not 0 <= bands[0] <= bands[1]:
        raise SettingsError("--bands needs two heights in metres, the lower first, such as 0.5,2.")
    outputs = pair_outputs(paths, out, lambda name: "laz" / name.with_suffix(".laz"))
    # The surveyed points may lie in the folder of tiles.
    outputs = {
        path: laz for path, laz in outputs.items() if not (control and path.samefile(control))
    }
    layout = Layout.of(list(outputs), engine.config)
    if resolution is None:
        resolution = propose_resolution(layout.density)
        _log.info("Pixels of %g m, for %.2g points a square metre.", resolution, layout.density)
    delivery = Delivery(out, resolution, tuple(bands), keep, layout)
    result = label_folder(engine, outputs, out, 1, delivery, shard)
    return result, [delivery.name_of(laz) for laz in outputs.values()]


@dataclass
class _Tile:
    """What is known of a file between reading it and writing it."""

    rows: slice  # among the points of its mosaic
    crs: str | None
    scales: tuple[float, float]  # the metres in a unit of the map, and of height
    box: np.ndarray  # (2, 2), without the noise
    doubts: Counter[tuple[int, int]]
    density: float


@dataclass(frozen=True)
class Delivery:
    """Its text form is part of what marks an output as up to date."""

    folder: Path = field(repr=False)
    resolution: float
    bands: tuple[float, ...]
    keep: Sequence[int] | None
    layout: Layout = field(repr=False)
    margin = REACH

    def name_of(self, laz: Path) -> str:
        return laz.relative_to(self.folder / "laz").with_suffix("").as_posix()

    def files(self, out: Path) -> list[Path]:
        kinds = ("dtm", "dsm", "chm", FACTS)
        rasters = [self.folder / kind / f"{self.name_of(out)}.tif" for kind in kinds]
        return [*rasters, rasters[-1].with_suffix(".json"), out]

    def check(self, path: Path, out: Path, config: Config) -> None:
        check_output(out)
        for raster in self.files(out)[:3]:
            if raster.exists() and not is_our_raster(raster):
                raise DataError(f"{raster} exists, and kpconv did not write it. Move it away.")

    def writer(self, mosaic: Mosaic) -> Writer:
        """All of the mosaic's ground is needed before any of its files can be written."""
        pixels = Pixels(self.resolution, self.resolution)
        stored = GrowingArray()
        tiles = {s.files[0]: self._classify(s, own, pixels, stored) for s, own in mosaic.parts}
        for source, labelling in mosaic.margins:
            self._classify(source, labelling, pixels, GrowingArray())
        terrain = Terrain(pixels)
        terrain.prepare()
        return functools.partial(self._write, tiles, stored.finish(), terrain)

    def _classify(
        self, source: Source, labelling: Labelling, pixels: Pixels, stored: GrowingArray
    ) -> _Tile:
        config, first, doubts = labelling.task.config, stored.rows, Counter[tuple[int, int]]()
        codes, corners = _las_codes(config), [np.full(2, np.nan)]
        for cloud in source.read():
            scales, rows = (
                map_scales(cloud, config),
                slice(stored.rows - first, stored.rows - first + len(cloud)),
            )
            pixels.side = self.resolution / scales[0]  # A mosaic's files share their unit.
            classes, probabilities = labelling.at(rows)
            confidence = probabilities[np.arange(len(classes)), classes]
            old = cloud.find("classification")
            old = np.zeros(len(cloud), np.uint8) if old is None else old
            points = np.empty(len(cloud), _POINT)
            is_kept = kept_codes(old, config, self.keep) | (confidence == 0)
            is_kept &= (old != LAS_OVERLAP) | (self.keep is not None)  # It becomes a flag.
            new = np.where(is_kept, old, codes[classes])
            points["code"] = new = np.where((new >= 1) & (new <= 255), new, LAS_UNCLASSIFIED)
            points["xyz"], points["is_kept"] = cloud.xyz, is_kept
            stored.append(points)

            real = np.flatnonzero((confidence > 0) & ~np.isin(new, LAS_NOISE))
            xyz = cloud.xyz if len(real) == len(cloud) else cloud.xyz.take(real, axis=0)
            pixels.add(xyz, new[real].astype(np.uint8))
            if len(pixels.blocks) > max(_MOST_BLOCKS, 2 * len(labelling.cells) / BLOCK**2):
                raise DataError(f"{source.name} needs too many pixels. Give a larger --resolution.")
            if len(xyz):
                corners += [np.array([end(xyz[:, 0]), end(xyz[:, 1])]) for end in (np.min, np.max)]
            places = xyz[confidence[real] < _DOUBT, :2] * scales[0] // _PLACE @ [1, 1j]
            for place, count in zip(*np.unique(places, return_counts=True), strict=True):
                doubts[int(place.real), int(place.imag)] += int(count)
        box = np.array([np.fmin.reduce(corners), np.fmax.reduce(corners)])
        return _Tile(
            slice(first, stored.rows), cloud.crs, scales, box, doubts, labelling.counts.density
        )

    def _write(
        self,
        tiles: dict[Path, _Tile],
        points: np.ndarray,
        terrain: Terrain,
        labelling: Labelling,
        path: Path,
        out: Path,
    ) -> CodeChanges:
        tile, changes, (*rasters, facts, _) = tiles.pop(path), CodeChanges(), self.files(out)
        if np.isnan(tile.box).any():
            raise DataError(f"{path} has no points other than noise, so nothing can be delivered.")
        window = self.layout.window(tile.box, terrain.pixels)
        if tile.crs is None:
            _log.warning("%s states no coordinate system, so its outputs state none.", path)
        bumps = write_rasters(rasters, terrain, *window, tile.crs)
        write_with_additions(
            path,
            labelling.task.config.columns,
            out,
            self._additions(points[tile.rows], tile.scales[1], terrain, changes),
        )
        counts = sum((Counter({str(new): n}) for (_, new), n in changes.items()), Counter[str]())
        if not counts[str(LAS_GROUND)]:
            _log.warning("%s has no ground of its own. Its terrain may be empty.", path)
        bumps = [bump for bump in bumps if abs(bump[2]) * tile.scales[1] > _LEAST_BUMP]
        content = {
            "format_version": FACTS_VERSION,
            "density": tile.density,
            "counts": counts,
            "scales": tile.scales,
            "doubts": [
                [*(np.add(place, 0.5) * _PLACE / tile.scales[0]), count]
                for place, count in tile.doubts.most_common(_MOST_PLACES)
            ],
            "bumps": sorted(bumps, key=lambda bump: -abs(bump[2]))[:_MOST_PLACES],
        }
        write_text(facts, json.dumps(content))
        return changes

    def _additions(
        self, points: np.ndarray, metres_in_z: float, terrain: Terrain, changes: CodeChanges
    ) -> Additions:
        @functools.lru_cache(1)  # Both the field and the bands need them.
        def heights(start: int, stop: int) -> np.ndarray:
            xyz = np.ascontiguousarray(points["xyz"][start:stop])
            release(points)
            return (xyz[:, 2] - terrain.under(np.nan_to_num(xyz[:, :2]))).astype(np.float32)

        def merge(old: np.ndarray | None, rows: slice) -> np.ndarray:
            codes, is_kept = points["code"][rows].copy(), points["is_kept"][rows]
            plants = np.flatnonzero(np.isin(codes, LAS_VEGETATION) & ~is_kept)
            metres = heights(rows.start, rows.stop)[plants] * metres_in_z
            codes[plants] = LAS_VEGETATION[0] + np.digitize(metres, self.bands)
            changes.update(count_changes(0 * codes if old is None else old, codes))
            return codes

        def fields(rows: slice) -> dict[str, np.ndarray]:
            return {"HeightAboveGround": heights(rows.start, rows.stop)}

        return Additions(fields, {}, "classification", merge, as_las_1_4=True)


def _las_codes(config: Config) -> np.ndarray:
    """Each class's own code, except that 2 is for the ground alone."""
    codes = class_codes(config).astype(np.int64)
    codes[codes == LAS_GROUND] = LAS_UNCLASSIFIED
    codes[ground_class(config)] = LAS_GROUND
    return codes
