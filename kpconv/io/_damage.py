"""Turns whatever a library makes of a damaged file into one message."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kpconv.errors import DataError


@contextlib.contextmanager
def explaining_damage(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (DataError, PermissionError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Damage fails in many ways, and a Rust panic is no Exception.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise DataError(f"{path} is damaged, cut short or not {kind}: {reason}.") from None
