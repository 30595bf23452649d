"""The fields that a prediction adds to a user's file."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from kpconv.cloud import match_field

_log = logging.getLogger(__name__)

MARK = "added by kpconv"  # how a file records that a field is ours


@dataclass(frozen=True)
class Additions:
    """Values for a range of points at a time, so that a writer can stream."""

    fields: Callable[[slice], dict[str, np.ndarray]]
    classes: dict[str, list[int]]
    into: str | None  # a field of the user's that takes the classes too
    merge: Callable[[np.ndarray | None, slice], np.ndarray]  # its new values, from its old ones
    as_las_1_4: bool = False  # whether an older LAS file is brought up to it, with its CRS as WKT
    crs: str | None = None  # what the output then states, in place of the input's
    by_hand: bool = False  # whether `into` takes a person's corrections, which do count as truth
    withheld: Callable[[slice], np.ndarray] | None = None  # a mask of the points that gain the flag
    replaces_earlier: bool = True  # whether the fields of an earlier prediction make way
    # Whether it is a file of ours whose `fields` are renewed, and whose other fields all stay.
    # Another program may have saved it since, without our marks.
    renews: bool = False
    fractions: Collection[str] = ()  # fields from 0 to 1, for which two digits are enough

    def changes(
        self, own: Mapping[str, np.ndarray], names: dict[str, str], points: slice
    ) -> dict[str, np.ndarray]:
        """The fields to set, given the user's `own` and the `names` that ours take."""
        changed = {}
        if self.into is not None:
            name = match_field(self.into, own) or self.into
            changed[name] = self.merge(own.get(name), points)
        if self.withheld is not None:
            name = match_field("withheld", own) or "withheld"
            changed[name] = np.where(self.withheld(points), 1, own.get(name, np.uint8(0)))
        return changed | {names[ours]: values for ours, values in self.fields(points).items()}

    def overwritten(self, names: Iterable[str], earlier: Iterable[str]) -> tuple[str, ...]:
        """Which of an output's fields hold predictions, where a reader would look for the truth."""
        name = match_field(self.into, names) if self.into and not self.by_hand else None
        return tuple(sorted({*earlier, *filter(None, [name])}))

    def names_beside(self, taken: Iterable[str], source: str) -> dict[str, str]:
        """The name that each of our fields takes among the user's own."""
        lowered = {name.lower() for name in taken}
        names = {}
        for ours in self.fields(slice(0, 0)):
            names[ours] = ours
            while names[ours].lower() in lowered:
                names[ours] = f"kp_{names[ours]}"
            if names[ours] != ours:
                _log.warning(
                    "%s has its own field %r, which is kept; ours is %r.", source, ours, names[ours]
                )
        return names


def encode_classes(classes: dict[str, list[int]]) -> str:
    """One line of ASCII."""
    return json.dumps(classes, separators=(",", ":"))


def decode_classes(text: str | bytes) -> dict[str, list[int]]:
    """Nothing, if another program has mangled the note."""
    try:
        return {name: [int(code) for code in codes] for name, codes in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return {}
