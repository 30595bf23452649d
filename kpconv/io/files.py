"""What every format needs: outputs that are whole or absent, and one message for damage."""

import contextlib
import glob
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kpconv.errors import DataError

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends without an error."""
    new_folders = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that a folder scan skips what a killed process left.
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x+b") as stream:
            _hold(stream)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if sys.platform == "win32":  # It cannot rename an open file.
                stream.close()
            partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
        if isinstance(error, OSError) and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise


def _hold(stream: BinaryIO) -> bool:
    """Lock a file until it is closed. False if another process has. Windows does so unasked."""
    try:
        if sys.platform != "win32":
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def remove_remains(path: Path) -> None:
    """Delete what killed processes left of `path`, and nothing that is still being written."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:100])}.*.partial"):
        with contextlib.suppress(OSError):
            with partial.open("r+b") as stream:
                is_dead = _hold(stream)
            if is_dead:
                partial.unlink()


def stamp_of(path: Path) -> str:
    """It changes whenever the file does, since no program can set the last of these times."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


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
