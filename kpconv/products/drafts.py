"""`deliver --edits`: corrected copies of the delivered tiles that the viewer's strokes reach."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kpconv.config import Config
from kpconv.data.edits import Edits, edits_fit
from kpconv.errors import DataError
from kpconv.io.formats import read_chunks
from kpconv.io.ownership import digest_of
from kpconv.products.corrections import apply_edits
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder

_log = logging.getLogger(__name__)


class Draft(NamedTuple):
    """A corrected copy of a tile, which is to replace its LAZ."""

    path: Path
    edits: list[str]  # the digests of all the files of edits that are in it


def draft_edits(
    rounds: Mapping[Path, Edits], folder: DeliveryFolder, scratch: Path
) -> tuple[dict[str, Draft], Counter[tuple[int, int]]]:
    """A draft for each tile that changes, and the points by their old code and their new one.

    A tile takes a file of edits only once, so that it cannot undo a later correction.
    """
    drafts, changes = dict[str, Draft](), Counter[tuple[int, int]]()
    tiles = folder.tiles() if rounds else {}
    tiles = {name: tiles[name] for name in sorted(tiles.keys() - folder.repeats(tiles).keys())}
    for turn, (path, edits) in enumerate(rounds.items()):
        digest, is_used = digest_of(path), False
        for number, (name, facts) in enumerate(tiles.items()):
            laz = folder.laz(name)
            source, taken = drafts.get(name) or Draft(laz, folder.edits_taken(name, facts))
            if digest in taken:
                _log.info("%s has the edits of %s already.", laz, path)
                is_used = True
            elif _reaches(edits, source, facts):
                # Not compressed, since it is written again with its heights.
                drafts[name] = Draft(scratch / f"{turn}_{number}.las", [*taken, digest])
                changes += apply_edits(path, source, drafts[name].path, Config())
                is_used = True
        if not is_used:
            raise DataError(
                f"{path} was made for {edits.file}, and fits no tile in {folder.path / 'laz'} as "
                "it is now. View the delivered tiles, and save the edits from that page."
            )
    return drafts, changes


def _reaches(edits: Edits, tile: Path, facts: Facts) -> bool:
    """A tile is read only if its facts leave that open."""
    if edits.format_version == 1:  # Such edits fit only the very file that was viewed.
        is_likely = edits.fingerprint.startswith(f"{facts.points}-")
    else:
        corners = np.pad(facts.bounds, [(0, 0), (0, 1)])
        is_likely = any(stroke.may_reach(corners) for stroke in edits.strokes)
    return is_likely and edits_fit(edits, read_chunks(tile))
