"""What a folder's outputs were made from, and so whether they must be made again."""

import functools
import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError
from kpconv.inference.engine import Engine
from kpconv.io.files import stamp_of
from kpconv.io.ownership import State, digest_of, is_private, records_of, standing_of
from kpconv.settings import CellSettings
from kpconv.settings.data import PATHS


def options_digest(engine: Engine | None, config: CellSettings, options: str) -> str:
    """Of the model, of the settings that it is run with, and of a command's own `options`."""
    # Without the defaults, so that a release with one more setting does not outdate every output.
    of_no_effect = PATHS | {"columns", "check_airborne"}
    settings = config.model_dump_json(exclude=of_no_effect, exclude_defaults=True)
    digest = hashlib.sha256(f"{options} {settings}".encode(errors="backslashreplace"))
    for weights in engine.net.state_dict().values() if engine else ():
        digest.update(weights.cpu().numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class _Input:
    """A file, as it was when the run began."""

    path: Path
    size: int
    written: int
    stamp: str
    content: str = ""  # its digest, if that is on record

    @classmethod
    def of(cls, path: Path) -> "_Input":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, _short(stamp_of(path)))

    @classmethod
    def behind(cls, output: Path) -> "_Input":
        """The input that an output was made from, and now stands in for."""
        stamp, content = _last_input_of(output)
        return replace(cls.of(output), stamp=stamp, content=content)

    def described(self) -> list[str]:
        return [self.stamp, _content(self)]

    def is_in(self, descriptions: list[list[str]]) -> bool:
        """By its stamp, which saves reading it; or, since a copy has another, by its content."""
        known = {word for description in descriptions for word in description}
        return self.stamp in known or _content(self) in known


@functools.lru_cache(4096)
def _content(file: _Input) -> str:
    return file.content or digest_of(file.path)[:20]


def _last_input_of(output: Path) -> list[str]:
    """The stamp and the digest of what an output was last made from. Empty if none is recorded."""
    jobs = [record.job for record in records_of(output) if record.job]
    return list(jobs[-1]["input"]) if jobs else ["", ""]


def input_content_of(output: Path) -> str:
    """The digest of the input that an output was last made from. Empty if none is recorded."""
    return _last_input_of(output)[-1]


def digest_input(path: Path) -> str:
    """As `input_content_of` gives it. Empty if the file cannot be read."""
    try:
        return _content(_Input.of(path))
    except OSError:
        return ""


def was_made_from(output: Path, path: Path) -> bool:
    """Whether an output was last made from that file, as the file is now."""
    return path.is_file() and _was_read(_Input.of(path), [_last_input_of(output)])


def _short(text: str | Path) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


class Job:
    """One input of a run over a folder, and the files that are made of it."""

    def __init__(
        self,
        source: Source,
        files: list[Path],
        folder: Path,
        options: str,
        stand_ins: Collection[Path],
    ) -> None:
        """The `stand_ins` are outputs that are read in place of their inputs."""
        self._own, *self._neighbors = (
            _Input.behind(path) if path in stand_ins else _Input.of(path) for path in source.files
        )
        self._folder, self._options = folder, options
        self._standings = {file: standing_of(file, trust_time=True) for file in files}
        self._past = [
            standing.record.job if standing.record else None
            for standing in self._standings.values()
        ]

    def described(self, unread: Collection[Path]) -> dict[str, Any]:
        """For the manifest. It names no path. The neighbours that were `unread` had no part."""
        now = _Input.of(self._own.path)
        if (now.size, now.written) != (self._own.size, self._own.written):
            raise DataError(f"{self._own.path} changed while it was labelled. Run this again.")
        neighbors = [file.described() for file in self._neighbors if file.path not in unread]
        described = {"options": self._options, "places": self._places()}
        return described | {"input": self._own.described(), "neighbors": neighbors}

    def is_done(self, config: CellSettings, lasting: Collection[str]) -> bool:
        """Whether every file is as this run would write it."""
        is_as_asked = not self.edited() and self.was_asked_before()
        return is_as_asked and self.had_these_neighbors(config, lasting)

    def had_these_neighbors(self, config: CellSettings, lasting: Collection[str]) -> bool:
        """An input whose content is among the `lasting` ones counts even once it is gone."""
        pasts = (past["neighbors"] for past in self._past if past)
        return all(self._has_neighbors(past, config, lasting) for past in pasts)

    def was_asked_before(self) -> bool:
        """Whether every file was made from this input with these options, whatever it holds now."""
        return all(
            past and past["options"] == self._options and self._own.is_in([past["input"]])
            for past in self._past
        )

    def has_other_options(self) -> bool:
        return any(past and past["options"] != self._options for past in self._past)

    def edited(self) -> list[Path]:
        return [
            file
            for file, standing in self._standings.items()
            if standing.state is State.EDITED and not is_private(file, self._folder)
        ]

    def is_from_another_release(self) -> bool:
        public = [file for file in self._standings if not is_private(file, self._folder)]
        states = {self._standings[file].state for file in public}
        return State.UNPROVEN in states and states <= {State.UNPROVEN, State.FOREIGN}

    def state_of(self, file: Path) -> State:
        return self._standings[file].state

    def had_this_input(self, file: Path) -> bool:
        """Whether a file was first made from the input as it is now, with whatever options."""
        record = self._standings[file].record
        return bool(record and record.job and self._own.is_in([record.job["input"]]))

    def check_same_input(self) -> None:
        """An input may change, or move. One that has done both is another file of the same name."""
        others = [
            str(file)
            for file, past in zip(self._standings, self._past, strict=True)
            if past
            and not is_private(file, self._folder)
            and not set(past["places"]) & set(self._places())
            and not self._own.is_in([past["input"]])
        ]
        if others:
            raise DataError(
                f"Another file of the same name as {self._own.path} has its outputs there: "
                f"{', '.join(others)}. Rename the input, remove those, or choose another output."
            )

    def _places(self) -> list[str]:
        """Where the input lies: on the disk, and seen from the outputs, as a project may move."""
        path, folder = self._own.path.resolve(), self._folder.resolve()
        is_same_drive = path.anchor == folder.anchor
        return [_short(path), _short(os.path.relpath(path, folder) if is_same_drive else path)]

    def _has_neighbors(
        self, past: list[list[str]], config: CellSettings, lasting: Collection[str]
    ) -> bool:
        readable = [
            file for file in self._neighbors if _was_read(file, past) or _can_read(file, config)
        ]
        lacks_none = len(readable) == len(past) or all(content in lasting for _, content in past)
        return lacks_none and all(_was_read(file, past) for file in readable)


def _was_read(file: _Input, past: list[list[str]]) -> bool:
    try:
        return file.is_in(past)
    except OSError:
        return False


def _can_read(file: _Input, config: CellSettings) -> bool:
    try:
        for _ in Source.of_file(file.path, columns=config.columns).for_labelling(config).read():
            pass
    except (KPConvError, OSError):
        return False
    return True
