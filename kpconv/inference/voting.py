"""How a cloud is covered when it is labelled: by a number of passes, or as some authors test."""

from typing import NamedTuple

from kpconv.errors import SettingsError
from kpconv.settings import Batching

# The farthest that a point lies from its nearest centre, in radii. A point is then in 1.6
# cylinders on average.
COVER, MOST_VOTES = 0.87, 1000
_VOTES, _INNER = 10, 0.7
# By the number of axes that count: in how many windows a point lies, where they just cover space.
_OVERLAP = {0: 1, 2: 1.21, 3: 1.46}
_WHOLE_AUGMENTATION = {
    "augment_scale": (0.99, 1.01),
    "augment_anisotropic": False,
    "augment_noise": 0,
}


class Voting(NamedTuple):
    passes: int
    settings: Batching  # its augmentation is that of the passes
    words: str  # for the scores
    protocol: str = "single"  # Only here is the first pass plain.
    inner: float | None = None  # in radii: how far from a window's centre a point still votes

    @property
    def cover(self) -> float:
        return 0.99 * self.inner if self.inner else COVER

    @property
    def work(self) -> float:
        """In single passes."""
        return self.passes * (COVER / self.cover) ** int(self.settings.crop_axes.sum())


def plan_voting(votes: int | None, settings: Batching) -> Voting:
    """Without `votes`, the model's `test_protocol` decides."""
    if votes is not None or settings.test_protocol == "single":
        passes = 1 if votes is None else votes
        if not 1 <= passes <= MOST_VOTES:
            raise SettingsError(
                f"votes must be at least 1 and at most {MOST_VOTES:,}, got {votes}."
            )
        return Voting(passes, settings, "1 vote" if passes == 1 else f"{passes} votes")
    if settings.test_protocol == "whole":
        words = f"each cloud whole, with {_VOTES} votes"
        return Voting(_VOTES, settings.replace(**_WHOLE_AUGMENTATION), words, "whole")
    if (axes := int(settings.crop_axes.sum())) == 0:
        return Voting(_VOTES, settings, f"the original's protocol of {_VOTES} votes", "original")
    words = f"the original's protocol of about {_VOTES} votes from the inner {_INNER} of the radius"
    return Voting(round(_VOTES / _OVERLAP[axes]), settings, words, "original", _INNER)
