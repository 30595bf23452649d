"""Which module reads and writes which file, and finding such files in a folder."""

import importlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from kpconv.cloud import Cloud, join_clouds
from kpconv.errors import DataError
from kpconv.io.additions import Additions
from kpconv.io.files import write_atomically
from kpconv.progress import warn_once

_log = logging.getLogger(__name__)

# A module has `read`, which yields clouds. It may have `write`; `copy`, to keep what a Cloud cannot
# hold, such as faces; `check_into`; `extent`; `read_only`; and `holds_a_table`, to tell data from
# notes.
_MODULES = {
    **dict.fromkeys([".las", ".laz"], "las"),
    ".ply": "ply",
    ".pcd": "pcd",
    ".bin": "kitti",
    **dict.fromkeys([".npy", ".npz"], "npy"),
    **dict.fromkeys([".txt", ".xyz", ".csv", ".pts"], "text"),
}
_NOT_READ = (".e57", ".ptx", ".rcp", ".rcs", ".fls", ".zlas", ".bpf", ".pod", ".rdbx", ".rxp")

PathLike = str | os.PathLike[str]


def _module(path: Path, verb: str) -> ModuleType:
    def load(suffix: str) -> ModuleType:
        return importlib.import_module(f"kpconv.io.{_MODULES[suffix]}")

    if path.suffix.lower() not in _MODULES or not hasattr(load(path.suffix.lower()), verb):
        known = ", ".join(suffix for suffix in _MODULES if hasattr(load(suffix), verb))
        raise DataError(f"Cannot {verb} {path}: its name must end in one of {known}.")
    return load(path.suffix.lower())


def read_chunks(
    path: Path, columns: Sequence[str] = (), needed: Sequence[str] | None = None
) -> Iterator[Cloud]:
    """The file's points in order, in at least one part; LAS, LAZ and PLY come a million at a time.

    If only some fields are `needed`, the values of the others must not be used.
    """
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    module = _module(path, "read")
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty (0 bytes).")
    is_selective = hasattr(module, "read_only")
    return _judged_alike(
        module.read_only(path, needed) if is_selective else module.read(path, columns)
    )


def _judged_alike(chunks: Iterator[Cloud]) -> Iterator[Cloud]:
    sample = None
    for cloud in chunks:
        if sample is None or len(sample) == 0:
            sample = cloud._sampled()
        yield replace(cloud, _sample=sample)


def read_cloud(path: PathLike, columns: Sequence[str] = ()) -> Cloud:
    """Read a whole file, with every field that it has.

    Args:
        path: Its extension chooses the format; docs/formats.md lists them.
        columns: Names for the columns of a text or NumPy table that has none.

    Returns:
        The points in the file's order and units.

    Raises:
        DataError: The file is missing, damaged, ambiguous or of an unknown format.
    """
    return replace(join_clouds(list(read_chunks(Path(path), columns))), _sample=None)


def read_extent(
    path: Path, columns: Sequence[str], trust_header: bool
) -> tuple[Cloud, np.ndarray, int]:
    """Some of the file's points, the corners (2, 3) of its box, and its number of points.

    A box that is measured, and not taken from the header, leaves out points that stray far off.
    """
    module = _module(path, "read")
    if trust_header and hasattr(module, "extent") and (stated := module.extent(path)):
        return stated
    ends, points = [np.full(3, np.nan)], 0
    for cloud in read_chunks(path, columns, needed=()):
        points, xyz = points + len(cloud), cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
        if len(xyz):
            low, high = np.quantile(xyz[:: 1 + len(xyz) // 20_000, :2], [0.01, 0.99], axis=0)
            xyz = xyz[(np.abs(xyz[:, :2] - (low + high) / 2) <= 3 * max(high - low)).all(axis=1)]
            ends += [xyz.min(axis=0), xyz.max(axis=0)]
    return cloud[:0], np.array([np.fmin.reduce(ends), np.fmax.reduce(ends)]), points


def writable_name(path: Path) -> Path:
    """The same name, but as PLY for a format that is only read, and no longer claiming COPC."""
    if path.suffix.lower() in _MODULES and hasattr(_module(path, "read"), "write"):
        return path.with_name(re.sub(r"\.copc(\.laz)$", r"\1", path.name, flags=re.IGNORECASE))
    return path.with_suffix(".ply")


def write_cloud(path: PathLike, cloud: Cloud) -> None:
    """Write a cloud with all its fields. The file appears whole or not at all.

    Args:
        path: Its extension chooses the format. Missing folders are made.
        cloud: The points to write.

    Raises:
        DataError: The format cannot be written, or cannot hold one of the fields.
    """
    path = Path(path)
    module = _module(path, "write")
    with write_atomically(path) as stream:
        module.write(stream, cloud, path.suffix.lower())


def check_output(out: Path) -> None:
    """Refuse, before any work, a name that cannot be written or that holds a file not ours."""
    _module(out, "write")
    blocker = next(folder for folder in out.absolute().parents if folder.exists())
    if not blocker.is_dir() or not os.access(blocker, os.W_OK):
        raise DataError(f"Cannot write {out}: {blocker} is not a folder that can be written to.")
    if out.exists() and not _is_prediction(out):
        raise DataError(
            f"{out} exists and is not an earlier prediction. Choose another name, or remove it."
        )


def _is_prediction(path: Path) -> bool:
    try:
        cloud = next(read_chunks(path))
    except DataError:
        return False
    return bool(cloud.predicted_fields or cloud.predicted_classes)


def check_into(source: Path, out: Path, field: str, codes: np.ndarray) -> None:
    module = _module(out, "write")
    if source.is_file() and module is _module(source, "read") and hasattr(module, "check_into"):
        module.check_into(source, field, codes)


def write_with_additions(
    source: Path, columns: Sequence[str], out: Path, additions: Additions
) -> None:
    """Write `source` again as `out`, every point in order, with our fields after its own."""
    module = _module(out, "write")
    if module is _module(source, "read") and hasattr(module, "copy"):
        with write_atomically(out) as stream:
            module.copy(source, columns, stream, additions, out.suffix.lower())
        return
    write_cloud(out, _add_fields(read_cloud(source, columns), additions))


def _add_fields(cloud: Cloud, additions: Additions) -> Cloud:
    fields = {name: v for name, v in cloud.fields.items() if name not in cloud.predicted_fields}
    names = additions.names_beside(fields, cloud.name)
    fields |= additions.changes(fields, names, slice(0, len(cloud)))
    return replace(
        cloud,
        fields=fields,
        predicted_fields=tuple(names.values()),
        predicted_classes=additions.classes,
        _overwritten=additions.overwritten(fields, cloud._overwritten),
    )


def find_clouds(paths: Iterable[PathLike]) -> list[Path]:
    """The files named, and the point-cloud files in and below the folders named, each once."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        files = [path]
        if path.is_dir():
            every = sorted(_files_below(path))
            files = list(filter(_is_cloud, every))
            if unread := Counter(f.suffix.lower() for f in every if f.suffix.lower() in _NOT_READ):
                counts = ", ".join(f"{count:,} {suffix}" for suffix, count in unread.items())
                warn_once(f"Skipped in {path}: {counts}. Convert such files to LAZ or PLY.")
        if not files:
            raise DataError(f"{path} holds no point-cloud file ({', '.join(_MODULES)}).")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _files_below(folder: Path) -> Iterator[Path]:
    """Through links too, but into no folder twice. Hidden files and folders are passed over."""
    seen = {folder.resolve()}
    for parent, folders, files in os.walk(folder, followlinks=True):
        names, folders[:] = sorted(folders, key=lambda n: (Path(parent, n).is_symlink(), n)), []
        for name in names:
            real = Path(parent, name).resolve()
            leads_up = Path(parent).resolve().is_relative_to(real)
            if not (name.startswith((".", "__MACOSX")) or real in seen or leads_up):
                seen.add(real)
                folders.append(name)
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _is_cloud(file: Path) -> bool:
    if file.suffix.lower() not in _MODULES:
        return False
    module = _module(file, "read")
    if hasattr(module, "holds_a_table") and (
        "readme" in file.stem.lower() or not module.holds_a_table(file)
    ):
        _log.info("Skipped %s: it holds no points.", file)
        return False
    return True
