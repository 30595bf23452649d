"""Tiles that lie on one grid and share a terrain, and the marks that tell if one is up to date."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from kpconv.products.blunders import find_blunders
from kpconv.products.facts import Facts
from kpconv.products.kept_results import Caches, has_arrays, save_arrays
from kpconv.products.kept_terrain import KeptTerrain
from kpconv.products.objects import Objects, find_objects
from kpconv.products.pixels import BLOCK, Key, Pixels, is_near_any, overlaps
from kpconv.products.places import Place
from kpconv.products.shores import Shores, find_shores, shore_rim
from kpconv.products.sums import Digests, digest_arrays, key_of, name_of
from kpconv.products.surfaces import (
    RIM,
    Surfaces,
    blocks_around,
    bounds_of,
    for_each_piece,
    piece_of,
)
from kpconv.products.water import find_water
from kpconv.runtime import in_parallel

_MOST_BLUNDERS = 100  # of a tile
_WIDEST_SHADOW = 6  # metres without a point, across which the terrain is searched for blunders


class Part(NamedTuple):
    """What a tile's rasters have of one block."""

    key: Key
    in_block: tuple[slice, slice]
    in_window: tuple[slice, slice]


class Scene:
    """`sums` are those of all its tiles. The caller puts their points into its `pixels`."""

    def __init__(
        self, pixels: Pixels, metres_in_z: float, sums: Iterable[Digests], caches: Caches
    ) -> None:
        self.pixels, self._metres_in_z, self._caches = pixels, metres_in_z, caches
        self.terrain = KeptTerrain(pixels, metres_in_z, caches.terrain)
        self._sums = defaultdict[Key, list[str]](list)
        for digests in sums:
            for name, digest in digests.items():
                self._sums[key_of(name)].append(digest)
        self.sums_mark = functools.cache(self._digest_sums)
        self._blunders = functools.cache(self._find_blunders)

    def pieces(self) -> list[Key]:
        """Those that hold points."""
        return sorted(set(map(piece_of, {*self._sums, *self.pixels.blocks})))

    def find_water(self, has_margins: bool) -> None:
        """Once all the points are in. Those of margins are not among the sums."""
        shores = in_parallel(lambda piece: self.shores(piece, not has_margins), self.pieces())
        self.terrain.waters = find_water(dict(zip(self.pieces(), shores, strict=True)), self.pixels)

    def shores_mark(self, piece: Key) -> str:
        return self._digest(piece, blocks_around(piece, shore_rim(self.pixels)), [])

    def shores(self, piece: Key, keep: bool = True) -> Shores:
        shores = find_shores(self.pixels, piece, self._metres_in_z)
        if keep:
            save_arrays(self._caches.shores, self.shores_mark(piece), shores)
        return shores

    def keep_objects(self, keys: Iterable[Key]) -> None:
        """Find those of the pieces that have those blocks, while their pixels are at hand."""

        def keep(piece: Key) -> None:
            if not has_arrays(self._caches.objects, self.terrain.mark(piece)):
                self.objects(piece)

        for_each_piece(keep, keys)

    def objects(self, piece: Key) -> Objects:
        found = find_objects(self.terrain, piece)
        save_arrays(self._caches.objects, self.terrain.mark(piece), found.arrays())
        return found

    def parts(self, facts: Facts) -> list[Part]:
        """Those that have any point near them, or any water."""
        found = map(Part._make, overlaps(*np.array(facts.window)))
        return [
            part
            for part in found
            if is_near_any(part.key, self._sums)
            or is_near_any(part.key, self.pixels.blocks)
            or self.terrain.has_water(part.key)
        ]

    def surfaces(self, part: Part) -> Surfaces:
        return Surfaces(*(values[part.in_block] for values in self.terrain.surfaces(part.key)))

    def marks(self, part: Part) -> list[str]:
        """Three digests. While any of them stays as it was, the part need not be made again.

        Each takes longer to find than the one before, and changes less often.
        """
        return [*self._marks_of(piece_of(part.key)), self._results_mark(part)]

    def has_same_sums(self, part: Part, facts: Facts) -> bool:
        """The first mark, which needs no pixels."""
        return self.sums_mark(piece_of(part.key)) in _stored_marks(part, facts)

    def confirm(self, parts: list[Part], facts: Facts) -> Facts | None:
        """A tile's facts with new marks, or None if any of those parts has to be made again."""
        moved = self._with_new_inputs(parts, facts)
        self.terrain.prepare(part.key for part in moved)
        if any(self._results_mark(part) not in _stored_marks(part, facts) for part in moved):
            return None
        self.keep_objects(part.key for part in moved)
        marks = {
            name_of(part.key): [*self._marks_of(piece_of(part.key)), _stored_marks(part, facts)[-1]]
            for part in parts
        }
        return facts.but(marks=facts.marks | marks, blunders=self.blunders(parts, facts))

    def _with_new_inputs(self, parts: list[Part], facts: Facts) -> list[Part]:
        for_each_piece(self.terrain.mark, (part.key for part in parts))
        return [
            p for p in parts if self.terrain.mark(piece_of(p.key)) not in _stored_marks(p, facts)
        ]

    def _marks_of(self, piece: Key) -> list[str]:
        return [self.sums_mark(piece), self.terrain.mark(piece)]

    def _digest_sums(self, piece: Key) -> str:
        waters = self.terrain.waters.describe(*bounds_of(piece, RIM))
        return self._digest(piece, self.terrain.blocks_in_reach(piece), waters)

    def _digest(self, piece: Key, keys: list[Key], words: list[str]) -> str:
        """Of the sums in those blocks. Scenes share their caches, so the units count too."""
        sums = sorted(itertools.chain(*(self._sums.get(key, ()) for key in keys)))
        text = f"{name_of(piece)} {self.pixels.metres} {self._metres_in_z} {sums} {words}"
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    def _results_mark(self, part: Part) -> str:
        # A point at the edge takes its height from the next pixel too.
        with_border = tuple(slice(axis.start, axis.stop + 2) for axis in part.in_block)
        return digest_arrays([self.terrain.block(part.key)[with_border], *self.surfaces(part)])

    def blunders(self, parts: list[Part], facts: Facts) -> list[Place]:
        """A tile's, found anew where the terrain of those parts is not as its facts have it."""
        pieces = {piece_of(part.key) for part in self._with_new_inputs(parts, facts)}
        places = [place for place in facts.blunders if self._piece_under(place) not in pieces]
        places += itertools.chain(*in_parallel(self._blunders, pieces))
        low, high = facts.bounds
        own = [p for p in places if low[0] <= p.x < high[0] and low[1] <= p.y < high[1]]
        return sorted(own, key=lambda place: (-place.cost, place.x, place.y))[:_MOST_BLUNDERS]

    def _piece_under(self, place: Place) -> Key:
        i, j = self.pixels.places(np.array([place.x, place.y])) // BLOCK
        return piece_of((int(i), int(j)))

    def _find_blunders(self, piece: Key) -> list[Place]:
        pixels, (low, high) = self.pixels, bounds_of(piece, RIM)
        # Beyond the survey's edge the terrain is only carried on level.
        shadow = max(round(_WIDEST_SHADOW / pixels.metres), 2) | 1
        is_surveyed = ndimage.maximum_filter(pixels.window("top", low, high) > 0, shadow)
        is_surveyed = ndimage.minimum_filter(is_surveyed, shadow)
        z = np.where(is_surveyed, self.terrain.piece(piece) * self._metres_in_z, np.nan)
        places, is_measured = [], np.isfinite(pixels.ground(low, high)[2])
        for blunder in find_blunders(z, is_measured, pixels.metres):
            kind = "bump" if blunder.height > 0 else "pit"
            height, area = abs(blunder.height), max(blunder.area, 1)
            words = f"A {kind} of {height:.1f} m in the terrain, over about {area:,.0f} m²."
            x, y = ((low + blunder.middle) * pixels.side).tolist()
            box = tuple(((low + blunder.box) * pixels.side).ravel().round(2).tolist())
            places.append(Place(kind, float(f"{blunder.cost:.3g}"), words, x, y, box))
        return [place for place in places if self._piece_under(place) == piece]


def _stored_marks(part: Part, facts: Facts) -> list[str]:
    return facts.marks.get(name_of(part.key), [])
