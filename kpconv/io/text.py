"""Text with a point on each line: .txt, .xyz, .csv and .pts."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError
from kpconv.io.additions import Additions
from kpconv.io.columns import NAME_THEM, cloud_from_columns, flat_fields, name_columns
from kpconv.io.text_layout import SPACES, Layout, find_layout, holds_a_table
from kpconv.specs import METRES_IN_UNIT

__all__ = ["copy", "holds_a_table", "read", "write"]

_PTS_COLUMNS = {
    4: ["x", "y", "z", "intensity"],
    7: ["x", "y", "z", "intensity", "red", "green", "blue"],
}
_UNITS = {
    **dict.fromkeys(["m", "metre", "metres", "meter", "meters"], "metre"),
    **dict.fromkeys(["ft", "foot", "feet"], "foot"),
    **dict.fromkeys(
        ["usft", "ftus", "sft", "usfeet", "ussurveyfeet", "ussurveyfoot"], "us_survey_foot"
    ),
    **{"cm": "centimetre", "mm": "millimetre"},
}


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    table = _parse(path, layout := find_layout(path), columns)
    cloud, ours = cloud_from_columns(path, table), _predicted_fields(list(table))
    if _ends_in_sums(cloud.xyz):
        raise DataError(
            f"{path}, line {layout.line_numbers[-1]}: this row holds the sums of the coordinates "
            "above it, and is no point. Save the table without it."
        )
    # Text has no place for a mark, but no real labels agree with a model on every point.
    copies = [
        name
        for name, values in cloud.fields.items()
        if ours and name not in ours and len(cloud) > 100 and np.array_equal(values, table[ours[0]])
    ]
    x, y, z = _stated_units(layout, list(table))
    if across := x or y:
        cloud = replace(cloud, units=(across, y or across, z or across))
    yield replace(cloud, predicted_fields=ours, _overwritten=tuple(copies), _height_unit=z)


def read_cells(path: Path, columns: Sequence[str]) -> dict[str, list[str]]:
    """Each column as it was typed, since a name such as 007 is no number."""
    layout = find_layout(path)
    names = _parse(path, layout, columns)
    return dict(zip(names, _cell_columns(path, layout), strict=True))


def _ends_in_sums(xyz: np.ndarray) -> bool:
    """A spreadsheet's row of totals. In a very short table, or near zero, a point can match too."""
    if len(xyz) < 5 or not np.abs(xyz[-1]).max() > 2 * np.abs(xyz[:-1]).max():
        return False
    return np.allclose(xyz[-1], xyz[:-1].sum(axis=0), rtol=1e-4, atol=0.01)


def _stated_units(layout: Layout, names: list[str]) -> list[float | None]:
    """The metres in a unit of x, y and z, from names such as `Easting (ft)` or a row of units."""
    places = [names.index(match_field(axis, names) or "") for axis in "xyz"]

    def units_in(cells: list[str]) -> list[float | None]:
        words = [re.sub(r"^.*[(\[]|[\W_]", "", cells[place].lower()) for place in places]
        return [METRES_IN_UNIT.get(_UNITS.get(word, "")) for word in words]

    rows = (units_in(row) for row in map(layout.cells, layout.titles) if len(row) > max(places))
    return next(filter(all, rows), units_in(names))


def write(stream: BinaryIO, cloud: Cloud, suffix: str) -> None:
    columns = dict(zip("xyz", cloud.xyz.T, strict=True)) | flat_fields(cloud, text_allowed=True)
    rows = zip(*(values.astype(str) for values in columns.values()), strict=True)
    _write_rows(
        stream, [], list(columns), rows, len(cloud), "," if suffix == ".csv" else SPACES, suffix
    )


def copy(
    source: Path, columns: Sequence[str], stream: BinaryIO, additions: Additions, suffix: str
) -> None:
    """The user's cells are copied as text, so no digit changes."""
    layout = find_layout(source)
    table, everything = _parse(source, layout, columns), slice(0, len(layout.rows))
    cells = dict(zip(table, _cell_columns(source, layout), strict=True))
    has_decimal_commas = layout.separator != "," and any("," in row for row in layout.rows[:100])
    for name in _predicted_fields(list(table)) if additions.replaces_earlier else ():
        del cells[name], table[name]
    names = additions.names_beside(table, str(source))
    for name, values in additions.changes(table, names, everything).items():
        cells[name] = [
            text.replace(".", ",") if has_decimal_commas else text for text in values.astype(str)
        ]
    separator = "," if suffix == ".csv" and layout.separator == SPACES else layout.separator
    rows = zip(*cells.values(), strict=True)
    _write_rows(stream, layout.titles, list(cells), rows, len(layout.rows), separator, suffix)


def _write_rows(
    stream: BinaryIO,
    titles: list[str],
    header: list[str],
    rows: Iterable[Sequence[str]],
    count: int,
    separator: str,
    suffix: str,
) -> None:
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    text.writelines(f"{title}\n" for title in titles)
    # Outside CSV, the header is a comment, as CloudCompare writes it.
    header = header if suffix == ".csv" else [f"//{header[0]}", *header[1:]]
    counts = [[str(count)]] if suffix == ".pts" else []
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows(itertools.chain([header], counts, rows))
    text.detach()


def _predicted_fields(names: list[str]) -> tuple[str, ...]:
    """Text cannot mark a column as ours, so they are known by their names and by coming last."""
    plain = [name.rpartition("kp_")[2] for name in names]
    start = max((i for i, name in enumerate(plain[:-1]) if name == "preds"), default=len(names))
    ours = all(re.fullmatch(r"confidence|instance|prob_.*", name) for name in plain[start + 1 :])
    return tuple(names[start:]) if ours else ()


def _parse(path: Path, layout: Layout, columns: Sequence[str]) -> dict[str, np.ndarray]:
    values = _plain_numbers(layout) or _mixed_columns(path, layout, columns)
    names = layout.header
    if names is None and layout.odd_header and len(columns) != len(values):
        raise DataError(
            f"{path}: the line {layout.odd_header!r} does not name x, y and z. {NAME_THEM}"
        )
    if names is None:
        standard = _PTS_COLUMNS.get(len(values), ()) if path.suffix.lower() == ".pts" else ()
        names = name_columns(path, values, columns or standard)
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]!r}.")
    return {name: _as_integers(column) for name, column in zip(names, values, strict=True)}


def _plain_numbers(layout: Layout) -> list[np.ndarray] | None:
    """The quick way, for a table of nothing but numbers with decimal points."""
    if not layout.rows:
        return None
    try:
        separator = None if layout.separator == SPACES else layout.separator
        table = np.loadtxt(layout.rows, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return None
    return list(table.T) if layout.header is None or len(layout.header) == table.shape[1] else None


def _cell_columns(path: Path, layout: Layout) -> list[list[str]]:
    rows = list(map(layout.cells, layout.rows))
    width = len(layout.header or layout.cells(layout.rows[0].rstrip(layout.separator + " ")))
    for number, row in zip(layout.line_numbers, rows, strict=True):
        if len(row) < width or any(row[width:]):
            raise DataError(f"{path}, line {number}: there are {len(row)} values, not {width}.")
    return [[row[column] for row in rows] for column in range(width)]


def _mixed_columns(path: Path, layout: Layout, given: Sequence[str]) -> list[np.ndarray]:
    """A word among the coordinates is damage. Any other column may be text."""
    columns, names = [], list(layout.header or given)
    axes = [names.index(name) for axis in "xyz" if (name := match_field(axis, names))] or range(3)
    marks: dict[str, str] = {}
    for place, cells in enumerate(_cell_columns(path, layout)):
        numbers = [_number(cell) for cell in cells]
        is_numeric = (
            sum(bool(re.fullmatch(r"[+-]?[\d., ']+", cell)) for cell in cells[:50])
            > len(cells[:50]) / 2
        )
        is_text = numbers.count(None) > len(numbers) / 2 and not is_numeric
        if is_text or (None in numbers and place not in axes):
            columns.append(np.array(cells))
            continue
        for line, cell, number in zip(layout.line_numbers, cells, numbers, strict=True):
            if number is None:
                raise DataError(f"{path}, line {line}: {cell!r} is not a number.")
            marks |= {
                mark: f"{cell!r} on line {line}"
                for mark in ".,"
                if mark in cell and mark not in marks
            }
        columns.append(np.array(numbers, np.float64))
    if len(marks) > 1:
        raise DataError(
            f"{path} has both {marks['.']} and {marks[',']}, so one of the marks may group "
            "thousands. Save it with one decimal mark and no grouping."
        )
    return columns


def _number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", ".") or "nan")
    except ValueError:
        return None


def _as_integers(column: np.ndarray) -> np.ndarray:
    is_whole = (
        column.dtype.kind == "f" and ((np.abs(column) < 2**31) & (column == column.round())).all()
    )
    return column.astype(np.int32) if is_whole else column
