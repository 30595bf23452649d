"""Where the next crop goes."""

from typing import Protocol

import numpy as np

from kpconv.data.cache import CloudSet
from kpconv.data.cells import Cells
from kpconv.data.crops import Crop
from kpconv.geometry import grid_subsample
from kpconv.io.disk import release, row_slices
from kpconv.settings import Batching
from kpconv.specs import BUCKET_IN_CELLS

_MOST_CROPS_IN_A_BATCH = 16  # times crops_per_batch; lone points would never fill the budget
_MOST_WIDENING = 6  # of a crop in a sparse cloud, which would otherwise hold a few points

Potentials = dict[int, np.ndarray]


class Sampler(Protocol):
    # The state that earlier crops left. None if draws are independent of each other.
    potentials: Potentials | None

    def draw(self, rng: np.random.Generator) -> Crop: ...

    def accept(self, crop: Crop) -> None: ...


def make_sampler(clouds: CloudSet, settings: Batching) -> Sampler:
    kinds = {"tempered": TemperedSampler, "balanced": BalancedSampler, "clouds": CloudSampler}
    return kinds.get(settings.sampling, PotentialSampler)(clouds, settings)


def fill_batch(sampler: Sampler, rng: np.random.Generator, settings: Batching) -> list[Crop]:
    """Crops up to the point budget; always at least one."""
    crops: list[Crop] = []
    points = 0
    while len(crops) < _MOST_CROPS_IN_A_BATCH * settings.crops_per_batch:
        crop = sampler.draw(rng)
        points += len(crop)
        if crops and points > settings.batch_points:
            break
        sampler.accept(crop)
        crops.append(crop)
    return crops


def _crop_near(
    clouds: CloudSet,
    cloud: int,
    row: int,
    rng: np.random.Generator,
    settings: Batching,
    widening: float = 1,
) -> Crop:
    """The jitter is clipped so that the point stays inside: no crop is empty."""
    cells, radius = clouds[cloud], settings.crop_radius * widening
    jitter = np.clip(rng.normal(scale=radius / 10, size=3), -radius / 2, radius / 2)
    return cells.crop(cloud, cells.xyz[row] + jitter, settings, radius)


def _pick(weights: np.ndarray, rng: np.random.Generator) -> int:
    totals = np.cumsum(weights)
    return int(np.searchsorted(totals, rng.integers(totals[-1]), side="right"))


class BalancedSampler:
    """Centres each crop near a point of a class that is drawn evenly from those present."""

    potentials: Potentials | None = None

    def __init__(self, clouds: CloudSet, settings: Batching) -> None:
        self._clouds, self._settings = clouds, settings
        self._is_present = clouds.class_cells.sum(axis=0) > 0

    def draw(self, rng: np.random.Generator) -> Crop:
        label = _pick(self._is_present, rng)
        weights = self._clouds.class_cells[:, label]
        # Whole shapes count alike, whatever their size.
        cloud = _pick(weights if self._settings.crop_axes.any() else weights > 0, rng)
        row = _cell_with(self._clouds[cloud], label, rng)
        return _crop_near(self._clouds, cloud, row, rng, self._settings)

    def accept(self, crop: Crop) -> None:
        pass


class TemperedSampler(BalancedSampler):
    """For unlike surveys. A file's label is drawn by the square root of its cells, so that neither
    a large file nor a common class drowns the rest.
    """

    def draw(self, rng: np.random.Generator) -> Crop:
        counts = self._clouds.class_cells
        cloud, label = divmod(_pick(np.sqrt(counts).astype(int).ravel(), rng), counts.shape[1])
        cells, widening = self._clouds[cloud], 1.0
        if self._settings.has_context:  # Its results do not depend on the size of the crop.
            covered = len(cells) / (len(cells.buckets) * BUCKET_IN_CELLS**2)
            widening = float(np.clip(covered**-0.5, 1, _MOST_WIDENING))
        row = _cell_with(cells, label, rng)
        return _crop_near(self._clouds, cloud, row, rng, self._settings, widening)


class CloudSampler(BalancedSampler):
    """Draws a cloud evenly, and then any of its cells."""

    def draw(self, rng: np.random.Generator) -> Crop:
        cloud = _pick(self._clouds.sizes > 0, rng)
        row = int(rng.integers(self._clouds.sizes[cloud]))
        return _crop_near(self._clouds, cloud, row, rng, self._settings)


def _cell_with(cells: Cells, label: int, rng: np.random.Generator) -> int:
    _, _, start, end = cells.buckets[_pick(cells.bucket_counts[:, label], rng)]
    return start + rng.choice(np.flatnonzero(cells.labels[start:end] == label))


class PotentialSampler:
    """Centres each crop where the fewest have been, so that crops cover the clouds evenly.

    Only a sparse set of cells are candidates for a centre, and each has a potential that every
    crop over it raises. A cloud's candidates are found when it is first drawn.
    """

    def __init__(self, clouds: CloudSet, settings: Batching) -> None:
        self._clouds, self._settings = clouds, settings
        self._candidates: dict[int, np.ndarray] = {}
        self.potentials = {}

    @property
    def potentials(self) -> Potentials | None:
        return self._potentials

    @potentials.setter
    def potentials(self, potentials: Potentials | None) -> None:
        self._potentials = potentials or {}
        self._lowest = np.where(self._clouds.sizes > 0, 0.0, np.inf)
        for cloud, values in self._potentials.items():
            self._lowest[cloud] = values.min()

    def candidates(self, cloud: int) -> np.ndarray:
        """Rows of the cloud's cells, in ascending order."""
        if cloud not in self._candidates:
            xyz, parts = self._clouds[cloud].xyz, []
            counted = self._settings.crop_axes
            for rows in row_slices(len(xyz)):
                coarse = grid_subsample(xyz[rows] * counted, self._settings.crop_radius / 10)
                parts.append(rows.start + np.sort(np.unique(coarse.inverse, return_index=True)[1]))
                release(xyz)
            self._candidates[cloud] = np.concatenate(parts).astype(np.int32)
        return self._candidates[cloud]

    def draw(self, rng: np.random.Generator) -> Crop:
        cloud = _pick(self._lowest == self._lowest.min(), rng)
        candidates = self.candidates(cloud)
        if cloud not in self._potentials:
            self._potentials[cloud] = 1e-3 * rng.random(len(candidates), np.float32)
            self._lowest[cloud] = self._potentials[cloud].min()
        row = candidates[self._potentials[cloud].argmin()]
        return _crop_near(self._clouds, cloud, row, rng, self._settings)

    def accept(self, crop: Crop) -> None:
        candidates, potentials = self.candidates(crop.cloud), self._potentials[crop.cloud]
        places = np.searchsorted(candidates, crop.rows.astype(np.int32)).clip(
            max=len(candidates) - 1
        )
        hit = candidates[places] == crop.rows
        potentials[places[hit]] += crop.closeness[hit]
        self._lowest[crop.cloud] = potentials.min()
