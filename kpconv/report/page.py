"""The parts of a report: one page that needs no other file. Whatever goes in stays text."""

import base64
import string
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from kpconv.io.ownership import write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_page(out: Path, title: str, parts: Sequence[str], folder: Path | None = None) -> None:
    page = string.Template((resources.files(__package__) / "report.html").read_text("utf-8"))
    text = page.substitute(title=escape(title), body="\n".join(parts))
    with write_output(out, folder) as stream:
        stream.write(text.encode(errors="replace"))


def image(figure: "Figure", description: str) -> str:
    from kpconv.report.picture import png_of  # A page with no figure does without matplotlib.

    return png_image(png_of(figure), description)


def png_image(png: bytes, description: str) -> str:
    data = base64.b64encode(png).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def row(cells: Sequence[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


def table(rows: Sequence[str]) -> str:
    return f"<div><table>{''.join(f'<tr>{cells}</tr>' for cells in rows)}</table></div>"
