"""Which module reads and writes which file, and finding such files in a folder."""

import importlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from kpconv.cloud import Cloud, join_clouds
from kpconv.errors import DataError
from kpconv.io._added import Additions
from kpconv.io._atomic import write_atomically

# A module has `read(path)`, which yields clouds. It may have `write(stream, cloud, suffix)`, and
# `copy(source, stream, additions, suffix)` to keep what a Cloud cannot hold, such as faces.
_MODULES = {".las": "_las", ".laz": "_las", ".ply": "_ply", ".bin": "_kitti"}

PathLike = str | os.PathLike[str]


def _module(path: Path, verb: str) -> ModuleType:
    def load(suffix: str) -> ModuleType:
        return importlib.import_module(f"kpconv.io.{_MODULES[suffix]}")

    if path.suffix.lower() not in _MODULES or not hasattr(load(path.suffix.lower()), verb):
        known = ", ".join(suffix for suffix in _MODULES if hasattr(load(suffix), verb))
        raise DataError(f"Cannot {verb} {path}: its name must end in one of {known}.")
    return load(path.suffix.lower())


def read_chunks(path: Path) -> Iterator[Cloud]:
    """The file's points in order, in at least one part; LAS and LAZ come a million at a time."""
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    module = _module(path, "read")
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty (0 bytes).")
    return module.read(path)


def read_cloud(path: PathLike) -> Cloud:
    """Read a whole file, with every field that it has."""
    return join_clouds(list(read_chunks(Path(path))))


def write_cloud(path: PathLike, cloud: Cloud) -> None:
    """Write a cloud with all its fields. The file appears whole or not at all."""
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
        return bool(next(read_chunks(path)).predicted_fields)
    except DataError:
        return False


def write_with_additions(source: Path, out: Path, additions: Additions) -> None:
    """Write `source` again as `out`, every point in order, with our fields after its own."""
    module = _module(out, "write")
    if module is _module(source, "read") and hasattr(module, "copy"):
        with write_atomically(out) as stream:
            module.copy(source, stream, additions, out.suffix.lower())
        return
    write_cloud(out, add_fields(read_cloud(source), additions))


def add_fields(cloud: Cloud, additions: Additions) -> Cloud:
    fields = {name: v for name, v in cloud.fields.items() if name not in cloud.predicted_fields}
    names = additions.names_beside(fields, cloud.name)
    fields |= {names[ours]: v for ours, v in additions.fields(slice(0, len(cloud))).items()}
    return replace(
        cloud,
        fields=fields,
        predicted_fields=tuple(names.values()),
        predicted_classes=additions.classes,
    )


def find_clouds(paths: Iterable[PathLike]) -> list[Path]:
    """The files named, and the point-cloud files in and below the folders named, each once."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        files = [path]
        if path.is_dir():
            files = [file for file in sorted(path.rglob("*")) if _is_cloud(file, path)]
        if not files:
            raise DataError(f"{path} holds no point-cloud file ({', '.join(_MODULES)}).")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _is_cloud(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _MODULES and not hidden and not file.is_dir()
