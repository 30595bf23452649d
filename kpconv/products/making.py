"""From a mosaic's inputs and their labels to each one's LAZ, rasters and facts."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.frame import crs_for, frame_of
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
from kpconv.errors import DataError
from kpconv.inference.driver import CodeChanges
from kpconv.inference.labelling import Labelling
from kpconv.inference.output import count_changes, kept_codes
from kpconv.io.additions import Additions
from kpconv.io.disk import GrowingArray, release
from kpconv.io.formats import write_with_additions
from kpconv.io.ownership import Opener, content_of
from kpconv.products.codes import TERRAIN, Scheme, names_in
from kpconv.products.doubts import Doubts
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.layout import Grid, Layout, map_scales, window_of
from kpconv.products.points import HEIGHT, as_classified, as_points, gather, own_codes
from kpconv.products.rasters import open_raster, render_rasters
from kpconv.products.scene import Scene
from kpconv.products.strips import STRIP, GroundSamples, steps_between, steps_within
from kpconv.products.sums import save_sums
from kpconv.settings import CellSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classifier:
    """Decides between a model's class and a file's own."""

    scheme: Scheme = field(repr=False)
    keep: Sequence[int] | None
    is_ground_supplied: bool
    bands: tuple[float, ...]

    def classify(self, cloud: Cloud, classes: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """A point with no confidence is noise, withheld, or only in a halo."""
        own, found = own_codes(cloud), self.scheme.codes[classes]
        stated = cloud.find("classification")
        is_kept = kept_codes(own if stated is None else stated, self.scheme.covered, self.keep)
        is_kept &= stated is not None
        if LAS_OVERLAP not in (self.keep or ()):  # It becomes a flag, which the writer sets.
            is_kept &= own != LAS_OVERLAP
        if LAS_GROUND in (self.keep or ()):
            is_kept |= own == LAS_GROUND  # the key points too
        if self.is_ground_supplied:
            is_kept |= is_among(own, TERRAIN)
            found = np.where(is_among(found, set(TERRAIN) - {LAS_WATER}), LAS_UNCLASSIFIED, found)
        is_nameless = (own == 0) | ((own == LAS_OVERLAP) & ~is_kept)
        is_kept |= confidence == 0
        codes = np.where(is_kept, np.where(is_nameless, LAS_UNCLASSIFIED, own), found)
        return as_points(cloud, codes, is_kept, confidence > 0)


@dataclass
class _Tile:
    """What is known of a file between reading it and writing it."""

    rows: slice  # among the points of its mosaic
    facts: Facts | None  # None if it has nothing but noise
    classes: dict[str, list[int]]  # the names that the file gives its codes


class MosaicProducts:
    """All of a mosaic's ground is needed before any of its files can be written."""

    def __init__(
        self,
        folder: DeliveryFolder,
        names: dict[Path, str],
        grid: Grid,
        layout: Layout,
        classifier: Classifier | None,
        config: CellSettings,
    ) -> None:
        self._folder, self._names, self._grid, self._layout = folder, names, grid, layout
        self._classifier, self._config = classifier, config
        self._stored, self._tiles = GrowingArray(), dict[Path, _Tile]()
        self._ground = dict[str, GroundSamples]()  # of each file, by its name
        self._has_supplied_ground = self._has_margins = False
        # The files of a mosaic share their units, which the first one tells.
        self._scales, self._pixels = (1.0, 1.0), grid.pixels(1)

    def add(self, source: Source, labelling: Labelling | None = None) -> None:
        """Without a `labelling`, the file keeps its classes."""
        path, first = source.files[0], self._stored.rows
        chunks = self._read(source.for_labelling(self._config, also=[STRIP]), labelling)
        start = next(chunks)
        scales, crs = map_scales(start[0], self._config), crs_for(start[0], self._config)
        classes = {} if labelling else start[0].predicted_classes
        doubts, kept, ground = Doubts(), set[int](), GroundSamples()
        if not self._tiles:
            self._scales, self._pixels = scales, self._grid.pixels(scales[0])

        def parts() -> Iterator[np.ndarray]:
            for cloud, points, confidence in itertools.chain([start], chunks):
                self._stored.append(points)
                kept.update(np.bincount(points["code"][points["is_kept"]]).nonzero()[0].tolist())
                doubts.add(points, confidence, scales[0])
                ground.add(points, scales, cloud.fields.get(STRIP))
                yield points

        own = self._grid.pixels(scales[0])
        box = gather(parts(), own, self._layout.points)
        rows, facts = slice(first, self._stored.rows), None
        if own.blocks:
            density = (rows.stop - rows.start) / own.area()
            names = self._classifier.scheme.names if self._classifier else names_in(classes)
            facts = Facts(
                resolution=self._grid.resolution,
                is_proposed=self._grid.is_proposed,
                side=own.side,
                crs=crs,
                scales=scales,
                box=box.tolist(),
                density=density,
                kept=sorted(kept),
                names=names,
                doubts=doubts.places(density, scales[0], names),
                steps=steps_within(ground, scales[0]),
                sums=save_sums(self._folder.sums(self._names[path]), own),
            )
            self._pixels.absorb(own)
            self._ground[self._names[path]] = ground
        self._tiles[path] = _Tile(rows, facts, classes)

    def add_margin(
        self, source: Source, labelling: Labelling | None = None, box: np.ndarray | None = None
    ) -> None:
        """Of an adjoining file: the points that were labelled, or those in a `box` in metres."""
        ground = GroundSamples()

        def parts() -> Iterator[np.ndarray]:
            for cloud, points, _ in self._read(source, labelling):
                if box is not None:
                    xy = frame_of(cloud, self._config).in_metres(cloud.xyz)[:, :2]
                    points["is_real"] &= ((xy >= box[0]) & (xy <= box[1])).all(axis=1)
                ground.add(points, self._scales)
                yield points

        own = self._grid.pixels(self._scales[0])  # so that a damaged file leaves no points
        gather(parts(), own, self._layout.points)
        self._pixels.absorb(own)
        self._ground[self._names[source.files[0]]] = ground
        self._has_margins = True

    def _read(
        self, source: Source, labelling: Labelling | None
    ) -> Iterator[tuple[Cloud, np.ndarray, np.ndarray]]:
        """Each chunk, its points with their codes, and the confidence in these."""
        done = 0
        for cloud in source.read():
            rows = slice(done, done := done + len(cloud))
            if labelling is None or self._classifier is None:
                points, confidence = as_classified(cloud), np.ones(len(cloud))
            else:
                confidence = labelling.confidence(rows)
                points = self._classifier.classify(cloud, labelling.classes(rows), confidence)
            if is_among(points["code"][points["is_kept"]], TERRAIN).any():
                self._has_supplied_ground = True
            yield cloud, points, confidence

    def finish(self) -> Callable[[Path, Opener], CodeChanges]:
        """Returns what writes the files of an input."""
        needs_ground = self._classifier is None or self._classifier.is_ground_supplied
        if needs_ground and not self._has_supplied_ground:
            option = "--ground supplied" if self._classifier else "--keep all"
            raise DataError(
                f"{next(iter(self._tiles))} and the files around it have no point classified as "
                f"ground (code 2). Leave out {option}, and the model finds the ground. "
                "If the folder was delivered with it, give --ground model. "
                "`predict` fills that field only with --into classification."
            )
        steps = steps_between(self._ground, self._scales[0])
        for path, tile in self._tiles.items():
            if tile.facts:
                tile.facts.steps += steps[self._names[path]]
        sums = [tile.facts.sums for tile in self._tiles.values() if tile.facts]
        scene = Scene(self._pixels, self._scales[1], sums, self._folder.caches)
        scene.find_water(self._has_margins)
        scene.terrain.prepare()
        return functools.partial(self._write, self._stored.finish(), scene)

    def _write(self, points: np.ndarray, scene: Scene, path: Path, opener: Opener) -> CodeChanges:
        tile, changes, name = self._tiles.pop(path), CodeChanges(), self._names[path]
        if tile.facts is None:
            raise DataError(f"{path} has no points other than noise, so nothing can be delivered.")
        window = window_of(np.array(tile.facts.box), self._layout.boxes, scene.pixels)
        if tile.facts.crs is None:
            _log.warning("%s states no coordinate system, so its outputs state none.", path)
        # The points first: they are what a file is most likely to be refused for.
        laz, rasters = self._folder.laz(name), self._folder.rasters(name)
        additions = self._additions(points[tile.rows], tile.facts, tile.classes, scene, changes)
        write_with_additions(path, self._config.columns, laz, additions, opener)
        counts = sum((Counter({new: n}) for (_, new), n in changes.items()), Counter[int]())
        facts = tile.facts.but(window=window, counts=counts, laz=content_of(laz))

        contents, facts = render_rasters(scene, facts)
        for raster, content in zip(rasters, contents, strict=True):
            with opener(raster) as stream:
                stream.write(content)
        if not any(counts[code] for code in TERRAIN) and _is_blank(rasters[0]):
            _log.warning("%s has no ground, and none within reach, so its terrain is empty.", path)
        self._folder.write_facts(name, facts, opener)
        return changes

    def _additions(
        self,
        points: np.ndarray,
        facts: Facts,
        classes: dict[str, list[int]],
        scene: Scene,
        changes: CodeChanges,
    ) -> Additions:
        @functools.lru_cache(1)  # Both the field and the bands need them.
        def heights(start: int, stop: int) -> np.ndarray:
            xyz = np.ascontiguousarray(points["xyz"][start:stop])
            release(points)
            return scene.terrain.heights_above(xyz)

        def merge(old: np.ndarray | None, rows: slice) -> np.ndarray:
            codes, is_kept = points["code"][rows].copy(), points["is_kept"][rows]
            if self._classifier:
                plants = np.flatnonzero(is_among(codes, LAS_VEGETATION) & ~is_kept)
                metres = heights(rows.start, rows.stop)[plants] * facts.scales[1]
                codes[plants] = LAS_VEGETATION[0] + np.digitize(metres, self._classifier.bands)
            changes.update(count_changes(0 * codes if old is None else old, codes))
            return codes

        def found_noise(rows: slice) -> np.ndarray:
            return is_among(points["code"][rows], LAS_NOISE) & ~points["is_kept"][rows]

        return Additions(
            lambda rows: {HEIGHT: heights(rows.start, rows.stop)},
            classes,
            "classification",
            merge,
            as_las_1_4=True,
            crs=facts.crs,
            by_hand=self._classifier is None,
            withheld=found_noise,
        )


def _is_blank(raster: Path) -> bool:
    with open_raster(raster) as tiff:
        return not any(tiff.read_masks(1, window=part).any() for _, part in tiff.block_windows())
