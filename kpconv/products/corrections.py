"""`kpconv apply`: writes a file again with the viewer's corrections, on every point."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.edits import Edits, codes_in, edits_fit, join_classes, read_edits
from kpconv.data.labels import LAS_NOISE, usable_points
from kpconv.errors import DataError
from kpconv.inference.driver import CodeChanges
from kpconv.inference.output import count_changes
from kpconv.io.additions import Additions
from kpconv.io.disk import GrowingArray
from kpconv.io.formats import check_into, check_output, read_chunks, write_with_additions
from kpconv.io.ownership import write_users_work
from kpconv.settings import CellSettings, ClassScheme

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Corrections(Additions):
    revived: np.ndarray  # a mask of the points that are no longer noise, and so not withheld

    def changes(
        self, own: Mapping[str, np.ndarray], names: dict[str, str], points: slice
    ) -> dict[str, np.ndarray]:
        changed = super().changes(own, names, points)
        if "withheld" in own and self.revived[points].any():
            changed["withheld"] = np.where(self.revived[points], 0, own["withheld"])
        return changed


def apply_edits(edits_path: Path, path: Path, out: Path, config: CellSettings) -> CodeChanges:
    """Returns the points that changed, by their old code and their new one."""
    edits = read_edits(edits_path)
    check_output(path, out)
    if not edits_fit(edits, read_chunks(path, config.columns)):
        raise DataError(f"{edits_path} was made for {edits.file}, and {_misfit(edits, path)}")
    return write_corrected(edits, path, out, config)


def write_corrected(
    edits: Edits, path: Path, out: Path, config: CellSettings, later: Sequence[Edits] = ()
) -> CodeChanges:
    """The points of the `later` edits, which the file has already, stay as they are."""
    # The field that took a prediction's classes follows them.
    first = next(read_chunks(path, config.columns))
    field, classes, ours = edits.field_in(first), edits.classes_in(first), first.predicted_fields
    is_prediction = field in ours
    followers = [name for name in first._overwritten if name not in ours]
    into = next(iter(followers), None) if is_prediction else field
    firsts = np.array([classes[stroke.target][0] for stroke in edits.strokes] or [0])
    if into is not None:
        _check_room(path, out, into, firsts)

    columns = {name: GrowingArray() for name in ours}
    new_codes, revived, changes, kept = GrowingArray(), GrowingArray(), CodeChanges(), 0
    for cloud in read_chunks(path, config.columns):
        old, new = codes_in(cloud, field), edits.replay(cloud)[0]
        for rows in (rows for other in later for rows in other.rows_taken(cloud)):
            new[rows] = old[rows]
        is_changed = new != old
        # Only a stroke that named a class of noise changes it, and such points count again.
        is_revived = is_changed & np.isin(old, LAS_NOISE) & ~np.isin(new, LAS_NOISE)
        is_revived &= cloud.las_codes and field == "classification" and edits.format_version > 1
        is_kept = is_changed & ~is_revived & _kept_points(cloud, into, old, edits)
        revived.append(is_revived)
        counted = is_changed & ~is_kept
        changes += count_changes(old[counted], new[counted])
        kept += int(is_kept.sum())
        new_codes.append(np.where(counted, new, np.nan))
        for name, column in columns.items():
            values = new if name == field else cloud.fields[name]
            # An instance is of one class, so a point that changes its class leaves it.
            column.append(values * ~is_changed if name.endswith("instance") else values)
    if kept:
        _log.info("%s", f"{kept:,} kept, noise or withheld points keep their {into}.")
    stored, codes = {name: c.finish() for name, c in columns.items()}, new_codes.finish()

    def fitting(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        is_byte = firsts.min() >= 0 and firsts.max() <= 255
        return values.astype(like.dtype if is_byte else np.int32)

    def corrected(old: np.ndarray | None, rows: slice) -> np.ndarray:
        old = np.full(len(codes[rows]), -1, np.int32) if old is None else old
        return fitting(np.where(np.isnan(codes[rows]), old, codes[rows]), old)

    def fields(rows: slice) -> dict[str, np.ndarray]:
        values = {name: stored[name][rows] for name in ours}
        if is_prediction:
            values[field] = fitting(values[field], first.fields[field])
        return values

    named = join_classes([first.predicted_classes, edits.all_classes])
    additions = _Corrections(fields, named, into, corrected, by_hand=True, revived=revived.finish())
    write_with_additions(path, config.columns, out, additions, write_users_work)
    return changes


def _misfit(edits: Edits, path: Path) -> str:
    if edits.format_version > 1:
        return f"{path} has none of the points that its strokes took. Name a file that has them."
    return (
        f"{path} has other points or other labels. Edits of format 1 fit only the very file that "
        "was viewed: name that one, or open them in its page and save them again."
    )


def _check_room(path: Path, out: Path, field: str, codes: np.ndarray) -> None:
    try:
        check_into(path, out, field, codes)
    except DataError:  # Its advice is for `predict`.
        listed = ", ".join(map(str, np.unique(codes)))
        raise DataError(
            f"The corrected codes ({listed}) cannot be written to {field!r} in a copy of {path}: "
            "the field is too small for them, or is not one of LAS's own. Write a PLY file, "
            f"which holds any: --out {out.with_suffix('.ply')}"
        ) from None


def _kept_points(cloud: Cloud, into: str | None, shown: np.ndarray, edits: Edits) -> np.ndarray:
    """The points whose code in `into` the viewer did not show, so that no stroke meant it."""
    if into not in cloud.fields:
        return np.zeros(len(cloud), bool)
    is_usable = usable_points(cloud, ClassScheme(classes=edits.all_classes))
    return ~is_usable | (codes_in(cloud, into) != shown)
