"""Predicting many files: each once, whichever process or attempt gets to it."""

import contextlib
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kpconv.config import Config
from kpconv.data.source import Source, sources_of_files
from kpconv.errors import DataError
from kpconv.inference.engine import Engine, Mosaic, passing_failure
from kpconv.inference.labelling import Labelling
from kpconv.inference.mosaics import with_footprints
from kpconv.inference.output import CodeChanges
from kpconv.io.files import remove_remains
from kpconv.io.formats import find_clouds, writable_name

_log = logging.getLogger(__name__)

MANIFEST = ".kpconv-manifest.jsonl"


Writer = Callable[[Labelling, Path, Path], CodeChanges]  # takes an input and its output


class Product(Protocol):
    """What is made of each file. Its text form must change with whatever changes the result."""

    @property
    def margin(self) -> float:
        """How many metres of the adjoining files it needs labelled too."""

    def check(self, path: Path, out: Path, config: Config) -> None:
        """Refuse, before any work, what could not be written."""

    def files(self, out: Path) -> list[Path]:
        """All that is written for one input, `out` last."""

    def writer(self, mosaic: Mosaic) -> Writer: ...


@dataclass
class FolderResult:
    written: int = 0
    skipped: int = 0
    failures: dict[Path, str] = field(default_factory=dict)
    changes: CodeChanges = field(default_factory=Counter)


def names_one_file(paths: Sequence[Path], out: Path) -> bool:
    return len(paths) == 1 and not paths[0].is_dir() and bool(out.suffix) and not out.is_dir()


def pair_outputs(
    paths: Sequence[Path], out: Path, rename: Callable[[Path], Path] = Path
) -> dict[Path, Path]:
    """The output of each input file. A folder's files keep their layout."""
    if out.is_file() or (not out.exists() and out.suffix and writable_name(out) == out):
        raise DataError(f"{out} names a file, but several inputs need a folder.")
    outputs: dict[Path, Path] = {}
    for path in paths:
        holds_out = path.resolve() in out.resolve().parents
        for file in find_clouds([path]):
            if not (holds_out and out.resolve() in file.resolve().parents):  # an earlier run's
                name = file.relative_to(path) if path.is_dir() else Path(file.name)
                outputs[file] = out / rename(writable_name(name))

    inputs = {file.resolve() for file in outputs}
    written: dict[Path, Path] = {}
    for file, output in outputs.items():
        if output.resolve() in inputs:
            raise DataError(f"{output} is an input. Choose another folder for the output.")
        if (other := written.setdefault(output, file)) != file:
            raise DataError(f"{other} and {file} would both be written to {output}.")
    return outputs


def label_folder(
    engine: Engine,
    outputs: dict[Path, Path],
    out: Path,
    votes: int,
    product: Product,
    shard: tuple[int, int],
) -> FolderResult:
    config, result = engine.config, FolderResult()
    sources = [s.for_labelling(config) for s in sources_of_files(list(outputs), config.columns)]
    sources = with_footprints(sources, config, product.margin)
    manifest = _Manifest(out, engine, votes, product)
    mine = sources[shard[0] :: shard[1]]
    if shard[1] > 1:  # It may have come from the environment, unasked.
        _log.log(
            logging.INFO if mine else logging.WARNING,
            "Shard %d/%d takes %d of the %d files. If each task names its own, add --shard 0/1.",
            *(*shard, len(mine), len(sources)),
        )

    def fail(source: Source, error: Exception) -> None:
        _log.warning("%s", error)
        result.failures[source.files[0]] = str(error)

    wanted = []
    for source in mine:
        with passing_failure(fail, source):
            if manifest.has(source, outputs[source.files[0]]):
                result.skipped += 1
            else:
                product.check(source.files[0], outputs[source.files[0]], config)
                wanted.append(source)
    for mosaic in engine.label_mosaics(wanted, votes, on_error=fail, margin=product.margin):
        with passing_failure(fail, *(source for source, _ in mosaic.parts)):
            write = product.writer(mosaic)
            for source, labelling in mosaic.parts:
                path, target = source.files[0], outputs[source.files[0]]
                with passing_failure(fail, source):
                    for file in product.files(target):
                        remove_remains(file)
                    result.changes += write(labelling, path, target)
                    manifest.record(source, target)
                    result.written += 1
                    _log.info("File %d of %d: %s", result.written, len(wanted), path)
    return result


class _Manifest:
    """A line for each finished output. Lines are only appended, so processes can share the file."""

    def __init__(self, folder: Path, engine: Engine, votes: int, product: Product) -> None:
        self._folder, self._path, self._product = folder, folder / MANIFEST, product
        options = f"{votes} {product}{engine.config.model_dump_json()}"
        self._settings = hashlib.sha256(options.encode())
        for weights in engine.net.state_dict().values():
            self._settings.update(weights.cpu().numpy().tobytes())
        self._lines = set(self._path.read_bytes().splitlines()) if self._path.exists() else set()

    def has(self, source: Source, output: Path) -> bool:
        return output.exists() and self._line(source, output) in self._lines

    def record(self, source: Source, output: Path) -> None:
        with self._path.open("ab", buffering=0) as stream:
            # The first newline closes whatever a killed process left unfinished.
            stream.write(b"\n" + self._line(source, output) + b"\n")

    def _line(self, source: Source, output: Path) -> bytes:
        digest = self._settings.copy()
        for file in (*source.files, *self._product.files(output)):
            with contextlib.suppress(FileNotFoundError):
                digest.update(
                    f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}".encode(
                        errors="replace"
                    )
                )
        name = output.relative_to(self._folder).as_posix()
        return json.dumps(
            {"format_version": 1, "output": name, "digest": digest.hexdigest()}
        ).encode()
