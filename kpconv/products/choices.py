"""The options that a delivery's tiles were labelled with, which later calls need not repeat.

They are in each tile's line of the manifest, which outlasts the hidden folder of notes.
"""

import contextlib
import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic

from kpconv.data.labels import LAS_GROUND
from kpconv.io.ownership import records_of
from kpconv.model.catalogue import BUILT_IN
from kpconv.products.folder import DeliveryFolder
from kpconv.settings import Reading

FORGETS_SETTINGS = "set default"  # among a call's options
_OF_CLASSES = ("keep", "ground", "bands", "model", "set")


class Choices(pydantic.BaseModel):
    """Each is named as its option is."""

    keep: list[int] | Literal["all"] | None = None
    ground: Literal["model", "supplied"] = "model"
    bands: list[float] = [0.5, 2]
    resolution: float | None = None
    model: str = "asprs"  # a built-in one, or an absolute path
    set: dict[str, Any] = {}
    # Which of `model` and `set` were given, but are not known or not to be found any more.
    unrecorded: list[str] = []

    def after(self, given: dict[str, Any]) -> "Choices":
        """With the options of a later call. Its settings join the earlier ones."""
        asks_for_a_model = self.keep == "all" and given.keys() & {"model", "ground"}
        earlier = dict(self) | ({"keep": None} if asks_for_a_model else {})
        settings = ({} if given.get(FORGETS_SETTINGS) else self.set) | given.get("set", {})
        unrecorded = [name for name in self.unrecorded if name not in given]
        return Choices(**earlier | given | {"set": settings, "unrecorded": unrecorded})

    def differences(self, other: "Choices") -> list[str]:
        """The options by which the classes would differ."""
        names = ("keep", "set") if "all" in (self.keep, other.keep) else _OF_CLASSES
        return [name for name in names if self._effect_of(name) != other._effect_of(name)]

    def _effect_of(self, name: str) -> Any:
        if name == "set":  # The columns may have been those of the control points.
            return {key: value for key, value in self.set.items() if key != "columns"}
        return getattr(self, name)

    @property
    def reading(self) -> Reading:
        """The other settings may make sense only with the model's."""
        return Reading(**{k: v for k, v in self.set.items() if k in Reading.model_fields})

    def as_recorded(self, folder: DeliveryFolder) -> dict[str, Any]:
        """A model's path starts at the folder: a project may move, and a client gets the record."""
        recorded = self.model_dump()
        if Path(self.model).is_absolute():
            with contextlib.suppress(ValueError):  # It may be on another drive.
                way = Path(os.path.relpath(self.model, folder.path.resolve()))
                recorded["model"] = f"./{way.as_posix()}"
        return recorded


def model_named(model: str) -> str:
    """As `Choices` has it. The user's own model comes before a built-in one of its name."""
    path = Path(model)
    is_built_in = model in BUILT_IN and not (path.is_file() or (path / "checkpoints").is_dir())
    return model if is_built_in else str(path.resolve())


def choices_of(folder: DeliveryFolder, name: str) -> Choices | None:
    """None if the release that delivered the tile recorded none."""
    records = records_of(folder.laz(name))
    try:
        choices = Choices.model_validate((records[-1].job or {})["choices"])
    except (LookupError, ValueError):
        return None
    if choices.model not in BUILT_IN and "model" not in choices.unrecorded:
        choices.model = str((folder.path.resolve() / choices.model).resolve())
        if not Path(choices.model).exists():
            choices.unrecorded.append("model")
    return choices


def standing_choices(folder: DeliveryFolder, stems: Collection[str]) -> Choices:
    """Those of the newest tile; of one with the name of an input, if there is any."""

    def rank(name: str) -> tuple[bool, int]:
        # A LAZ whose heights were renewed since has the job that it was labelled with.
        runs = itertools.groupby(records_of(folder.laz(name)), lambda record: record.job)
        labelled = [next(records).time or 0 for _, records in runs]
        return folder.laz(name).stem in stems, max(labelled, default=0)

    if (newest := max(folder.names(), key=rank, default=None)) is None:
        return Choices()
    choices = choices_of(folder, newest) or Choices()
    if facts := folder.facts(newest):  # Its pixels may have changed since it was labelled.
        choices.resolution = None if facts.is_proposed else facts.resolution
    return choices


@dataclass(frozen=True)
class Asked:
    """What a call says of the tiles that are delivered already."""

    given: dict[str, Any]  # its own options, by name
    choices: Choices  # those, and the folder's for the rest
    has_edits: bool

    def left_out(self, folder: DeliveryFolder, name: str) -> list[str]:
        """The options for want of which a tile would get other classes."""
        if (own := choices_of(folder, name)) is None:
            facts = folder.facts(name)
            if facts and LAS_GROUND in facts.kept:
                return [] if "ground" in self.given or self.choices.keep == "all" else ["ground"]
            return []
        missing = own.after(self.given).differences(self.choices)
        return list(dict.fromkeys([*missing, *self.unknown(own)]))

    def unknown(self, choices: Choices) -> list[str]:
        """The options that count, and that neither the folder nor the call can supply."""
        settled = {*self.given, *(["model"] if self.choices.keep == "all" else [])}
        return [option for option in choices.unrecorded if option not in settled]

    def only_corrects(self, folder: DeliveryFolder, name: str) -> bool:
        """Whether it brings edits, and asks for no other classes in a tile."""
        own = choices_of(folder, name)
        is_other = "model" in self.given or (own and own.differences(self.choices))
        return self.has_edits and not is_other
