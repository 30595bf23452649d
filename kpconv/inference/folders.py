"""Predicting many files: each once, whichever process or attempt gets to it."""

import contextlib
import glob
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kpconv.data.source import Source, sources_of_files
from kpconv.errors import DataError, SettingsError
from kpconv.inference.engine import Engine, passing_failure
from kpconv.inference.mosaics import with_footprints
from kpconv.inference.output import CodeChanges, Output
from kpconv.io.formats import find_clouds, writable_name

_log = logging.getLogger(__name__)

MANIFEST = ".kpconv-manifest.jsonl"


@dataclass
class FolderResult:
    written: int = 0
    skipped: int = 0
    failures: dict[Path, str] = field(default_factory=dict)
    changes: CodeChanges = field(default_factory=Counter)


def names_one_file(paths: Sequence[Path], out: Path) -> bool:
    return len(paths) == 1 and not paths[0].is_dir() and bool(out.suffix) and not out.is_dir()


def pair_outputs(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """The output of each input file. A folder's files keep their layout."""
    if out.is_file() or (not out.exists() and out.suffix and writable_name(out) == out):
        raise DataError(f"{out} names a file, but several inputs need a folder.")
    outputs: dict[Path, Path] = {}
    for path in paths:
        holds_out = path.resolve() in out.resolve().parents
        for file in find_clouds([path]):
            if not (holds_out and out.resolve() in file.resolve().parents):  # an earlier run's
                name = file.relative_to(path) if path.is_dir() else Path(file.name)
                outputs[file] = out / writable_name(name)

    inputs = {file.resolve() for file in outputs}
    written: dict[Path, Path] = {}
    for file, output in outputs.items():
        if output.resolve() in inputs:
            raise DataError(f"{output} is an input. Choose another folder for the output.")
        if (other := written.setdefault(output, file)) != file:
            raise DataError(f"{other} and {file} would both be written to {output}.")
    return outputs


def choose_shard(text: str | None) -> tuple[int, int]:
    """From I/N, or else from torchrun or a Slurm array. I counts from 0."""
    env = os.environ
    if text is None and "RANK" in env and "WORLD_SIZE" in env:
        text = f"{env['RANK']}/{env['WORLD_SIZE']}"
    elif text is None and "SLURM_ARRAY_TASK_ID" in env and "SLURM_ARRAY_TASK_COUNT" in env:
        offset = int(env["SLURM_ARRAY_TASK_ID"]) - int(env.get("SLURM_ARRAY_TASK_MIN", 0))
        text = (
            f"{offset // int(env.get('SLURM_ARRAY_TASK_STEP', 1))}/{env['SLURM_ARRAY_TASK_COUNT']}"
        )
    index, _, count = (text or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise SettingsError(f"--shard needs the form I/N, with I from 0 to N - 1, got {text!r}.")
    return int(index), int(count)


def label_folder(
    engine: Engine,
    outputs: dict[Path, Path],
    out: Path,
    votes: int,
    output: Output,
    shard: tuple[int, int],
) -> FolderResult:
    config, result = engine.config, FolderResult()
    sources = with_footprints(sources_of_files(list(outputs), config.columns), config)
    manifest = _Manifest(out, engine, f"{votes} {output}")
    mine = sources[shard[0] :: shard[1]]
    if shard[1] > 1:  # It may have come from the environment, unasked.
        _log.info("Shard %d/%d takes %d of the %d files.", *shard, len(mine), len(sources))

    def fail(source: Source, error: Exception) -> None:
        _log.warning("%s", error)
        result.failures[source.files[0]] = str(error)

    wanted = []
    for source in mine:
        with passing_failure(fail, source):
            if manifest.has(source, outputs[source.files[0]]):
                result.skipped += 1
            else:
                output.check(source.files[0], outputs[source.files[0]], config)
                wanted.append(source)
    for source, labelling in engine.label_all(wanted, votes, on_error=fail):
        path, target = source.files[0], outputs[source.files[0]]
        with passing_failure(fail, source):
            for remains in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
                remains.unlink(missing_ok=True)
            result.changes += output.write(labelling, path, target)
            manifest.record(source, target)
            result.written += 1
            _log.info("File %d of %d: %s", result.written, len(wanted), path)
    return result


class _Manifest:
    """A line for each finished output. Lines are only appended, so processes can share the file."""

    def __init__(self, folder: Path, engine: Engine, options: str) -> None:
        self._folder, self._path = folder, folder / MANIFEST
        self._settings = hashlib.sha256((options + engine.config.model_dump_json()).encode())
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
        for file in (*source.files, output):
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
