"""`kpconv apply`: writes a file again with the viewer's corrections, on every point."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from kpconv.config import Config
from kpconv.data.disk import GrowingArray
from kpconv.data.edits import codes_in, fingerprint_of, read_edits
from kpconv.errors import DataError
from kpconv.inference.output import CodeChanges, count_changes
from kpconv.io.additions import Additions
from kpconv.io.formats import check_into, check_output, read_chunks, write_with_additions


def apply_edits(edits_path: Path, path: Path, out: Path, config: Config) -> CodeChanges:
    """Returns the points that changed, by their old code and their new one."""
    edits = read_edits(edits_path)
    if path.exists() and out.exists() and path.samefile(out):
        raise DataError(f"{out} is the input. Choose another name for the output.")
    check_output(out)
    if fingerprint_of(read_chunks(path, config.columns)).of(edits.field) != edits.fingerprint:
        raise DataError(
            f"{edits_path} was made for {edits.file}, and {path} has other points or other labels. "
            "Name the very file that was viewed."
        )

    columns, changes = defaultdict[str, GrowingArray](GrowingArray), CodeChanges()
    firsts = np.array([codes[0] for codes in edits.all_classes.values()] or [0])
    is_byte = firsts.min() >= 0 and firsts.max() <= 255
    for cloud in read_chunks(path, config.columns):
        old, new = codes_in(cloud, edits.field), edits.replay(cloud)[0]
        changes += count_changes(old[new != old], new[new != old])
        columns[""].append(np.where(new != old, new, np.nan))
        for name in cloud.predicted_fields:
            columns[name].append(cloud.fields[name])
    stored = {name: column.finish() for name, column in columns.items()}

    def corrected(old: np.ndarray | None, rows: slice) -> np.ndarray:
        codes = stored[""][rows]
        old = np.full(len(codes), -1, np.int32) if old is None else old
        return np.where(np.isnan(codes), old, codes).astype(old.dtype if is_byte else np.int32)

    def ours(rows: slice) -> dict[str, np.ndarray]:
        fields = {name: stored[name][rows] for name in cloud.predicted_fields}
        return {n: corrected(v, rows) if n == edits.field else v for n, v in fields.items()}

    # The field that took a prediction's classes follows them.
    is_prediction = edits.field in cloud.predicted_fields
    followers = [name for name in cloud._overwritten if name not in cloud.predicted_fields]
    into = next(iter(followers), None) if is_prediction else edits.field
    if into is not None:
        check_into(path, out, into, firsts)
    additions = Additions(ours, edits.all_classes, into, corrected, by_hand=True)
    write_with_additions(path, config.columns, out, additions)
    return changes
