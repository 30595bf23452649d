"""Finds the point-cloud files in folders."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from kpconv.errors import DataError
from kpconv.io.formats import SUFFIXES, PathLike, holds_points, is_copc_name
from kpconv.io.las.points import open_las
from kpconv.progress import warn_once

_log = logging.getLogger(__name__)

_NOT_READ = (".e57", ".ptx", ".rcp", ".rcs", ".fls", ".zlas", ".bpf", ".pod", ".rdbx", ".rxp")
_LAS_SUFFIXES = (".laz", ".las", ".LAZ", ".LAS")
_NOT_DATA = (".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
_EPT_INDEX = "ept.json"


def find_clouds(paths: Iterable[PathLike]) -> list[Path]:
    """The files named, and the point-cloud files in and below the folders named, each once."""
    found: dict[str, Path] = {}
    real_folder = functools.cache(
        os.path.realpath
    )  # Resolving each file costs more than reading it.

    def resolved(file: Path) -> str:
        folder, name = os.path.split(file)
        return os.path.realpath(file) if file.is_symlink() else real_folder(folder) + os.sep + name

    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        for file in _clouds_in(path) if path.is_dir() else [path]:
            found.setdefault(resolved(file), file)
    files = []
    for file in found.values():
        if (tile := _original_of(file)) and resolved(tile) in found:
            _log.info("Skipped %s: it is a copy of %s, as QGIS makes one.", file, tile.name)
        else:
            _refuse_ept(file)
            files.append(file)
    return files


def _clouds_in(folder: Path) -> list[Path]:
    every = sorted(files_below(folder), key=lambda file: file.parts)
    if unread := Counter(f.suffix.lower() for f in every if f.suffix.lower() in _NOT_READ):
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in unread.items())
        warn_once(f"Skipped in {folder}: {counts}. Convert such files to LAZ or PLY.")
    files = []
    for file in (file for file in every if file.suffix.lower() in SUFFIXES):
        if holds_points(file):
            files.append(file)
        else:
            _log.info("Skipped %s: it holds no points.", file)
    if not files:
        raise DataError(f"{folder} holds no point-cloud file ({', '.join(SUFFIXES)}).")
    return files


def files_below(folder: Path) -> Iterator[Path]:
    """Through links too, but into no folder twice. Hidden files and folders are passed over."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot look into {error.filename}: {error.strerror}.")

    seen = {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        names, folders[:] = sorted(folders, key=lambda n: (Path(parent, n).is_symlink(), n)), []
        for name in names:
            real = Path(parent, name).resolve()
            leads_up = Path(parent).resolve().is_relative_to(real)
            if name.startswith("ept_") and _tile_named(Path(parent), name.removeprefix("ept_")):
                _log.info("Skipped %s: it is an index, as QGIS makes one.", Path(parent, name))
            elif not (name.startswith(_NOT_DATA) or real in seen or leads_up):
                seen.add(real)
                folders.append(name)
        here = Path(parent)
        yield from (here / name for name in files if not name.startswith("."))


def _tile_named(folder: Path, stem: str) -> Path | None:
    tiles = (folder / f"{stem}{suffix}" for suffix in _LAS_SUFFIXES)
    return next((tile for tile in tiles if tile.is_file()), None)


def _original_of(file: Path) -> Path | None:
    """For a COPC file: the tile of the same name beside it, if that has as many points."""
    tile = _tile_named(file.parent, Path(file.stem).stem) if is_copc_name(file) else None
    try:
        return tile if tile and open_las(tile).count == open_las(file).count else None
    except (DataError, OSError):  # It is reported when it is read.
        return None


def _refuse_ept(file: Path) -> None:
    """Each file of an Entwine Point Tile folder is a thinned layer of the land, and no scan."""
    if file.name != _EPT_INDEX and file.parts[-2:-1] != ("ept-data",):
        return
    index = file if file.name == _EPT_INDEX else file.parent.parent / _EPT_INDEX
    if index.exists():
        raise DataError(
            f"{index.parent} is an EPT folder, whose files are layers of one cloud. Make it one "
            f"file first: pdal translate {index} cloud.laz --writers.las.forward=all"
        )
