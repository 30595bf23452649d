"""Corrections that a program has saved as `laz/NAME.las`, beside the delivered `laz/NAME.laz`.

The tile takes each such file once, as if it had been saved over the LAZ. The file itself stays.
"""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from kpconv.errors import DataError, KPConvError
from kpconv.io.files import write_atomically
from kpconv.io.formats import read_chunks, read_extent
from kpconv.io.ownership import State, content_of, digest_of, standing_of
from kpconv.products.drafts import Draft
from kpconv.products.folder import DeliveryFolder
from kpconv.products.points import as_classified

_log = logging.getLogger(__name__)

_SEEN = "copies"  # the digests of those that a tile has taken, and of the LAZ that each gave


class SavedCopies:
    """Of the tiles with those `names`: a draft for each that has a new one, or why it fails."""

    def __init__(self, folder: DeliveryFolder, names: Iterable[str]) -> None:
        self._folder, self._digests = folder, dict[str, str]()
        self.drafts, self.failures = dict[str, Draft](), dict[Path, str]()
        for name in names:
            spellings = (folder.laz(name).with_suffix(suffix) for suffix in (".las", ".LAS"))
            if copy := next(filter(Path.is_file, spellings), None):
                try:
                    self._consider(name, copy)
                    folder.forget_failure(name, copy)
                except (KPConvError, OSError) as error:
                    self.failures[copy] = str(error)
                    folder.note_outcome(name, copy, str(error))

    def note_taken(self, remade: Collection[str]) -> None:
        for name in self.drafts.keys() & remade:
            self._note(name, self._digests[name], content_of(self._folder.laz(name)))

    def _note(self, name: str, *digests: str) -> None:
        self._folder.remember(name, _SEEN, [*self._folder.recall(name, _SEEN), *digests])

    def _consider(self, name: str, copy: Path) -> None:
        folder, digest = self._folder, digest_of(copy)
        laz, facts, seen = folder.laz(name), folder.facts(name), folder.recall(name, _SEEN)
        if digest in seen:
            return
        counts = [read_extent(file, (), trust_header=True)[2] for file in (copy, laz)]
        if counts[0] != counts[1]:
            raise DataError(
                f"{copy} has {counts[0]:,} points, and {laz.name} beside it {counts[1]:,}. If it "
                "is to replace that tile, save it under that name; if not, move it away."
            )
        if _has_same_classes(copy, laz):
            self._note(name, digest)
            return
        if standing_of(laz).state is not State.UNCHANGED and content_of(laz) not in seen:
            if facts and facts.laz and facts.laz != content_of(laz):
                raise DataError(
                    f"{copy} and {laz.name} beside it have both changed, and their classes differ. "
                    f"Move the LAS away; or, if it is the right one, save it as {laz.name}."
                )
            _keep_a_copy(laz)
        _log.info("%s takes the corrections in %s.", laz, copy.name)
        self.drafts[name], self._digests[name] = (
            Draft(copy, folder.edits_taken(name, facts)),
            digest,
        )


def _has_same_classes(first: Path, second: Path) -> bool:
    """As a mere export has."""
    chunks = (read_chunks(file, needed=["classification", "withheld"]) for file in (first, second))
    return all(
        np.array_equal(as_classified(one), as_classified(other))
        for one, other in zip(*chunks, strict=False)
    )


def _keep_a_copy(laz: Path) -> None:
    """Its own corrections may be missing from the file that replaces it."""
    names = (laz.with_name(f"{laz.name}.earlier-{n}") for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    with laz.open("rb") as content, write_atomically(aside) as stream:
        shutil.copyfileobj(content, stream)
    _log.warning("%s holds earlier corrections, so it is kept as %s.", laz, aside.name)
