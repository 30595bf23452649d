"""Predicting many files: each once, whichever process or attempt gets to it."""

import functools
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
from kpconv.inference.jobs import Job, options_digest
from kpconv.inference.labelling import Labelling
from kpconv.inference.mosaics import with_footprints
from kpconv.inference.output import CodeChanges
from kpconv.io.files import remove_remains
from kpconv.io.finding import find_clouds
from kpconv.io.formats import writable_name
from kpconv.io.ownership import Opener, check_replaceable, is_private, records_of, write_output

_log = logging.getLogger(__name__)

Writer = Callable[[Labelling, Path, Path, Opener], CodeChanges]  # takes an input and its output


class Product(Protocol):
    """What is made of each file. Its text form must change with whatever changes the result."""

    @property
    def margin(self) -> float:
        """How many metres of the adjoining files it needs labelled too."""

    @property
    def joins_overlaps(self) -> bool:
        """Whether georeferenced files that cover the same land are one scene."""

    def takes_up(self, path: Path, out: Path, config: Config) -> bool:
        """Whether what another release made of an input can stand for what this run would."""

    def check(self, path: Path, out: Path, config: Config) -> None:
        """Refuse, before any work, what could not be written."""

    def files(self, out: Path) -> list[Path]:
        """All that is written for one input, `out` last."""

    def writer(self, mosaic: Mosaic) -> Writer: ...


@dataclass
class FolderResult:
    inputs: list[Path] = field(default_factory=list)  # that fell to this process
    written: int = 0
    skipped: int = 0
    kept: int = 0  # inputs whose outputs may hold edits, and are left as they are
    left: int = 0  # inputs that fell to other processes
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
    earlier, folders = Counter[Path](), [path for path in paths if path.is_dir()]
    for file in find_clouds(paths):
        named = next((folder for folder in folders if file.is_relative_to(folder)), None)
        if named and (folder := _output_folder_of(file, named, out)):
            earlier[folder] += 1
        else:
            name = file.relative_to(named) if named else Path(file.name)
            outputs[file] = out / rename(writable_name(name))
    for folder, count in earlier.items():
        if folder != out:
            _log.info("Skipped %d in %s, which kpconv wrote.", count, folder)
    if not outputs:
        names = ", ".join(map(str, earlier))
        raise DataError(f"There are only kpconv's own outputs, in {names}. Name that to use them.")

    inputs = {file.resolve() for file in outputs}
    written: dict[Path, Path] = {}
    for file, output in outputs.items():
        if output.resolve() in inputs:
            raise DataError(f"{output} is an input. Choose another folder for the output.")
        if (other := written.setdefault(output, file)) != file:
            raise DataError(f"{other} and {file} would both be written to {output}.")
    return outputs


def _output_folder_of(file: Path, named: Path, out: Path) -> Path | None:
    """The output folder, of this run or an earlier one, that holds a file below `named`."""
    folders = [out] if file.resolve().is_relative_to(out.resolve()) else []
    # A single file's record has no job. One of another version was always a folder's.
    folders += [record.folder for record in records_of(file) if record.job or not record.sha256]
    return next((f for f in folders if named.resolve() in f.resolve().parents), None)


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
    sources = with_footprints(sources, config, product.margin, product.joins_overlaps)
    options = options_digest(engine, f"{votes} {product}")
    mine = sources[shard[0] :: shard[1]]
    result.inputs = [source.files[0] for source in mine]
    result.left = len(sources) - len(mine)
    if shard[1] > 1:  # It may have come from the environment, unasked.
        _log.log(
            logging.INFO if mine else logging.WARNING,
            "Shard %d/%d takes %d of the %d files. If each task names its own, add --shard 0/1.",
            *(*shard, len(mine), len(sources)),
        )

    def fail(source: Source, error: Exception) -> None:
        _log.warning("%s", error)
        result.failures[source.files[0]] = str(error)

    wanted, jobs = [], {}
    for source in mine:
        path, target = source.files[0], outputs[source.files[0]]
        with passing_failure(fail, source):
            job = jobs[path] = Job(source, product.files(target), out, options)
            if job.is_done(config):
                result.skipped += 1
            elif job.edited() and job.was_asked_before():
                names = ", ".join(map(str, job.edited()))
                _log.warning("Edited, so all that was made of %s is left as it is: %s", path, names)
                result.kept += 1
            elif job.is_from_another_release() and product.takes_up(path, target, config):
                _log.warning(
                    "%s is from another release, and may hold edits, so it is left as it is. "
                    "To make it again, remove it and the other files of its name.",
                    target,
                )
                result.kept += 1
            else:
                job.check_same_input()
                product.check(path, target, config)
                _check_files(product.files(target), out)
                wanted.append(source)
    for mosaic in engine.label_mosaics(wanted, votes, on_error=fail, margin=product.margin):
        with passing_failure(fail, *(source for source, _ in mosaic.parts)):
            write = product.writer(mosaic)
            for source, labelling in mosaic.parts:
                path, target = source.files[0], outputs[source.files[0]]
                with passing_failure(fail, source):
                    _check_files(product.files(target), out)
                    for file in product.files(target):
                        remove_remains(file)
                    described = jobs[path].described(mosaic.unread)
                    opener = functools.partial(write_output, folder=out, job=described)
                    result.changes += write(labelling, path, target, opener)
                    result.written += 1
                    _log.info("File %d of %d: %s", result.written, len(wanted), path)
    return result


def _check_files(files: list[Path], out: Path) -> None:
    """All of an input's files at once, so that none is replaced if another cannot be."""
    check_replaceable(*(file for file in files if not is_private(file, out)))
