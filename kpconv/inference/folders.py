"""Labelling many files: each once, whichever process or attempt gets to it."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from kpconv.config import Config
from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError
from kpconv.inference.driver import Product, Run
from kpconv.inference.engine import Engine
from kpconv.inference.instance_numbers import numbering_of, with_survey_numbers
from kpconv.inference.jobs import Job, options_digest
from kpconv.inference.labelling import Mosaic
from kpconv.inference.mosaics import shard_of
from kpconv.inference.outcome import Outcome
from kpconv.io.files import remove_remains
from kpconv.io.finding import find_clouds
from kpconv.io.formats import is_las, writable_name
from kpconv.io.ownership import (
    Opener,
    State,
    check_replaceable,
    is_private,
    records_of,
    standing_of,
    write_output,
)

_log = logging.getLogger(__name__)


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


class FolderRun(Run):
    """Does its shard's files, unless they are done or edited, and passes over those that fail."""

    def __init__(
        self,
        engine: Engine | Config,
        outputs: dict[Path, Path],
        product: Product,
        votes: int,
        folder: Path,
        shard: tuple[int, int],
    ) -> None:
        super().__init__(engine, outputs, product, votes)
        self.folder, self._shard, self._jobs = folder, shard, dict[Path, Job]()
        self.inputs = list[Path]()  # that fall to this process
        self._stand_ins = {path for path, out in outputs.items() if path == out}
        self.outcome = Outcome(folder)
        self.recorded: dict[str, Any] = {}  # in the manifest, with each job
        numbering = numbering_of(folder) if self.config.instance_sizes else ""
        self._options = options_digest(self.engine, self.config, f"{votes} {product}{numbering}")

    def has_labelled(self, out: Path) -> bool:
        """Whether any process has written that output with these options, or a user has since."""
        state, record = standing_of(out, trust_time=True)
        if state is State.UNCHANGED and record and record.job:
            return str(record.job["options"]).startswith(self._options)
        return state is not State.ABSENT

    def still_to_do(self, sources: Sequence[Source]) -> Sequence[Source]:
        (index, count), wanted = self._shard, []
        own = shard_of(sources, index, count)
        self.inputs = [source.files[0] for source in own]
        self.outcome.others = len(sources) - len(own)
        if count > 1:  # It may have come from the environment, unasked.
            _log.log(
                logging.INFO if self.inputs else logging.WARNING,
                "Shard %d/%d takes %d of the %d files. If each task names its own, "
                "add --shard 0/1.",
                *(index, count, len(self.inputs), len(sources)),
            )
        for source in own:
            with self.attempting(source):
                if self._must_do(source, job := self._job_of(source)):
                    self._jobs[source.files[0]] = job
                    wanted.append(source)
        return wanted

    def _job_of(self, source: Source) -> Job:
        # Only a table reads `columns`, which may be given for the control points alone.
        columns = [] if is_las(source.files[0]) else self.config.columns
        options = " ".join([self._options, *columns])
        return Job(source, self._files_of(source), self.folder, options, self._stand_ins)

    def numbered(self, mosaic: Mosaic) -> Mosaic:
        return with_survey_numbers(mosaic, self.folder)

    def _must_do(self, source: Source, job: Job) -> bool:
        path, out, config = source.files[0], self.outputs[source.files[0]], self.config
        if job.is_done(config, self._lasting_inputs()):
            self.outcome.done.add(out)
        elif self._holds_corrections(path, out, job):
            if self._asks_for_other_classes(out, job):
                _log.warning(
                    "%s holds corrections, so it keeps its classes under the new model or options. "
                    "To label it again, move it away.",
                    out,
                )
            self.outcome.done.add(out)
        elif self._keeps_its_classes(path, out, job):
            self.outcome.done.add(out)
        elif job.edited() and job.was_asked_before():
            names = ", ".join(map(str, job.edited()))
            _log.warning("Edited, so all that was made of %s is left as it is: %s", path, names)
            self.outcome.left_alone.add(out)
        elif job.is_from_another_release() and self.product.takes_up(path, out, config):
            _log.warning(
                "%s is from another release, and may hold edits, so it is left as it is. "
                "Remove the rasters of its name to have them made from its classes, and itself "
                "too to have it labelled again.",
                out,
            )
            self.outcome.left_alone.add(out)
        else:
            job.check_same_input()
            if job.has_other_options():
                _log.info("%s is done again: the model or an option has changed.", path)
            self.product.check(path, out, config)
            self._check_replaceable(source)
            return True
        return False

    def _lasting_inputs(self) -> Collection[str]:
        """The digests of those that stay part of the scene when they are removed."""
        return ()

    def _asks_for_other_classes(self, out: Path, job: Job) -> bool:
        return job.has_other_options()

    def _keeps_its_classes(self, path: Path, out: Path, job: Job) -> bool:
        """Whether an output stays, though this run would make another."""
        return False

    def _holds_corrections(self, path: Path, out: Path, job: Job) -> bool:
        """Whether the classes in the output are now the user's, and those of this very input."""
        if not self.product.follows_edits or job.is_from_another_release():
            return False
        if job.state_of(out) is State.UNPROVEN:
            return self.product.takes_up(path, out, self.config)
        return job.state_of(out) is State.EDITED and job.had_this_input(out)

    @contextlib.contextmanager
    def attempting(self, *sources: Source) -> Iterator[None]:
        try:
            yield
        except (KPConvError, OSError) as error:
            _log.warning("%s", error)
            self.failures |= {source.files[0]: str(error) for source in sources}

    @contextlib.contextmanager
    def writing(self, source: Source, unread: Collection[Path]) -> Iterator[Opener]:
        self._check_replaceable(source)
        for file in self._files_of(source):
            remove_remains(file)
        job = self._jobs[source.files[0]].described(unread) | self.recorded
        yield functools.partial(write_output, folder=self.folder, job=job)
        self.outcome.written.add(self.outputs[source.files[0]])
        count = len(self.outcome.written)
        _log.info("File %d of %d: %s", count, len(self._jobs), source.files[0])

    def _files_of(self, source: Source) -> list[Path]:
        return self.product.files(self.outputs[source.files[0]])

    def _check_replaceable(self, source: Source) -> None:
        """All of an input's files at once, so that none is replaced if another cannot be."""
        check_replaceable(
            *(f for f in self._files_of(source) if not is_private(f, self.folder)),
            folder=self.folder,
        )
