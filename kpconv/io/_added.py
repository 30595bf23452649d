"""The fields that a prediction adds to a user's file."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

_log = logging.getLogger(__name__)

MARK = "added by kpconv"  # how a file records that a field is ours


@dataclass(frozen=True)
class Additions:
    """Values for a range of points at a time, so that a writer can stream."""

    fields: Callable[[slice], dict[str, np.ndarray]]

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
