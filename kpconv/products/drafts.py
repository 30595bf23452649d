"""`deliver --edits`: corrected copies of the delivered tiles that the viewer's strokes reach."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.config import Config
from kpconv.data.edits import Edits, edits_fit
from kpconv.errors import DataError
from kpconv.io.formats import read_chunks
from kpconv.io.ownership import digest_of
from kpconv.products.codes import is_standard
from kpconv.products.corrections import write_corrected
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.legend import Legend

_log = logging.getLogger(__name__)


class Draft(NamedTuple):
    """A corrected copy of a tile, which is to replace its LAZ."""

    path: Path
    edits: list[str]  # the digests of all the strokes that are in it


class _Round(NamedTuple):
    """A file of edits, or some successive strokes of it."""

    path: Path
    edits: Edits
    digests: list[str]  # one for each stroke
    whole: str  # the file's digest, which is all that a tile's notes may have of its strokes

    def part(self, places: list[int]) -> "_Round":
        edits = self.edits.model_copy(update={"strokes": [self.edits.strokes[n] for n in places]})
        return self._replace(edits=edits, digests=[self.digests[n] for n in places])


def draft_edits(
    files: Mapping[Path, Edits], folder: DeliveryFolder, scratch: Path, saved: Mapping[str, Draft]
) -> tuple[dict[str, Draft], Counter[tuple[int, int]]]:
    """A draft for each tile that changes, and the points by their old code and their new one.

    A tile takes a stroke only once, so that it cannot undo a later correction. The strokes
    go on top of the drafts that a user has `saved`.
    """
    drafts, changes, used = dict(saved), Counter[tuple[int, int]](), set[str]()
    if not files:
        return drafts, changes
    legend = Legend(folder)
    rounds = [
        _Round(path, legend.recode_edits(edits), _digests(edits), digest_of(path))
        for path, edits in files.items()
    ]
    noted, held = folder.tiles(), folder.names()
    for number, name in enumerate(sorted(set(held) - folder.repeats(held).keys())):
        laz, facts = folder.laz(name), noted.get(name)
        draft = saved.get(name) or Draft(laz, folder.edits_taken(name, facts))
        taken = set(draft.edits).union(*(r.digests for r in rounds if r.whole in draft.edits))
        parts = list(_parts(rounds, taken))
        for turn, (part, is_taken) in enumerate(parts):
            if is_taken:
                _log.info("%s has the edits of %s already, or some of them.", laz, part.path)
                used.update(part.digests)
            elif _reaches(part.edits, draft.path, facts):
                # Not compressed, since it is written again with its heights.
                copy = scratch / f"{turn}_{number}.las"
                later = [other.edits for other, is_in in parts[turn + 1 :] if is_in]
                changes += write_corrected(part.edits, draft.path, copy, Config(), later)
                drafts[name] = draft = Draft(copy, sorted({*draft.edits, *taken, *part.digests}))
                used.update(part.digests)
    for path, edits, digests, _ in rounds:
        if used.isdisjoint(digests):
            raise DataError(
                f"{path} was made for {edits.file}, and fits no tile in {folder.path / 'laz'} as "
                "it is now. View the delivered tiles, and save the edits from that page."
            )
    return drafts, changes


def _digests(edits: Edits) -> list[str]:
    """Of what stays the same when another page opens the strokes and saves them again."""
    digests, counts = [], Counter[bytes]()
    for stroke in edits.strokes:
        code = edits.all_classes[stroke.target][0]  # Pages differ in their names for LAS's codes.
        shape = stroke.outline and (stroke.outline.eye, stroke.outline.path, stroke.outline.radius)
        said = code if is_standard(code) else stroke.target, stroke.viewed, stroke.origin, shape
        content = repr(said).encode() + stroke.taken.astype("<f4").tobytes()
        counts[content] += 1  # A stroke may be made again, to undo one in between.
        digests.append(hashlib.sha256(b"%d %b" % (counts[content], content)).hexdigest()[:20])
    return digests


def _parts(rounds: list[_Round], taken: set[str]) -> Iterator[tuple[_Round, bool]]:
    """Runs of strokes, and whether they are `taken`. One in several files counts in the first."""
    seen = set[str]()
    for each in rounds:
        own = [(place, d in taken) for place, d in enumerate(each.digests) if d not in seen]
        seen.update(each.digests)
        for is_taken, run in itertools.groupby(own, lambda pair: pair[1]):
            yield each.part([place for place, _ in run]), is_taken


def _reaches(edits: Edits, tile: Path, facts: Facts | None) -> bool:
    """A tile is read only if its facts leave that open."""
    if facts is None:
        is_likely = True
    elif edits.format_version == 1:  # Such edits fit only the very file that was viewed.
        is_likely = edits.fingerprint.startswith(f"{facts.points}-")
    else:
        corners = np.pad(facts.bounds, [(0, 0), (0, 1)])
        is_likely = any(stroke.may_reach(corners) for stroke in edits.strokes)
    return is_likely and edits_fit(edits, read_chunks(tile))
