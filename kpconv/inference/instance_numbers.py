"""Numbers instances from 1, so that each has one number in every file of a survey.

A folder's outputs share a small database, so shards and later runs agree too.
"""

import contextlib
import sqlite3
from dataclasses import replace
from pathlib import Path

import numpy as np

from kpconv.data.source import Source
from kpconv.errors import DataError
from kpconv.inference.labelling import Mosaic

FILE_NAME = ".kpconv-instances.sqlite"
_FORMAT_VERSION = 1
_LONGEST_WAIT = 600  # seconds, for another shard


def with_survey_numbers(mosaic: Mosaic, folder: Path) -> Mosaic:
    """The same mosaic, whose instances have the numbers that they have throughout `folder`."""
    source, labelling = mosaic.parts[0]
    if (instances := labelling.results.instances) is None:
        return mosaic
    names = [f"{_scene_of(source)} {peak}" for peak in instances.peaks]
    try:
        numbers = np.array([0, *_look_up(folder / FILE_NAME, names)], np.uint32)
    except sqlite3.Error as error:
        raise DataError(
            f"Cannot number the instances in {folder / FILE_NAME}: {error}. Choose a new folder."
        ) from None
    results = labelling.results._replace(instances=instances._replace(numbers=numbers))
    return mosaic._replace(parts=[(s, replace(own, results=results)) for s, own in mosaic.parts])


def _scene_of(source: Source) -> str:
    """A file that adjoins no other may have local coordinates, and shares no instance."""
    is_joined = source.footprint is not None and not source.footprint.overlaps
    return "" if is_joined else ascii(source.name)


def _look_up(path: Path, names: list[str]) -> list[int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, _LONGEST_WAIT)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
            raise DataError(f"{path} is from a later kpconv. Upgrade kpconv.")
        database.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")
        database.execute(
            "CREATE TABLE IF NOT EXISTS peaks (number INTEGER PRIMARY KEY, name UNIQUE)"
        )
        database.executemany("INSERT OR IGNORE INTO peaks (name) VALUES (?)", zip(names))
        query = "SELECT number FROM peaks WHERE name = ?"
        return [database.execute(query, [name]).fetchone()[0] for name in names]
