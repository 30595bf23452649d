"""A delivery's folder: where each tile's files lie, and the notes that its report is made from."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io.files import write_text
from kpconv.io.ownership import PRIVATE, Opener, State, records_of, standing_of
from kpconv.products.rasters import open_raster

RASTERS = ("dtm", "dsm", "chm")
_FACTS_VERSION, _FAILURE_VERSION, _CONTROL_VERSION = 2, 1, 1

Facts = dict[str, Any]  # of one tile


@dataclass(frozen=True)
class DeliveryFolder:
    """A tile's name is its input's path within the survey, without the suffix."""

    path: Path

    def laz(self, name: str) -> Path:
        return self.path / "laz" / f"{name}.laz"

    def name_of(self, laz: Path) -> str:
        return laz.relative_to(self.path / "laz").with_suffix("").as_posix()

    def raster(self, kind: str, name: str) -> Path:
        return self.path / kind / f"{name}.tif"

    def class_raster(self, name: str) -> Path:
        return self.raster(PRIVATE, name)

    def products(self, name: str) -> list[Path]:
        return [self.laz(name), *(self.raster(kind, name) for kind in RASTERS)]

    def files(self, name: str) -> list[Path]:
        return [*self.products(name), self.class_raster(name), self._note(name, ".json")]

    def edited(self, name: str) -> list[Path]:
        states = {file: standing_of(file, trust_time=True).state for file in self.products(name)}
        return [file for file, state in states.items() if state is State.EDITED]

    def write_facts(self, name: str, facts: Facts, opener: Opener) -> None:
        with opener(self._note(name, ".json")) as stream:
            stream.write(json.dumps({"format_version": _FACTS_VERSION, **facts}).encode())

    def facts(self, name: str) -> Facts | None:
        """None if the tile is not in the folder, or its notes are lost."""
        try:
            facts = json.loads(self._note(name, ".json").read_bytes())
            with open_raster(self.class_raster(name)) as tiff:
                side = tiff.res[0]
        except (OSError, ValueError):
            return None
        if facts["format_version"] > _FACTS_VERSION:
            raise DataError(f"{self.path} was delivered by a later release. Upgrade kpconv.")
        if facts["format_version"] == 1:
            facts |= {"resolution": round(side * facts["scales"][0], 6), "is_proposed": True}
        return facts if self.laz(name).exists() else None

    def tiles(self) -> dict[str, Facts]:
        """All that the folder holds, whichever call delivered it."""
        return {name: facts for name in self._noted(".json") if (facts := self.facts(name))}

    def repeats(self, tiles: Iterable[str]) -> dict[str, str]:
        """Each tile whose input was delivered again under another name, and that name."""
        records = {name: found[-1] for name in tiles if (found := records_of(self.laz(name)))}
        by_age = sorted(records, key=lambda name: records[name].time or 0)
        contents = {name: job["input"][1] for name in by_age if (job := records[name].job)}
        newest = {content: name for name, content in contents.items()}
        return {name: newest[each] for name, each in contents.items() if newest[each] != name}

    def control(self, given: Cloud | None) -> Cloud | None:
        """The surveyed points that were last given, so that every later report has them too."""
        note = self.path / PRIVATE / "control"
        if given is not None:
            stated = {"crs": given.crs, "units": given.units, "_height_unit": given._height_unit}
            content = {"format_version": _CONTROL_VERSION, "xyz": given.xyz.tolist()}
            write_text(note, json.dumps(content | {"stated": stated}))
        elif note.exists():
            stored = json.loads(note.read_bytes())
            return Cloud(np.reshape(stored["xyz"], (-1, 3)), **stored["stated"])
        return given

    def note_outcome(self, name: str, source: Path, failure: str | None) -> None:
        """So that the report of a later call, or of another shard, lists a failure too."""
        note = self._note(name, ".failure")
        if failure is None:
            note.unlink(missing_ok=True)
        elif self.path.is_dir():
            # The report goes to a client, who has no use for our folders' names.
            reason = failure.replace(str(source), source.name).replace(f"{self.path}{os.sep}", "")
            with contextlib.suppress(OSError, ValueError):  # It may be the disk that failed.
                place = os.path.relpath(source.resolve(), self.path.resolve())
                content = {"format_version": _FAILURE_VERSION, "input": place, "reason": reason}
                write_text(note, json.dumps(content))

    def failures(self) -> dict[str, str]:
        """Why each tile failed when it was last tried, unless its input has been removed since."""
        reasons = {}
        for name in self._noted(".failure"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                note = json.loads(self._note(name, ".failure").read_bytes())
                if (self.path / note["input"]).exists():
                    reasons[name] = note["reason"]
        return reasons

    def _note(self, name: str, suffix: str) -> Path:
        return self.path / PRIVATE / f"{name}{suffix}"

    def _noted(self, suffix: str) -> list[str]:
        notes = (self.path / PRIVATE).rglob(f"*{suffix}")
        return sorted(n.relative_to(self.path / PRIVATE).with_suffix("").as_posix() for n in notes)
