"""What every format needs: outputs that are whole or absent, and one message for damage."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kpconv.errors import DataError


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends without an error."""
    new_folders = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that a folder scan skips what a killed process left.
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
        if isinstance(error, OSError) and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as stream:
        stream.write(text.encode())


@contextlib.contextmanager
def explaining_damage(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (DataError, PermissionError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Damage fails in many ways, and a Rust panic is no Exception.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise DataError(f"{path} is damaged, cut short or not {kind}: {reason}.") from None
