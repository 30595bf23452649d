"""Finds the table in a text file: its separator, its header and its rows."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from kpconv.cloud import match_field
from kpconv.errors import DataError

SPACES = " "
_SEPARATORS = (";", "\t", "|", ",", SPACES)
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
# Not a spreadsheet's #N/A, #DIV/0! or #####, which is a damaged row.
_COMMENT = re.compile(r"\s*(//|%|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")
_MOST_LINES_ABOVE = 200
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


@dataclass(frozen=True)
class Layout:
    separator: str
    titles: list[str]  # the lines above the table, less the header
    header: list[str] | None
    rows: list[str]
    line_numbers: list[int]  # of the rows
    odd_header: str | None = None  # a line that may name the columns, but not as x, y and z

    def cells(self, line: str) -> list[str]:
        return split(line, self.separator)


def split(line: str, separator: str) -> list[str]:
    if '"' in line:
        line = " ".join(line.split()) if separator == SPACES else line
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # Its quotes are not those of a table with this separator.
            cells = [line]
    else:
        cells = line.split(None if separator == SPACES else separator)
    return [cell.strip() for cell in cells]


def decode(content: bytes) -> list[str]:
    """The lines. A byte-order mark decides the encoding, or else the first that fits."""
    # One character is all that it may judge by: on more, it takes some UTF-8 for Windows-1252.
    text = str(from_bytes(content, steps=1, chunk_size=1, cp_isolation=_ENCODINGS).best() or "")
    return io.StringIO(text, newline=None).read().rstrip("\x1a").split("\n")


def _join_quoted(lines: list[str]) -> list[str]:
    """A quoted cell can hold line breaks. The lines that it takes in are left empty."""
    for number in [number for number, line in enumerate(lines) if '"' in line]:
        # Only at the start of a cell does a quote open one: 12" is a length.
        if lines[number].count('"') % 2 and re.search(r'(^|[,;\t|])"([^"]|"")*$', lines[number]):
            for last in range(number + 1, min(number + _MOST_LINES_ABOVE, len(lines))):
                if lines[last].count('"') % 2:
                    joined = "\n".join(lines[number : last + 1])
                    lines[number : last + 1] = [joined] + [""] * (last - number)
                    break
    return lines


def _is_blank(line: str) -> bool:
    return not line.strip(' \t,;|"')


def _separator_of(line: str) -> str | None:
    """The one that makes numbers of the largest share of the line, and of three cells at least."""
    shares = {}
    for separator in _SEPARATORS:
        cells = [cell for cell in split(line, separator) if cell]
        numbers = sum(bool(_NUMBER.fullmatch(cell.rstrip(",;"))) for cell in cells)
        # Spaces part the words of a title too, so there most cells must be numbers.
        if numbers >= 3 and (separator != SPACES or numbers > 0.7 * len(cells)):
            shares[separator] = (separator != SPACES or numbers == len(cells), numbers / len(cells))
    return max(shares, key=shares.__getitem__, default=None)


def _first_row(lines: list[str]) -> tuple[int, str] | None:
    for number, line in enumerate(lines[:_MOST_LINES_ABOVE]):
        if not _COMMENT.match(line) and (separator := _separator_of(line)):
            return number, separator
    return None


def holds_a_table(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(1 << 16)
    return (
        _first_row(decode(start)) is not None
        or _first_row(decode(start.replace(b"\0", b""))) is not None
    )


def find_layout(path: Path) -> Layout:
    lines = _join_quoted(decode(path.read_bytes()))
    if lines[0].count("\0") > len(lines[0]) / 3:
        raise DataError(
            f"{path} seems to be UTF-16 that is cut short or has no byte-order mark. "
            "Save it as UTF-8."
        )
    found = _first_row(lines)
    if found is None:
        return _layout_without_rows(path, lines)
    separator = found[1]
    first = _with_damaged_rows(lines, *found)
    above = [line for line in lines[:first] if not _is_blank(line)]
    width = _width(lines[first], separator)
    header = _take_header(above, separator, width)

    model = split(lines[found[0]], separator), separator
    while above and _is_named_row(above[-1], model):
        first = lines.index(above.pop())
    rows, counts = {}, [count for count in map(_count, above) if count is not None]
    for number, line in enumerate(lines[first:], first + 1):
        if path.suffix.lower() == ".pts" and (count := _count(line)) is not None:
            counts.append(count)  # Each scan has its own.
        elif not _is_blank(line) and (not _COMMENT.match(line) or _is_named_row(line, model)):
            rows[number] = line
    if sum(counts) > len(rows):
        raise DataError(
            f"{path} is cut short: it promises {sum(counts):,} points and has {len(rows):,}."
        )
    is_odd = header is None and above and _width(above[-1], separator) == width
    titles = [line for line in above if _count(line) is None and not line.startswith("sep=")]
    return Layout(
        separator, titles, header, list(rows.values()), list(rows), above[-1] if is_odd else None
    )


def _is_named_row(line: str, model: tuple[list[str], str]) -> bool:
    """Whether a line that looks like a comment is a point with a name such as #5."""
    row, cells = model[0], split(line, model[1])
    pairs = list(zip(cells, row, strict=False))[1:]
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell, other in pairs if _NUMBER.fullmatch(other)]
    # With a decimal point, the first cell is the x of a point that was commented out.
    is_name = re.fullmatch(r"#\w[\w-]*", cells[0]) is not None
    return is_name and len(cells) == len(row) and len(numbers) >= 3 and all(numbers)


def _width(line: str, separator: str) -> int:
    return len(split(line.rstrip(separator + " "), separator))


def _count(line: str) -> int | None:
    return int(text) if (text := line.strip(" \t,;")).isdecimal() else None


def _with_damaged_rows(lines: list[str], first: int, separator: str) -> int:
    """Where the rows begin, counting damaged ones under the header, which are not titles."""
    headers = [number for number in range(first) if _take_header([lines[number]], separator, 3)]
    for number in range(headers[-1] + 1, first) if headers else ():
        if any(map(_NUMBER.fullmatch, split(lines[number], separator)[1:])):
            return number
    return first


def _take_header(above: list[str], separator: str, width: int) -> list[str] | None:
    """Removes from `above` the last line that has a name for each column."""
    for number in reversed(range(len(above))):
        line = above[number].lstrip("#/% ").rstrip(separator + " ")
        # CloudCompare parts its header with commas whatever parts the rows.
        for names in (split(line, separator), split(line, ",")):
            if len(names) >= width and _names_axes(names):
                del above[number]
                return names
    return None


def _names_axes(names: list[str]) -> bool:
    return all(match_field(axis, names) for axis in "xyz")


def _layout_without_rows(path: Path, lines: list[str]) -> Layout:
    """A header alone is a cloud of no points; anything under it is then reported as damaged."""
    for number, line in enumerate(lines[:_MOST_LINES_ABOVE], 1):
        for separator in _SEPARATORS:
            if header := _take_header([line], separator, 3):
                rest = {
                    n: row
                    for n, row in enumerate(lines[number:], number + 1)
                    if row.strip() != "0" and not _is_blank(row)
                }
                return Layout(separator, [], header, list(rest.values()), list(rest))
    raise DataError(f"{path} holds no points: no line near its start has three numbers.")
