"""Numbers instances from 1, so that each has one number in every file of a survey.

A folder's outputs share a small database, so shards and later runs agree too.
"""

import contextlib
import secrets
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.data.source import Source
from kpconv.errors import DataError
from kpconv.inference.labelling import Mosaic

FILE_NAME = ".kpconv-instances.sqlite"
_FORMAT_VERSION = 1
_LONGEST_WAIT = 600  # seconds, for another shard


def numbering_of(folder: Path) -> str:
    """What tells a folder's numbering from any other, so that outputs of a lost one are redone."""
    with _opened(folder) as database:
        database.execute("INSERT OR IGNORE INTO peaks VALUES (0, ?)", [secrets.token_hex(8)])
        return str(database.execute("SELECT name FROM peaks WHERE number = 0").fetchone()[0])


def with_survey_numbers(mosaic: Mosaic, folder: Path) -> Mosaic:
    """The same mosaic, whose instances have the numbers that they have throughout `folder`."""
    source, labelling = mosaic.parts[0]
    if (instances := labelling.results.instances) is None:
        return mosaic
    names = [[f"{_scene_of(source)} {peak}"] for peak in instances.peaks]
    with _opened(folder) as database:
        database.executemany("INSERT OR IGNORE INTO peaks (name) VALUES (?)", names)
        rows = (database.execute("SELECT number FROM peaks WHERE name = ?", n) for n in names)
        numbers = np.array([0, *(row.fetchone()[0] for row in rows)], np.uint32)
    results = labelling.results._replace(instances=instances._replace(numbers=numbers))
    return mosaic._replace(parts=[(s, replace(own, results=results)) for s, own in mosaic.parts])


def _scene_of(source: Source) -> str:
    """A file that adjoins no other may have local coordinates, and shares no instance."""
    is_joined = source.footprint is not None and not source.footprint.overlaps
    return "" if is_joined else ascii(source.name)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """One transaction, during which other shards wait."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / FILE_NAME
    try:
        with contextlib.closing(sqlite3.connect(path, _LONGEST_WAIT)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
                raise DataError(f"{path} is from a later kpconv. Upgrade kpconv.")
            database.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")
            database.execute(
                "CREATE TABLE IF NOT EXISTS peaks (number INTEGER PRIMARY KEY, name UNIQUE)"
            )
            yield database
    except sqlite3.Error as error:
        raise DataError(
            f"Cannot number the instances in {path}: {error}. If it is damaged, remove it, and "
            "the folder is labelled again."
        ) from None
