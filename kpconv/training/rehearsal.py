"""Simulated towns in each batch, on which a fine-tuned model must keep its old answers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kpconv.batch import IGNORED
from kpconv.data.cache import CloudSet
from kpconv.data.crops import Crop
from kpconv.data.sampling import BalancedSampler
from kpconv.datasets.simulator import CLASSES, rehearsal_sources
from kpconv.settings import Batching
from kpconv.settings.base import READING

# In place of a cloud's number. The towns are of these two kinds in turn.
BARE_TOWN, GARDEN_TOWN = -1, -2
_CROPS_IN_A_BATCH = 3


def rehearsal(settings: Batching) -> Callable[[np.random.Generator], list[Crop]]:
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
