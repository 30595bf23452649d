"""Batches for a network: epochs of random crops, or whole clouds."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import IterableDataset, get_worker_info

from kpconv.batch import Batch
from kpconv.cloud import Cloud
from kpconv.cluster import torchrun_place
from kpconv.config import Config
from kpconv.data.augmentation import Augmentation, distort
from kpconv.data.batches import prefetch, stack_crops, to_device
from kpconv.data.cache import CloudSet
from kpconv.data.cells import Role
from kpconv.data.crops import Context, Crop
from kpconv.data.labels import find_label_field
from kpconv.data.packed import open_clouds
from kpconv.data.sampling import (
    BalancedSampler,
    Potentials,
    Sampler,
    fill_batch,
    make_sampler,
)
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.data.transforms import Transform, apply_transform
from kpconv.errors import DataError, SettingsError
from kpconv.features.table import with_widths

_CPU = torch.device("cpu")
_MOST_WORKERS = 1024


class Loader(IterableDataset[Batch]):
    """The batches of one split. Iterating over it gives the next epoch, or a worker's share of it.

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
        transform: Transform | None = None,
    ) -> None:
        self.sources, self.config, self.training = sources, config, training
        self._clouds, self._more_crops, self.transform = clouds, more_crops, transform
        # Sources hold functions, so a pickle has the call that makes them again instead.
        self.remake: Callable[[], Loader] | None = None
        # A DataLoader's workers get new copies for each epoch, so they count in shared memory.
        self._next_epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu")
        with contextlib.suppress(RuntimeError):  # Where there is none, there are no workers either.
            self._next_epochs.share_memory_()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.remake is None:
            raise TypeError("Only a loader from kpconv.prepare can be pickled.")
        return self.remake, (), (self._next_epochs, self.sampler.potentials)

    def __setstate__(self, state: tuple[Tensor, Potentials | None]) -> None:
        self._next_epochs, self.sampler.potentials = state
        self._next_epochs.share_memory_()

    @property
    def clouds(self) -> CloudSet:
        if self._clouds is None:
            self._clouds = open_clouds(self.sources, self.config)
        return self._clouds

    @functools.cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.clouds, self.config)

    def __len__(self) -> int:
        config = self.config
        return config.steps_per_epoch * config.accumulate if self.training else config.val_steps

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        first, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        number = int(self._next_epochs[first])
        self._next_epochs[first::workers] = number + 1
        is_joined = distributed.is_available() and distributed.is_initialized()
        rank = distributed.get_rank() if is_joined else torchrun_place().rank
        if worker is None:
            return self.epoch(number, rank=rank)
        jobs = itertools.islice(self._jobs(number, 0, rank, _CPU), first, None, workers)
        return (job() for job in jobs)

    def epoch(
        self, number: int, skip: int = 0, rank: int = 0, device: torch.device = _CPU
    ) -> Generator[Batch, None, None]:
        """The epoch's batches, less the first `skip`."""
        return prefetch(self._jobs(number, skip, rank, device), device)

    def sample(self, seed: int = 0) -> Batch:
        """A batch with none of our augmentation. The epochs stay as they would have been."""
        sampler, rng = BalancedSampler(self.clouds, self.config), np.random.default_rng(seed)
        crops = self._transformed(fill_batch(sampler, rng, self.config), rng)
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
        crops = self._transformed(crops or fill_batch(self.sampler, rng, self.config), rng)
        if self.training:
            _check_declared_fields(crops[0], self.config)
            crops += self._more_crops(rng) if self._more_crops else []
            crops = [distort(crop, rng, self.config, self._draw_another) for crop in crops]
        augmentations = [Augmentation.draw(rng, len(crop), self.config) for crop in crops]
        return to_device(stack_crops(crops, augmentations, self.config), device)

    def _draw_another(self, rng: np.random.Generator) -> Crop:
        # Potentials depend on the order of the draws, which the threads do not keep.
        is_free = self.sampler.potentials is None
        return (self.sampler if is_free else BalancedSampler(self.clouds, self.config)).draw(rng)

    def _transformed(self, crops: list[Crop], rng: np.random.Generator) -> list[Crop]:
        """Each call has a generator of its own, so the crops are those of a run without it."""
        if self.transform is None:
            return crops
        views = [
            view
            for crop, own in zip(crops, rng.spawn(len(crops)), strict=True)
            for view in apply_transform(self.transform, crop, own, self.config, self._draw_another)
        ]
        if not views:
            raise DataError("The transform left no point in a whole batch. Keep at least one.")
        return views


def _check_declared_fields(crop: Crop, config: Config) -> None:
    for name, kind in config.field_kinds.items():
        if name not in crop.fields:
            raise SettingsError(
                f"{kind}_fields names {name!r}, which the crops lack. List it in batch_fields too, "
                "or add it in your transform."
            )


def check_loaders(*loaders: object) -> None:
    """The trainer and the tester ask for batches by their number, so that runs repeat exactly."""
    for loader in loaders:
        if getattr(type(loader), "__iter__", Loader.__iter__) is not Loader.__iter__:
            raise SettingsError(
                f"The loader is a {type(loader).__name__} with its own __iter__, which would not "
                "be called. Give the loaders that kpconv.prepare returns, and change their crops "
                "with its `transform`; or iterate over yours in a training loop of your own."
            )


def make_batch(clouds: Sequence[Cloud], config: Config) -> Batch:
    """Stack whole clouds into a batch, with the features and the pyramid that a network needs.

    Args:
        clouds: Each is subsampled to cells of `config.cell_size`, and centred on their mean.
        config: The network's settings.

    Returns:
        A batch with a row for each cell. A cloud without a label field has the label -1. Its
        `fields` are those of `config.batch_fields` that every cloud has. Its `inverse` takes a
        result back to the clouds' points, as in `net(batch)[batch.inverse]`.

    Raises:
        DataError: A cloud has no points, or lacks a field that a feature reads.
    """
    crops: list[Crop] = []
    inverses, first_row = [], 0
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
        rows = cells.point_cells.astype(np.int64) + first_row
        inverses.append(np.where(cells.point_roles == Role.UNPLACED, -1, rows))
        first_row += len(cells)
    if not crops:
        raise DataError("A batch needs at least one cloud.")
    batch = stack_crops(crops, [Augmentation()] * len(crops), config)
    return dataclasses.replace(batch, inverse=torch.from_numpy(np.concatenate(inverses)))
