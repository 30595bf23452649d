"""The options that a delivery's tiles were labelled with, which later calls need not repeat.

They are in each tile's line of the manifest, which outlasts the hidden folder of notes.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from kpconv.data.labels import LAS_GROUND
from kpconv.io.ownership import records_of
from kpconv.products.folder import DeliveryFolder

_OF_CLASSES = ("keep", "ground", "bands")


class Choices(pydantic.BaseModel):
    keep: list[int] | Literal["all"] | None = None
    ground: Literal["model", "supplied"] = "model"
    bands: list[float] = [0.5, 2]
    resolution: float | None = None
    # Which of `model` and `set` were given. Their values may be paths, which a client must not get.
    unrecorded: list[str] = []

    def after(self, given: dict[str, Any]) -> "Choices":
        """With the options of a later call."""
        asks_for_a_model = self.keep == "all" and given.keys() & {"model", "ground"}
        earlier = dict(self) | ({"keep": None} if asks_for_a_model else {})
        unrecorded = [n for n in ("model", "set") if given.get(n, "asprs") != "asprs"]
        return Choices(**earlier | given | {"unrecorded": unrecorded})

    def differences(self, other: "Choices") -> list[str]:
        """The options by which the classes would differ."""
        names = ("keep",) if "all" in (self.keep, other.keep) else _OF_CLASSES
        return [name for name in names if getattr(self, name) != getattr(other, name)]


def choices_of(folder: DeliveryFolder, name: str) -> Choices | None:
    """None if the release that delivered the tile recorded none."""
    records = records_of(folder.laz(name))
    try:
        return Choices.model_validate((records[-1].job or {})["choices"])
    except (LookupError, ValueError):
        return None


def standing_choices(folder: DeliveryFolder, stems: Collection[str]) -> Choices:
    """Those of the newest tile; of one with the name of an input, if there is any."""

    def rank(name: str) -> tuple[bool, int]:
        times = [record.time or 0 for record in records_of(folder.laz(name))]
        return folder.laz(name).stem in stems, max(times, default=0)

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
        if self.has_edits and self.choices.keep != "all":
            missing += [option for option in own.unrecorded if option not in self.given]
        return missing

    def only_corrects(self, folder: DeliveryFolder, name: str) -> bool:
        """Whether it brings edits, and asks for no other classes in a tile."""
        own = choices_of(folder, name)
        is_other = "model" in self.given or (own and own.differences(self.choices))
        return self.has_edits and not is_other
