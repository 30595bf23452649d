"""Writes pages and pictures, and never over a file that is not an earlier one."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from kpconv.errors import DataError, SettingsError
from kpconv.io._atomic import write_atomically

_MARKS = (b'<meta name="generator" content="kpconv">', b"Software\0kpconv")
_HEAD_BYTES = 400


def check_target(out: Path, *suffixes: str) -> None:
    if out.suffix.lower() not in suffixes:
        raise SettingsError(f"The output's name must end in {' or '.join(suffixes)}, got {out}.")
    if out.exists():
        with out.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
        if not any(mark in head for mark in _MARKS):
            raise DataError(f"{out} exists, and kpconv did not draw it. Choose another name.")


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120, metadata={"Software": "kpconv"})
    return buffer.getvalue()


def save(out: Path, content: bytes) -> None:
    with write_atomically(out) as stream:
        stream.write(content)
