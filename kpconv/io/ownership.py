"""Whose file is this? Every command asks here before it replaces one.

A hidden manifest, in an output's folder or in one above, has a line for each file that kpconv
wrote, with a digest of its content. Only a file that still has that content is replaced. Lines are
only appended, so processes can share a manifest. A lost or damaged line can only make us refuse.
"""

import contextlib
import enum
import functools
import hashlib
import io
import itertools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from kpconv.errors import DataError
from kpconv.io.files import write_atomically

_log = logging.getLogger(__name__)

MANIFEST = ".kpconv-manifest.jsonl"
PRIVATE = ".kpconv"  # a folder beside a manifest, for files that no user edits
REPORT, REVIEW = "report.html", "review.gpkg"  # of a delivery
# What other programs make of a file and keep beside it: overviews, statistics and indexes.
_SIDECARS = {".tif": (".tif.ovr", ".tif.aux.xml"), ".laz": (".lax", ".copc.laz"), ".las": (".lax",)}
_SIDECARS[".gpkg"] = ".gpkg-wal", ".gpkg-shm"  # A GIS would replay these onto the new file.
_FORMAT_VERSION = 2  # Version 1 named a folder's outputs, and did not record their content.

Opener = Callable[[Path], contextlib.AbstractContextManager[BinaryIO]]


class State(enum.Enum):
    """Each value ends a sentence that begins with the file's name."""

    ABSENT = "does not exist"
    UNCHANGED = "is as kpconv wrote it"
    EDITED = "has changed since kpconv wrote it"
    UNPROVEN = "is from another release of kpconv, and may have been edited since"
    FOREIGN = "exists, and may be your own work: kpconv has no record of it as an output to remake"


class Record(NamedTuple):
    folder: Path  # of its manifest
    sha256: str | None  # None in a line of another version
    size: int | None
    time: int | None  # of the last write, in nanoseconds
    job: dict[str, Any] | None  # what a run over a folder made the file from


class Standing(NamedTuple):
    state: State
    record: Record | None  # of the file's content; for an edited file, the latest


def digest_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def standing_of(path: Path, trust_time: bool = False) -> Standing:
    """`trust_time` saves reading a file whose size and time are as recorded.

    That is enough to decide on leaving it alone, but not on replacing it.
    """
    if not path.exists():
        return Standing(State.ABSENT, None)
    records = records_of(path)
    if not records or not path.is_file():
        return Standing(State.FOREIGN, None)
    latest, status = records[-1], path.stat()
    if trust_time and (latest.size, latest.time) == (status.st_size, status.st_mtime_ns):
        return Standing(State.UNCHANGED, latest)
    digest = digest_of(path)
    # Not only the latest: a line is written before its file, which a kill may have prevented.
    for record in reversed(records):
        if record.sha256 == digest:
            return Standing(State.UNCHANGED, record)
    return Standing(State.EDITED if latest.sha256 else State.UNPROVEN, latest)


def content_of(path: Path) -> str:
    """A file's SHA-256; from its record, if it has the size and the time that are recorded."""
    state, record = standing_of(path, trust_time=True)
    return (state is State.UNCHANGED and record and record.sha256) or digest_of(path)


def check_replaceable(*paths: Path, folder: Path | None = None) -> None:
    """Refuse names that cannot be written to, or that may hold a user's work.

    A delivery's files belong together, so only a run over that `folder` replaces any.
    """
    reasons = []
    for path in paths:
        blocker = next(folder for folder in path.absolute().parents if folder.exists())
        if not blocker.is_dir() or not os.access(blocker, os.W_OK):
            raise DataError(
                f"Cannot write {path}: {blocker} is not a folder that can be written to."
            )
        state, record = standing_of(path)
        if state not in (State.ABSENT, State.UNCHANGED):
            reasons.append(f"{path} {state.value}.")
        elif record and _is_of_another_delivery(path, record, folder):
            reasons.append(f"{path} is part of the delivery in {record.folder}.")
    if reasons:
        them = "it" if len(reasons) == 1 else "them"
        raise DataError(f"{' '.join(reasons)} Move {them} away, or choose another output.")


def _is_of_another_delivery(path: Path, record: Record, folder: Path | None) -> bool:
    is_delivered = (
        bool(record.job or path.name in (REPORT, REVIEW)) and (record.folder / PRIVATE).is_dir()
    )
    return is_delivered and not (folder and folder.exists() and folder.samefile(record.folder))


def set_aside(path: Path, reason: str, suffix: str = "") -> None:
    """Rename a file that is in the way, to a name that ends in `suffix`."""
    stem = path.name.removesuffix(suffix)
    names = (path.with_name(f"{stem}.earlier-{n}{suffix}") for n in itertools.count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    _log.warning("%s %s, and is now %s.", path, reason, aside.name)


def set_sidecars_aside(path: Path) -> None:
    for sidecar in filter(Path.exists, map(path.with_suffix, _SIDECARS.get(path.suffix, ()))):
        set_aside(sidecar, "shows what the file held before")


def is_private(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder / PRIVATE)


@contextlib.contextmanager
def write_output(
    path: Path, folder: Path | None = None, job: dict[str, Any] | None = None
) -> Iterator[BinaryIO]:
    """Write a file that can be made again. It is recorded in `folder`, by default its own."""
    own_run, folder = folder, folder or path.parent
    with write_atomically(path) as stream:
        yield stream
        stream.flush()
        stream.seek(0)
        status = os.fstat(stream.fileno())
        line = {
            "format_version": _FORMAT_VERSION,
            "output": path.relative_to(folder).as_posix(),
            "sha256": hashlib.file_digest(cast(io.BufferedRandom, stream), "sha256").hexdigest(),
            "size": status.st_size,
            "time": status.st_mtime_ns,
            "job": job,
        }
        if not is_private(path, folder):
            # Again, as the work since the first check can take hours.
            check_replaceable(path, folder=own_run)
        if path.exists() and digest_of(path) != line["sha256"]:
            set_sidecars_aside(path)
        try:
            with (folder / MANIFEST).open("ab", buffering=0) as manifest:
                # The first newline closes whatever a killed process left unfinished.
                manifest.write(f"\n{json.dumps(line)}\n".encode())
        except PermissionError:  # In a shared folder, the manifest may be another user's.
            _log.warning("Cannot add to %s, so %s will never be replaced.", folder / MANIFEST, path)


@contextlib.contextmanager
def write_users_work(path: Path) -> Iterator[BinaryIO]:
    """Write a file that holds a person's corrections. With no record, it is never replaced."""
    with write_atomically(path) as stream:
        yield stream
        check_replaceable(path)


@contextlib.contextmanager
def revise_users_work(path: Path, sha256: str) -> Iterator[BinaryIO]:
    """Replace a file with a revision of it that keeps the user's work, and so stays theirs.

    `sha256` is that of the content which was revised.
    """
    with write_atomically(path) as stream:
        yield stream
        if digest_of(path) != sha256:
            raise DataError(f"{path} was saved again while it was read. Run this again.")
        set_sidecars_aside(path)


def records_of(path: Path) -> list[Record]:
    """What the manifests in its folder and above say of a file, the newest last."""
    by_manifest = []
    spellings = os.path.abspath(path.parent), os.path.realpath(path.parent)  # noqa: PTH100
    for manifest, way_down in _manifest_places(*spellings):
        with contextlib.suppress(OSError):
            if os.access(manifest, os.F_OK):
                records = _MANIFESTS[manifest].read(manifest)
                by_manifest.append(records.get(way_down + path.name, []))
    by_age = sorted(filter(None, by_manifest), key=lambda records: records[-1].time or 0)
    return [record for records in by_age for record in records]


@functools.lru_cache(64)
def _manifest_places(*spellings: str) -> list[tuple[Path, str]]:
    """Where a folder's manifests may lie, each with the path from there down to the folder."""
    return [
        (above / MANIFEST, "".join(f"{name}/" for name in folder.relative_to(above).parts))
        for folder in map(Path, dict.fromkeys(spellings))
        for above in (folder, *folder.parents)
    ]


class _Manifest:
    """Parses each line once, since a survey's manifest is long and is asked about every file."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._records = defaultdict[str, list[Record]](list)
        self._last_line, self._last_start = b"", 0

    def read(self, path: Path) -> dict[str, list[Record]]:
        with path.open("rb") as stream:
            stream.seek(self._last_start)
            if stream.read(len(self._last_line)) != self._last_line:  # It is another file now.
                self._forget()
                stream.seek(0)
            while (line := stream.readline()).endswith(b"\n"):
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    fields = json.loads(line)
                    known = fields if fields["format_version"] == _FORMAT_VERSION else {}
                    record = Record(path.parent, *map(known.get, Record._fields[1:]))
                    self._records[fields["output"]].append(record)
                    self._last_line, self._last_start = line, stream.tell() - len(line)
        return self._records


_MANIFESTS = defaultdict[Path, _Manifest](_Manifest)
