"""Delivered tiles that share a terrain, seen through their stored pixels and without their points.

Only what an edit has outdated is loaded, and never much at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.crs import horizontal_system
from kpconv.inference.mosaics import stand_alone
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.kept_results import load_arrays, remove_unused
from kpconv.products.levels import Waters
from kpconv.products.objects import Objects
from kpconv.products.pixels import Key, Pixels
from kpconv.products.scene import Scene
from kpconv.products.shores import Shores
from kpconv.products.sums import LostSumsError, key_of, load_sums
from kpconv.products.surfaces import piece_of
from kpconv.products.water import find_water
from kpconv.runtime import in_parallel

_MOST_BLOCKS_AT_ONCE = 1000  # It bounds the memory, when all of a large survey is remade.
_PIECES_AT_ONCE = 16


@dataclass
class Tile:
    name: str
    facts: Facts
    source: Path  # that has its classes: its LAZ, or a corrected copy that is to replace it
    sha256: str  # of its LAZ
    is_changed: bool = False  # whether its own products are out of date for certain


class Survey:
    """`read_again` puts a tile's points into pixels, if those that were stored are lost."""

    def __init__(
        self, tiles: list[Tile], folder: DeliveryFolder, read_again: Callable[[Tile], None]
    ) -> None:
        self.tiles, self._folder, self._read_again = tiles, folder, read_again
        self.scene = self._empty_scene(Waters([]))
        self.pieces = self.scene.pieces()
        self.scene.terrain.waters = find_water(self._shores(), self.scene.pixels)

    def _empty_scene(self, waters: Waters) -> Scene:
        facts, sums = self.tiles[0].facts, [tile.facts.sums for tile in self.tiles]
        scene = Scene(pixels_for(facts), facts.scales[1], sums, self._folder.caches)
        scene.terrain.waters = waters
        return scene

    def make_room(self, most_blocks: int = _MOST_BLOCKS_AT_ONCE) -> None:
        """Begin a new `scene`, if this one has grown large."""
        if len(self.scene.pixels.blocks) > most_blocks:
            self.scene = self._empty_scene(self.scene.terrain.waters)

    def load(self, pieces: Iterable[Key]) -> None:
        """Put into the scene the pixels that those pieces are made from."""
        pixels, terrain = self.scene.pixels, self.scene.terrain
        keys = {key for piece in set(pieces) for key in terrain.blocks_in_reach(piece)}
        keys -= pixels.blocks.keys()

        def load(tile: Tile) -> None:
            path = self._folder.sums(tile.name)
            try:
                load_sums(path, tile.facts.sums, keys, pixels)
            except LostSumsError:
                self._read_again(tile)
                load_sums(path, tile.facts.sums, keys, pixels)

        near = [tile for tile in self.tiles if not keys.isdisjoint(map(key_of, tile.facts.sums))]
        list(in_parallel(load, near))

    def _shores(self) -> dict[Key, Shores]:
        shores, missing = {}, []
        for piece in self.pieces:
            if kept := load_arrays(self._folder.caches.shores, self.scene.shores_mark(piece)):
                shores[piece] = Shores(*kept)
            else:
                missing.append(piece)
        for first in range(0, len(missing), _PIECES_AT_ONCE):
            self.make_room()
            self.load(some := missing[first : first + _PIECES_AT_ONCE])
            shores.update(zip(some, in_parallel(self.scene.shores, some), strict=True))
        return shores

    def object_marks(self) -> dict[Key, str]:
        """For each piece, a digest of what its objects are made from. Most are in the facts."""
        marks = {}
        for tile in self.tiles:
            for name, (sums_mark, inputs_mark, _) in tile.facts.marks.items():
                if sums_mark == self.scene.sums_mark(piece := piece_of(key_of(name))):
                    marks[piece] = inputs_mark
        return {p: marks.get(p) or self._scene_with(p).terrain.mark(p) for p in self.pieces}

    def objects(self, piece: Key, mark: str) -> Objects:
        kept = load_arrays(self._folder.caches.objects, mark)
        return Objects.of_arrays(kept) if kept else self._scene_with(piece).objects(piece)

    def _scene_with(self, piece: Key) -> Scene:
        self.make_room()
        self.load([piece])
        return self.scene


def remove_unused_caches(folder: DeliveryFolder, surveys: Sequence[Survey]) -> None:
    marks = [own for facts in folder.tiles().values() for own in facts.marks.values()]
    used = set(itertools.chain(*marks))
    used |= {survey.scene.shores_mark(piece) for survey in surveys for piece in survey.pieces}
    for cache in folder.caches:
        remove_unused(cache, used)


def pixels_for(facts: Facts) -> Pixels:
    return Pixels(facts.side, facts.side * facts.scales[0])


def by_scene(tiles: list[Tile]) -> Iterator[list[Tile]]:
    """The tiles that share a terrain, by the rules that make mosaics of the inputs."""
    by_grid = defaultdict(list)
    for tile in tiles:
        by_grid[horizontal_system(tile.facts.crs), tile.facts.scales, tile.facts.side].append(tile)
    for (_, scales, _), alike in by_grid.items():
        boxes = np.array([tile.facts.box for tile in alike]) * scales[0]
        pairs = list(zip(alike, stand_alone(boxes, alike[0].facts.crs), strict=True))
        yield from ([tile] for tile, is_alone in pairs if is_alone)
        if joined := [tile for tile, is_alone in pairs if not is_alone]:
            yield joined
