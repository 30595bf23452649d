"""`kpconv apply`: writes a file again with the viewer's corrections, on every point."""

import logging
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.edits import Edits, codes_in, fingerprint_of, read_edits
from kpconv.data.labels import usable_points
from kpconv.errors import DataError
from kpconv.inference.driver import CodeChanges
from kpconv.inference.output import count_changes
from kpconv.io.additions import Additions
from kpconv.io.disk import GrowingArray
from kpconv.io.formats import check_into, check_output, read_chunks, write_with_additions
from kpconv.io.ownership import write_users_work
from kpconv.settings import CellSettings, ClassScheme

_log = logging.getLogger(__name__)


def apply_edits(edits_path: Path, path: Path, out: Path, config: CellSettings) -> CodeChanges:
    """Returns the points that changed, by their old code and their new one."""
    edits = read_edits(edits_path)
    check_output(path, out)
    if fingerprint_of(read_chunks(path, config.columns)).of(edits.field) != edits.fingerprint:
        raise DataError(
            f"{edits_path} was made for {edits.file}, and {path} has other points or other labels. "
            "Name the very file that was viewed."
        )

    # The field that took a prediction's classes follows them.
    first = next(read_chunks(path, config.columns))
    ours, is_prediction = first.predicted_fields, edits.field in first.predicted_fields
    followers = [name for name in first._overwritten if name not in ours]
    into = next(iter(followers), None) if is_prediction else edits.field
    firsts = np.array([codes[0] for codes in edits.all_classes.values()] or [0])
    if into is not None:
        check_into(path, out, into, firsts)

    columns = {name: GrowingArray() for name in ours}
    new_codes, changes, kept = GrowingArray(), CodeChanges(), 0
    for cloud in read_chunks(path, config.columns):
        old, new = codes_in(cloud, edits.field), edits.replay(cloud)[0]
        is_changed = new != old
        is_kept = is_changed & _kept_points(cloud, into, old, edits)
        counted = is_changed & ~is_kept
        changes += count_changes(old[counted], new[counted])
        kept += int(is_kept.sum())
        new_codes.append(np.where(counted, new, np.nan))
        for name, column in columns.items():
            column.append(new if name == edits.field else cloud.fields[name])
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
            values[edits.field] = fitting(values[edits.field], first.fields[edits.field])
        return values

    additions = Additions(fields, edits.all_classes, into, corrected, by_hand=True)
    write_with_additions(path, config.columns, out, additions, write_users_work)
    return changes


def _kept_points(cloud: Cloud, into: str | None, shown: np.ndarray, edits: Edits) -> np.ndarray:
    """The points whose code in `into` the viewer did not show, so that no stroke meant it."""
    if into not in cloud.fields:
        return np.zeros(len(cloud), bool)
    is_usable = usable_points(cloud, ClassScheme(classes=edits.all_classes))
    return ~is_usable | (codes_in(cloud, into) != shown)
