"""The second half of `kpconv deliver`: the products follow the classes in the delivered LAZ files.

It needs neither the model nor the inputs, and it writes only the files that would now differ.
"""

import contextlib
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from kpconv.data.frame import crs_for
from kpconv.errors import DataError, KPConvError
from kpconv.io.additions import Additions
from kpconv.io.decoded import decoding_once
from kpconv.io.disk import GrowingArray
from kpconv.io.files import remove_remains
from kpconv.io.formats import read_chunks, read_extent, write_with_additions
from kpconv.io.ownership import (
    Opener,
    State,
    content_of,
    revise_users_work,
    standing_of,
    write_output,
)
from kpconv.products.codes import names_in
from kpconv.products.doubts import still_open
from kpconv.products.drafts import Draft
from kpconv.products.facts import Facts
from kpconv.products.folder import RASTERS, DeliveryFolder
from kpconv.products.layers import write_objects
from kpconv.products.layout import Grid, Layout, choose_grid, map_scales, window_of
from kpconv.products.points import HEIGHT, as_classified, gather
from kpconv.products.rasters import render_rasters
from kpconv.products.scene import Scene
from kpconv.products.sums import LostSumsError, key_of, load_sums, save_sums
from kpconv.products.surfaces import piece_of
from kpconv.products.survey import Survey, Tile, by_scene, pixels_for, remove_unused_caches
from kpconv.settings import Reading

_log = logging.getLogger(__name__)


class Remaking:
    """`reading` serves only for a tile whose notes are lost."""

    def __init__(
        self, folder: DeliveryFolder, reading: Reading, drafts: Mapping[str, Draft]
    ) -> None:
        self._folder, self._reading, self._drafts = folder, reading, drafts
        self.remade, self.failures = set[str](), dict[Path, str]()

    def run(self, names: Collection[str], grids: Mapping[str, Grid]) -> None:
        """Bring those tiles up to date. Some may be asked for on new `grids`."""
        folder = self._folder
        noted, held = folder.tiles(), folder.names()
        repeats = folder.repeats(held)
        names = {name for name in held if name in names and name not in repeats}
        if not names:
            return
        followed = {name for name in names if not self._is_all_the_users(name)}
        tiles = []
        for name in held:
            if name not in repeats:
                tiles += self._take_stock(name, noted, grids.get(name), name in (followed or names))
        surveys = []
        for group in by_scene(tiles):
            surveys.append(survey := Survey(group, folder, lambda t: self._read_again(t, {})))
            for tile in sorted(group, key=lambda tile: tile.facts.window):
                if tile.name in followed and folder.laz(tile.name) not in self.failures:
                    with self._attempting(tile.name):
                        self._bring_up_to_date(tile, survey)
                survey.make_room()
            survey.make_room(most_blocks=0)
        if surveys:
            write_objects(folder.path, surveys)
        remove_unused_caches(folder, surveys)

    def _is_all_the_users(self, name: str) -> bool:
        """As a tile of a release is, which did not record what it wrote."""
        is_unproven = standing_of(self._folder.laz(name), trust_time=True).state in (
            State.UNPROVEN,
            State.FOREIGN,
        )
        has_rasters = len(self._folder.users_rasters(name)) == len(RASTERS)
        return is_unproven and has_rasters and name not in self._drafts

    @contextlib.contextmanager
    def _attempting(self, name: str) -> Iterator[None]:
        laz = self._folder.laz(name)
        try:
            yield
        except (KPConvError, OSError) as error:
            _log.warning("%s", error)
            self.failures[laz] = str(error)
            self._folder.note_outcome(name, laz, str(error))

    def _take_stock(
        self, name: str, noted: dict[str, Facts], grid: Grid | None, is_own: bool
    ) -> list[Tile]:
        """The tile as it is now; as it was, if its LAZ is damaged; or nothing."""
        folder = self._folder
        laz, facts = folder.laz(name), noted.get(name)
        folder.forget_failure(name, laz)
        with self._attempting(name):
            source, edits = self._drafts.get(name) or (laz, folder.edits_taken(name, facts))
            tile = Tile(name, facts or self._first_facts(laz, grid, noted), source, content_of(laz))
            side = grid.pixels(tile.facts.scales[0]).side if grid else tile.facts.side
            if grid and side != tile.facts.side:
                new = {"resolution": grid.resolution, "is_proposed": grid.is_proposed, "side": side}
                tile.facts = tile.facts.but(**new, laz=None, box=None, sums={})
            if tile.sha256 != tile.facts.laz or source != laz:
                self._read_again(tile, noted)
                tile.facts, tile.is_changed = tile.facts.but(edits=edits), True
                if not is_own and self._is_all_the_users(name):  # It need not be read next time.
                    self._write_facts(tile, tile.facts.but(laz=tile.sha256))
            return [tile]
        return [Tile(name, facts, laz, facts.laz)] if facts and facts.laz else []

    def _first_facts(self, laz: Path, grid: Grid | None, noted: dict[str, Facts]) -> Facts:
        head = read_extent(laz, (), trust_header=True)[0]
        standing = [facts.resolution for facts in noted.values()]
        grid = grid or choose_grid(None, self._layout, standing)
        scales = map_scales(head, self._reading)
        return Facts(
            resolution=grid.resolution,
            is_proposed=grid.is_proposed,
            side=grid.pixels(scales[0]).side,
            crs=crs_for(head, self._reading),
            scales=scales,
        )

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(list(map(self._folder.laz, self._folder.names())), self._reading)

    def _read_again(self, tile: Tile, noted: dict[str, Facts]) -> None:
        """Put a tile's points into pixels, and note what has changed."""
        facts, counts, classes = tile.facts, Counter[int](), dict[str, list[int]]()
        laz, sums = self._folder.laz(tile.name), self._folder.sums(tile.name)

        def parts() -> Iterator[np.ndarray]:
            for cloud in read_chunks(tile.source, needed=["classification", "withheld"]):
                points = as_classified(cloud)
                counts.update(dict(enumerate(np.bincount(points["code"]).tolist())))
                classes.update(cloud.predicted_classes)
                yield points

        pixels, before = pixels_for(facts), pixels_for(facts)
        box = gather(parts(), pixels, read_extent(tile.source, (), trust_header=True)[2])
        if not pixels.blocks:
            raise DataError(f"{laz} has no points other than noise. Restore it, or remove it.")
        if (old := noted.get(tile.name)) and (
            (box[1] < old.bounds[0]) | (box[0] > old.bounds[1])
        ).any():
            raise DataError(
                f"{laz} no longer lies where it was delivered. Restore it; or, if it has been "
                "reprojected, deliver it to another folder with --keep all."
            )
        changes = {"counts": +counts, "density": counts.total() / pixels.area()}
        if facts.box is None or not np.array_equal(box, facts.box):
            changes |= {"box": box.tolist(), "window": window_of(box, self._layout.boxes, pixels)}
            changes |= {"marks": {}, "blunders": []}
        with contextlib.suppress(LostSumsError):
            load_sums(sums, facts.sums, set(map(key_of, facts.sums)), before)
            changes["doubts"] = still_open(facts.doubts, before, pixels)
        names = names_in(classes) | facts.names
        tile.facts = facts.but(**changes, names=names, sums=save_sums(sums, pixels))

    def _bring_up_to_date(self, tile: Tile, survey: Survey) -> None:
        scene = survey.scene
        facts, parts = tile.facts, scene.parts(tile.facts)
        is_whole = all(map(Path.exists, self._folder.rasters(tile.name)))
        if is_whole and not tile.is_changed and len(parts) == len(facts.marks):
            doubted = [p for p in parts if not scene.has_same_sums(p, facts)]
            if not doubted:
                return
            survey.load(piece_of(part.key) for part in doubted)
            if (confirmed := scene.confirm(doubted, facts)) is not None:
                self._write_facts(tile, confirmed)
                return
        survey.load(piece_of(part.key) for part in parts)
        self._remake(tile, scene)

    def _remake(self, tile: Tile, scene: Scene) -> None:
        laz, users = self._folder.laz(tile.name), self._folder.users_rasters(tile.name)
        for file in self._folder.files(tile.name):
            remove_remains(file)
        contents, facts = render_rasters(scene, tile.facts)
        with decoding_once({tile.source}, facts.points):
            self._renew_heights(tile, scene)
        for raster, content in zip(self._folder.rasters(tile.name), contents, strict=True):
            if raster in users:
                _log.warning(
                    "%s may hold edits, so it does not follow the classes. To have it made again, "
                    "move it away.",
                    raster,
                )
            elif not raster.exists() or content_of(raster) != hashlib.sha256(content).hexdigest():
                with self._opener(tile)(raster) as stream:
                    stream.write(content)
        self._write_facts(tile, facts.but(laz=content_of(laz)))
        self.remade.add(tile.name)

    def _renew_heights(self, tile: Tile, scene: Scene) -> None:
        """Write the LAZ again, with every other field as it is, unless its heights are right."""
        laz, stored = self._folder.laz(tile.name), GrowingArray()
        are_right = tile.source == laz
        for cloud in read_chunks(tile.source, needed=[HEIGHT]):
            # Beside a supplier's field of that name, ours has another.
            field = next(
                name for name in (f"kp_{HEIGHT}", HEIGHT) if name in {*cloud.fields, HEIGHT}
            )
            stored.append(new := scene.terrain.heights_above(cloud.xyz))
            are_right &= np.array_equal(cloud.fields.get(field, ()), new, equal_nan=True)
        if are_right:
            return
        heights = stored.finish()
        additions = Additions(
            lambda rows: {field: heights[rows]},
            cloud.predicted_classes,
            None,
            lambda old, _: np.asarray(old),
            as_las_1_4=True,
            crs=tile.facts.crs,
            renews=True,
        )
        opener = self._opener(tile)
        if tile.source != laz or standing_of(laz).state is not State.UNCHANGED:
            opener = functools.partial(revise_users_work, sha256=tile.sha256)
        write_with_additions(tile.source, (), laz, additions, opener)

    def _opener(self, tile: Tile) -> Opener:
        """What is remade still comes from the input and the options that the LAZ came from."""
        record = standing_of(self._folder.laz(tile.name), trust_time=True).record
        return functools.partial(write_output, folder=self._folder.path, job=record and record.job)

    def _write_facts(self, tile: Tile, facts: Facts) -> None:
        tile.facts = facts
        self._folder.write_facts(tile.name, facts, self._opener(tile))
