"""The parts of a report: one page that needs no other file. Whatever goes in stays text."""

import base64
import string
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path

from matplotlib.figure import Figure

from kpconv.report.picture import png_of, save


def save_page(out: Path, title: str, parts: Sequence[str], folder: Path | None = None) -> None:
    page = string.Template((resources.files(__package__) / "report.html").read_text("utf-8"))
    text = page.substitute(title=escape(title), body="\n".join(parts))
    save(out, text.encode(errors="replace"), folder)


def image(figure: Figure, description: str) -> str:
    data = base64.b64encode(png_of(figure)).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def row(cells: Sequence[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


def table(rows: Sequence[str]) -> str:
    return f"<div><table>{''.join(f'<tr>{cells}</tr>' for cells in rows)}</table></div>"
