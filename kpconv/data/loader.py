"""Batches for a network: epochs of random crops, or whole clouds."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.augmentation import Augmentation, distort
from kpconv.data.batches import prefetch, stack_crops, to_device
from kpconv.data.cache import CloudSet
from kpconv.data.crops import Context, Crop
from kpconv.data.labels import find_label_field
from kpconv.data.sampling import (
    BalancedSampler,
    Potentials,
    Sampler,
    fill_batch,
    make_sampler,
)
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.errors import DataError, SettingsError
from kpconv.features.table import with_widths

_CPU = torch.device("cpu")


class Loader:
    """The batches of one split. Iterating over it gives the next epoch.

    A batch depends only on the seed, the rank, the epoch, the step and the potentials that the
    epoch began with; never on timing or on threads.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        config: Config,
        training: bool,
        clouds: CloudSet | None = None,
        more_crops: Callable[[np.random.Generator], list[Crop]] | None = None,
    ) -> None:
        self.sources, self.config, self.training = sources, config, training
        self._clouds, self._more_crops = clouds, more_crops
        self._epochs_iterated = 0

    @property
    def clouds(self) -> CloudSet:
        if self._clouds is None:
            self._clouds = CloudSet(self.sources, self.config)
        return self._clouds

    @functools.cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.clouds, self.config)

    def __len__(self) -> int:
        config = self.config
        return config.steps_per_epoch * config.accumulate if self.training else config.val_steps

    def __iter__(self) -> Iterator[Batch]:
        self._epochs_iterated += 1
        return self.epoch(self._epochs_iterated - 1)

    def epoch(
        self, number: int, skip: int = 0, rank: int = 0, device: torch.device = _CPU
    ) -> Generator[Batch, None, None]:
        """The epoch's batches, less the first `skip`."""
        return prefetch(self._jobs(number, skip, rank, device), device)

    def sample(self, seed: int = 0) -> Batch:
        """A batch that is not augmented, and leaves the epochs as they would have been."""
        sampler = BalancedSampler(self.clouds, self.config)
        crops = fill_batch(sampler, np.random.default_rng(seed), self.config)
        return stack_crops(crops, [Augmentation()] * len(crops), self.config)

    def copy_potentials(self) -> Potentials | None:
        return copy.deepcopy(self.sampler.potentials)

    def _jobs(
        self, epoch: int, skip: int, rank: int, device: torch.device
    ) -> Iterator[Callable[[], Batch]]:
        in_order = self.sampler.potentials is not None
        for step in range(len(self)):
            rng = np.random.default_rng([self.config.seed, self.training, rank, epoch, step])
            crops = fill_batch(self.sampler, rng, self.config) if in_order else None
            if step >= skip:
                yield functools.partial(self._build, crops, rng, device)

    def _build(
        self, crops: list[Crop] | None, rng: np.random.Generator, device: torch.device
    ) -> Batch:
        crops = crops or fill_batch(self.sampler, rng, self.config)
        crops += self._more_crops(rng) if self._more_crops else []
        if self.training:
            crops = [distort(crop, rng, self.config) for crop in crops]
        augmentations = [Augmentation.draw(rng, len(crop), self.config) for crop in crops]
        return to_device(stack_crops(crops, augmentations, self.config), device)


def check_loaders(*loaders: object) -> None:
    """The trainer and the tester ask for batches by their number, so that runs repeat exactly."""
    for loader in loaders:
        if getattr(type(loader), "__iter__", Loader.__iter__) is not Loader.__iter__:
            raise SettingsError(
                f"The loader is a {type(loader).__name__} with its own __iter__, which would not "
                "be called. Give the loaders that kpconv.prepare returns, or iterate over yours "
                "in a training loop of your own."
            )


def make_batch(clouds: Sequence[Cloud], config: Config) -> Batch:
    """Stack whole clouds into a batch, with the features and the pyramid that a network needs.

    Args:
        clouds: Each is subsampled to cells of `config.cell_size`, and centred on their mean.
        config: The network's settings.

    Returns:
        A batch with a row for each cell. A cloud without a label field has the label -1. Its
        `fields` are those of `config.batch_fields` that every cloud has.

    Raises:
        DataError: A cloud has no points, or lacks a field that a feature reads.
    """
    crops: list[Crop] = []
    for number, cloud in enumerate(clouds):
        shapes = {name: values.shape[1:] for name, values in cloud.fields.items()}
        config = config.replace(features=with_widths(config.features, shapes))
        labelled = bool(config.classes and find_label_field(cloud, config))
        cells, _ = subsample_source(Source.of_cloud(cloud), config, labelled)
        if len(cells) == 0:
            raise DataError(f"{cloud.name} has no points to put in a batch.")
        centre = cells.xyz.mean(axis=0)
        context = Context(cells.context_xyz - centre, cells.context_channels)
        arrays = cells.xyz - centre, cells.channels, cells.labels, np.ones(len(cells))
        around = context if config.has_context else None
        fields = cells.fields_by_name
        crops.append(Crop(number, np.arange(len(cells)), centre, *arrays, around, fields))
    if not crops:
        raise DataError("A batch needs at least one cloud.")
    return stack_crops(crops, [Augmentation()] * len(crops), config)
