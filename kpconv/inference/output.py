"""What a prediction writes into a user's file."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kpconv.cloud import match_field
from kpconv.data.labels import LAS_NOISE, class_codes, is_among
from kpconv.errors import SettingsError
from kpconv.inference.driver import CodeChanges, Writer
from kpconv.io.additions import Additions
from kpconv.io.formats import check_into, check_output, is_las, read_chunks, write_with_additions
from kpconv.io.ownership import Opener
from kpconv.settings import CellSettings

if TYPE_CHECKING:
    from kpconv.inference.labelling import Labelling, Mosaic

_EXTRAS = ("preds", "confidence", "probabilities")
_UNCLASSIFIED, _NOISE_CLASSES = (0, 1), ("low_noise", "high_noise")
_USUAL_TARGETS = ("classification", "user_data", "point_source_id")


@dataclass(frozen=True)
class Output:
    extra: Sequence[str] = _EXTRAS[:2]
    into: str | None = None
    keep: Sequence[int] | None = None
    margin = 0
    joins_overlaps = False  # They may be two scans of one place, each to be labelled as it was.
    follows_edits = False

    def __post_init__(self) -> None:
        if unknown := [name for name in self.extra if name not in _EXTRAS]:
            raise SettingsError(f"--extra takes {', '.join(_EXTRAS)} or none, not {unknown[0]!r}.")
        if self.into is None and self.keep is not None:
            raise SettingsError("--keep needs --into.")
        if self.into is None and not self.extra:
            raise SettingsError("With --extra none and no --into, nothing would be written.")
        if self.into is not None and self.into.lower() in (*"xyz", *_EXTRAS):
            raise SettingsError(f"--into cannot be {self.into!r}.")

    @property
    def needs_probabilities(self) -> bool:
        return "probabilities" in self.extra

    def takes_up(self, path: Path, out: Path, config: CellSettings) -> bool:
        return False  # Nothing tells which model made it.

    def check(self, path: Path, out: Path, config: CellSettings) -> None:
        """Refuse, before any work, what could not be written."""
        check_output(path, out)
        if self.into is not None:
            _check_spelling(self.into, path, config)
            check_into(path, out, self.into, class_codes(config))
        if is_las(path) and match_field(self.into or "", ["classification"]):
            check_las_codes(self.keep)

    def files(self, out: Path) -> list[Path]:
        return [out]

    def writer(self, mosaic: Mosaic) -> Writer:
        return self.write

    def write(self, labelling: Labelling, path: Path, out: Path, opener: Opener) -> CodeChanges:
        changes: CodeChanges = Counter()
        additions = self._additions(labelling, changes)
        write_with_additions(path, labelling.task.config.columns, out, additions, opener)
        return changes

    def _additions(self, labelling: Labelling, changes: CodeChanges) -> Additions:
        """As the writer asks for `into`, `changes` counts what happens to it."""
        config = labelling.task.config
        classes = config.classes.items()
        covered = {code for name, own in classes if name not in _NOISE_CLASSES for code in own}

        def fields(points: slice) -> dict[str, np.ndarray]:
            added = {}
            if "preds" in self.extra:
                added["preds"] = labelling.codes(points)
            if "confidence" in self.extra:
                added["confidence"] = labelling.confidence(points)
            if "probabilities" in self.extra:
                columns = labelling.probabilities(points).T
                added.update(zip(_probability_names(config), columns, strict=True))
            if self.extra and labelling.results.instances:
                added["instance"] = labelling.instances(points)
            return added

        def merge(old: np.ndarray | None, points: slice) -> np.ndarray:
            if old is None:
                return labelling.codes(points)
            is_kept = kept_codes(old, covered, self.keep) | (labelling.confidence(points) == 0)
            new = np.where(is_kept, old, labelling.codes(points))
            changes.update(count_changes(old, new))
            return new

        return Additions(fields, config.classes, self.into, merge, fractions=["confidence"])


def kept_codes(codes: np.ndarray, covered: Set[int], keep: Sequence[int] | None) -> np.ndarray:
    """Which of a file's own codes stay: those in `keep`, or else those that no class has `covered`.

    The noise that a supplier has found stays too, unless `keep` is empty.
    """
    if keep is None:
        return ~is_among(codes, [*covered, *_UNCLASSIFIED])
    noise = set(LAS_NOISE) - covered if keep else set()
    return is_among(codes, [*keep, *noise])


def check_las_codes(keep: Sequence[int] | None) -> None:
    if wrong := [code for code in keep or () if not 0 <= code <= 255]:
        raise SettingsError(f"--keep has {wrong[0]}, but the codes of LAS run from 0 to 255.")


def _check_spelling(into: str, path: Path, config: CellSettings) -> None:
    """A slip of the hand would add a field that no program looks at."""
    for meant in difflib.get_close_matches(into.lower(), _USUAL_TARGETS, n=1, cutoff=0.85):
        is_on_purpose = meant in into.lower() or match_field(into, [meant])
        if not is_on_purpose and next(read_chunks(path, config.columns)).find(into) is None:
            raise SettingsError(
                f"{path} has no field {into!r}. Give --into {meant}, or for a new field a name "
                "that is less like it."
            )


def count_changes(old: np.ndarray, new: np.ndarray) -> CodeChanges:
    if old.dtype == new.dtype == np.uint8:  # As in LAS. Counting is much faster than sorting.
        counts = np.bincount(old.astype(np.intp) * 256 + new)
        return Counter({divmod(int(pair), 256): int(counts[pair]) for pair in counts.nonzero()[0]})
    pairs, counts = np.unique(np.nan_to_num(old) + 1j * np.nan_to_num(new), return_counts=True)
    return Counter({(int(p.real), int(p.imag)): int(n) for p, n in zip(pairs, counts, strict=True)})


def _probability_names(config: CellSettings) -> list[str]:
    """Plain and short enough for any format; by code if that would make two the same."""
    names = [re.sub(r"\W", "_", name, flags=re.ASCII)[:20] for name in config.classes]
    distinct = len({name.lower() for name in names}) == len(names)
    return [f"prob_{name}" for name in (names if distinct else class_codes(config).tolist())]
