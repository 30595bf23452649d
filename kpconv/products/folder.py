"""A delivery's folder: where each tile's files lie, and the notes that its report is made from."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.errors import DataError
from kpconv.io.files import write_text
from kpconv.io.ownership import PRIVATE, Opener, State, records_of, standing_of, write_output
from kpconv.products.facts import FORMAT_VERSION as FACTS_VERSION
from kpconv.products.facts import Facts, upgrade, upgrade_3
from kpconv.products.kept_results import Caches
from kpconv.products.rasters import open_raster

RASTERS = ("dtm", "dsm", "chm")
_FAILURE_VERSION = _INPUT_VERSION = 1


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

    def rasters(self, name: str) -> list[Path]:
        """One for each of `Surfaces`."""
        return [*(self.raster(kind, name) for kind in RASTERS), self.class_raster(name)]

    def files(self, name: str) -> list[Path]:
        return [self.laz(name), *self.rasters(name), self._note(name, ".json")]

    def sums(self, name: str) -> Path:
        return self._note(name, ".sums")

    @property
    def caches(self) -> Caches:
        """No tile has a name that begins with a dot."""
        return Caches(*(self.path / PRIVATE / f".{name}" for name in Caches._fields))

    def users_rasters(self, name: str) -> list[Path]:
        """Those that may hold a user's work."""
        rasters = (self.raster(kind, name) for kind in RASTERS)
        ours = State.ABSENT, State.UNCHANGED
        return [file for file in rasters if standing_of(file, trust_time=True).state not in ours]

    def edits_taken(self, name: str, facts: Facts | None) -> list[str]:
        """The digests of the strokes that are in a tile's LAZ, unless it was put back."""
        is_as_labelled = standing_of(self.laz(name), trust_time=True).state is State.UNCHANGED
        if is_as_labelled:
            return []
        return facts.edits if facts else self.recall(name, "strokes")

    def recall(self, name: str, topic: str) -> list[str]:
        """What `remember` was last given."""
        records = records_of(self._note(name, f".{topic}"))
        return list((records[-1].job or {}).get(topic, [])) if records else []

    def remember(self, name: str, topic: str, digests: list[str]) -> None:
        """In the manifest, which outlasts the hidden folder of notes."""
        if digests != self.recall(name, topic):
            with write_output(self._note(name, f".{topic}"), self.path, {topic: digests}):
                pass

    def names(self) -> list[str]:
        """Of every LAZ that kpconv once delivered here, even if the tile's notes are lost."""
        noted = set(self._noted(".json"))
        found = map(self.name_of, (self.path / "laz").rglob("*.laz"))
        return sorted(name for name in found if name in noted or self._was_delivered(name))

    def _was_delivered(self, name: str) -> bool:
        # `predict` may have written into the folder too, but with no terrain.
        return bool(records_of(self.laz(name)) and records_of(self.raster("dtm", name)))

    def write_facts(self, name: str, facts: Facts, opener: Opener) -> None:
        self.remember(name, "strokes", facts.edits)
        with opener(self._note(name, ".json")) as stream:
            stream.write(json.dumps(facts.model_dump()).encode())

    def facts(self, name: str) -> Facts | None:
        """None if the tile is not in the folder, or its notes are lost."""
        try:
            stored = json.loads(self._note(name, ".json").read_bytes())
            if stored["format_version"] > FACTS_VERSION:
                raise DataError(f"{self.path} was delivered by a later release. Upgrade kpconv.")
            if not self.laz(name).exists():
                return None
            if stored["format_version"] == FACTS_VERSION:
                return Facts(**stored)
            if stored["format_version"] == 3:
                return upgrade_3(stored)
            with open_raster(self.class_raster(name)) as tiff:
                side, corners = tiff.res[0], np.reshape(tiff.bounds, (2, 2))
                return upgrade(stored, side, corners, tiff.crs.wkt if tiff.crs else None)
        except DataError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return None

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

    def note_input(self, name: str, source: Path) -> None:
        """So that a later call can label its own tiles together with this one."""
        with contextlib.suppress(OSError, ValueError):  # It may be on another drive.
            if self.input_of(name) != source.resolve():
                content = {"format_version": _INPUT_VERSION, "input": self._way_to(source)}
                write_text(self._note(name, ".input"), json.dumps(content))

    def input_of(self, name: str) -> Path | None:
        """Where the tile's input was last seen."""
        try:
            way = json.loads(self._note(name, ".input").read_bytes())["input"]
        except (OSError, ValueError, KeyError):
            return None
        return (self.path / way).resolve()

    def _way_to(self, source: Path) -> str:
        """From the folder, since a project may move, and a client gets the notes."""
        return os.path.relpath(source.resolve(), self.path.resolve())

    def note_outcome(self, name: str, source: Path, failure: str | None) -> None:
        """So that the report of a later call, or of another shard, lists a failure too."""
        note = self._note(name, ".failure")
        if failure is None:
            note.unlink(missing_ok=True)
        elif self.path.is_dir():
            # The report goes to a client, who has no use for our folders' names.
            reason = failure.replace(str(source), source.name).replace(f"{self.path}{os.sep}", "")
            with contextlib.suppress(OSError, ValueError):  # It may be the disk that failed.
                place = self._way_to(source)
                content = {"format_version": _FAILURE_VERSION, "input": place, "reason": reason}
                write_text(note, json.dumps(content))

    def forget_failure(self, name: str, source: Path) -> None:
        """Only if it was that of this source."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            note = self._note(name, ".failure")
            if source.samefile(self.path / json.loads(note.read_bytes())["input"]):
                note.unlink()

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
