"""The crops in each batch on which a fine-tuned model must keep its old answers.

They are of simulated towns, and of the user's own land away from the labels.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kpconv.batch import IGNORED
from kpconv.config import Config
from kpconv.data.cache import CloudSet
from kpconv.data.crops import Crop
from kpconv.data.sampling import BalancedSampler, CloudSampler
from kpconv.datasets.simulator import CLASSES, rehearsal_sources
from kpconv.settings import Batching
from kpconv.settings.base import READING

# In place of a cloud's number. The towns are of these two kinds in turn.
BARE_TOWN, GARDEN_TOWN = -1, -2
_CROPS_IN_A_BATCH = 3
_CANDIDATES = 50  # from which to choose a cell that is like a labelled one

Draw = Callable[[np.random.Generator], list[Crop]]


def are_painted(config: Config, counts: np.ndarray) -> bool:
    """Whether the labels are of a few chosen things, given the points of each label.

    Patches in which everything is labelled show for themselves where each class ends.
    """
    return bool(config.edits or np.count_nonzero(counts) == 1)


def crops_to_remember(config: Config, own: CloudSet) -> Draw | None:
    """What draws the crops that a batch has besides its labelled ones, if it has any."""
    draws = [rehearsal(config)] if config.rehearse else []
    if config.remember and are_painted(config, own.class_points):
        draws.append(_unlabelled_land(own, config))
    return (lambda rng: [crop for draw in draws for crop in draw(rng)]) if draws else None


def _unlabelled_land(clouds: CloudSet, settings: Batching) -> Draw:
    """One crop from anywhere, and one around something that could be taken for a labelled thing.

    Without them, a model that is taught sheds never sees the house that it should leave alone.
    """
    anywhere, labelled = CloudSampler(clouds, settings), BalancedSampler(clouds, settings)

    def draw(rng: np.random.Generator) -> list[Crop]:
        crop = labelled.draw(rng)
        cells, example = clouds[crop.cloud], rng.choice(crop.channels[crop.labels != IGNORED])
        rows = rng.integers(len(cells), size=_CANDIDATES)
        unlikeness = np.linalg.norm(cells.channels[rows] - example, axis=1)
        row = rows[np.where(cells.labels[rows] == IGNORED, unlikeness, np.inf).argmin()]
        return [anywhere.draw(rng), cells.crop(crop.cloud, cells.xyz[row], settings)]

    return draw


def rehearsal(settings: Batching) -> Draw:
    """What draws a batch's crops of the towns. Their labels only steer them to the rarer things."""
    given = settings.model_dump(include=set(Batching.model_fields) - Batching.that_shape(READING))
    towns = CloudSet(rehearsal_sources(), Batching(**given, classes=CLASSES))
    sampler = BalancedSampler(towns, settings)

    def draw(rng: np.random.Generator) -> list[Crop]:
        return [
            replace(
                crop,
                cloud=GARDEN_TOWN if crop.cloud % 2 else BARE_TOWN,
                labels=np.full(len(crop), IGNORED),
            )
            for crop in [sampler.draw(rng) for _ in range(_CROPS_IN_A_BATCH)]
        ]

    return draw
