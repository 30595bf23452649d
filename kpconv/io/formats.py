"""Which module reads and writes which file."""

import functools
import importlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from kpconv.cloud import Cloud, join_clouds
from kpconv.errors import DataError
from kpconv.io.additions import Additions
from kpconv.io.files import write_atomically
from kpconv.io.ownership import Opener, State, check_replaceable, standing_of

# A module has `read`, which yields clouds. It may have `write`; `copy`, to keep what a Cloud cannot
# hold, such as faces; `companions`, the files that go with a copy; `check_into`; `extent`;
# `read_only`; and `holds_a_table`, to tell data from notes.
_MODULES = {
    **dict.fromkeys([".las", ".laz"], "las"),
    ".ply": "ply",
    ".pcd": "pcd",
    ".bin": "kitti",
    **dict.fromkeys([".npy", ".npz"], "npy"),
    **dict.fromkeys([".txt", ".xyz", ".csv", ".pts"], "text"),
}
SUFFIXES = tuple(_MODULES)

PathLike = str | os.PathLike[str]


@functools.cache
def _load(suffix: str) -> ModuleType:
    return importlib.import_module(f"kpconv.io.{_MODULES[suffix]}")


def _module(path: Path, verb: str) -> ModuleType:
    suffix = path.suffix.lower()
    if suffix not in _MODULES or not hasattr(_load(suffix), verb):
        known = ", ".join(other for other in _MODULES if hasattr(_load(other), verb))
        raise DataError(f"Cannot {verb} {path}: its name must end in one of {known}.")
    return _load(suffix)


def read_chunks(
    path: Path, columns: Sequence[str] = (), needed: Sequence[str] | None = None
) -> Iterator[Cloud]:
    """The file's points in order, in at least one part; LAS, LAZ and PLY come in chunks.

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


def holds_points(path: Path) -> bool:
    """False for notes, and for other text with no table in it."""
    module = _module(path, "read")
    if not hasattr(module, "holds_a_table"):
        return True
    return "readme" not in path.stem.lower() and module.holds_a_table(path)


def is_las(path: Path) -> bool:
    return _MODULES.get(path.suffix.lower()) == "las"


def is_table(path: Path) -> bool:
    return _MODULES.get(path.suffix.lower()) == "text"


def is_copc_name(path: Path) -> bool:
    return path.name.lower().endswith(".copc.laz")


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
    module = _writer_of(path)
    with write_atomically(path) as stream:
        module.write(stream, cloud, path.suffix.lower())


def _writer_of(out: Path) -> ModuleType:
    if is_copc_name(out):
        plain = writable_name(out)
        raise DataError(
            f"Cannot write {out}: kpconv writes plain LAZ, and not COPC. Write {plain}, and then "
            f"run: pdal translate {plain} {out} --writers.copc.forward=all "
            "--writers.copc.extra_dims=all"
        )
    return _module(out, "write")


def check_output(source: Path, out: Path) -> None:
    """Refuse, before any work, a name that cannot be written or that may hold a user's work."""
    if source.exists() and out.exists() and source.samefile(out):
        raise DataError(f"{out} is the input. Choose another name for the output.")
    _writer_of(out)
    check_replaceable(out)


def check_into(source: Path, out: Path, field: str, codes: np.ndarray) -> None:
    module = _module(out, "write")
    if source.is_file() and module is _module(source, "read") and hasattr(module, "check_into"):
        module.check_into(source, field, codes)


def write_with_additions(
    source: Path, columns: Sequence[str], out: Path, additions: Additions, opener: Opener
) -> None:
    """Write `source` again as `out`, every point in order, with our fields after its own."""
    module, reader = _writer_of(out), _module(source, "read")
    # A table cannot mark a column as ours, so one that looks like ours may be the user's.
    is_unmarked = hasattr(reader, "holds_a_table") and not additions.by_hand
    if is_unmarked and standing_of(source).state is not State.UNCHANGED:
        additions = replace(additions, replaces_earlier=False)
    if module is reader and hasattr(module, "companions"):
        for file, copy in module.companions(source, out).items():
            if not (copy.exists() and copy.samefile(file)):
                with opener(copy) as stream, file.open("rb") as content:
                    shutil.copyfileobj(content, stream)
    with opener(out) as stream:
        if module is reader and hasattr(module, "copy"):
            module.copy(source, columns, stream, additions, out.suffix.lower())
        else:
            cloud = _add_fields(read_cloud(source, columns), additions)
            module.write(stream, cloud, out.suffix.lower())


def _add_fields(cloud: Cloud, additions: Additions) -> Cloud:
    replaced = cloud.predicted_fields if additions.replaces_earlier else ()
    fields = {name: values for name, values in cloud.fields.items() if name not in replaced}
    names = additions.names_beside(fields, cloud.name)
    fields |= additions.changes(fields, names, slice(0, len(cloud)))
    return replace(
        cloud,
        fields=fields,
        predicted_fields=tuple(names.values()),
        predicted_classes=additions.classes,
        _overwritten=additions.overwritten(fields, cloud._overwritten),
    )
