"""Measures a source in one pass: its labels, its fields, its extent and its spacing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.cache import ensure_entry, entry_path
from kpconv.data.frame import in_metres
from kpconv.data.labels import count_codes, has_las_labels, read_meant_codes, usable_points
from kpconv.data.source import Source
from kpconv.data.workers import map_groups
from kpconv.errors import DataError
from kpconv.geometry import nearest_neighbors
from kpconv.settings import CellSettings
from kpconv.settings.base import READING
from kpconv.settings.data import MOST_CLASSES

_SHAPES_IN_A_SAMPLE = 64
_PROBES = 500
_PROBE_NEIGHBORS = 12
_SAMPLE_STRIDE = 101  # A prime, so that it cannot match the period of a scan pattern.


@dataclass(frozen=True)
class Statistics:
    """Of a source's points, without noise and withheld ones. Lengths are metres."""

    points: int
    codes: list[tuple[int, int]]  # each label code, and its points
    las_codes: bool
    moments: dict[str, tuple[float, float]]  # each field's mean and variance; a channel is name.0
    shapes: dict[str, list[int]]  # of each field, at one point
    spacing: float  # between points on a surface; 0 if there are too few to tell
    quantiles: list[list[float]]  # (3, 101): each axis, from its lowest to its highest
    spacing_range: Sequence[float] = (0.0, 0.0)  # around the densest tenth, and the sparsest 20th
    # Seen from above, as a complex number: 0 if round and 1 for a line, at twice the line's angle.
    elongation: Sequence[float] = (0.0, 0.0)

    def span(self, axis: int) -> float:
        """The extent without the outliers."""
        return self.quantiles[axis][98] - self.quantiles[axis][2]


def measure_source(source: Source, settings: CellSettings) -> Statistics:
    path = entry_path([source], settings, READING, "statistics")
    return Statistics(**ensure_entry(path, lambda: (asdict(_measure(source, settings)), ())))


def measure_shapes(sources: Sequence[Source], settings: CellSettings) -> list[Statistics]:
    """Of an even sample of many shapes. Unless the classes are known, each has the codes of all."""
    stride = 1 + (len(sources) - 1) // _SHAPES_IN_A_SAMPLE
    measured = [_measure(source, settings) for source in sources[::stride]]
    if settings.classes:
        return measured

    def count(group: Sequence[Source]) -> Counter[int]:
        clouds = (c[usable_points(c, settings)] for source in group for c in source.read())
        return sum((count_codes(read_meant_codes(c, settings)) for c in clouds), Counter())

    def count_all() -> tuple[list[tuple[int, int]], tuple[()]]:
        codes = sum((codes for _, codes in map_groups(count, sources)), Counter[int]())
        return sorted(codes.items()), ()

    codes = ensure_entry(entry_path(sources, settings, READING, "codes"), count_all)
    return [replace(statistics, codes=codes) for statistics in measured]


def _measure(source: Source, settings: CellSettings) -> Statistics:
    codes, las_codes, spacing = Counter[int](), False, _SpacingMeter()
    samples, sizes, moments, shapes = [], [], [], {}
    for cloud in source.read():
        cloud = cloud[usable_points(cloud, settings)]
        codes += count_codes(read_meant_codes(cloud, settings))
        las_codes = has_las_labels(cloud, settings)
        if len(codes) > 100 * MOST_CLASSES:
            raise DataError(
                f"{cloud.name} has over {100 * MOST_CLASSES:,} different labels. "
                "Name the right field with --label-field."
            )
        if len(cloud):
            xyz = in_metres(cloud, settings)
            shapes = {name: list(values.shape[1:]) for name, values in cloud.fields.items()}
            spacing.add(xyz)
            samples.append(xyz[:: _SAMPLE_STRIDE if len(xyz) > 100_000 else 1].copy())
            sizes.append(len(xyz) / len(samples[-1]))
            moments.append((len(xyz), _moments(cloud)))
    if not samples:
        return Statistics(0, [], las_codes, {}, {}, 0.0, np.zeros((3, 101)).tolist())

    weights = np.repeat(sizes, [len(sample) for sample in samples])
    quantiles = [
        np.quantile(axis, np.linspace(0, 1, 101), weights=weights, method="inverted_cdf").tolist()
        for axis in np.concatenate(samples).T
    ]
    pooled = {
        name: pool_moments([(size, *part[name]) for size, part in moments])
        for name in moments[0][1]
    }
    points = sum(size for size, _ in moments)
    densest, median, sparsest = spacing.quantiles([0.1, 0.5, 0.95])
    return Statistics(
        points=points,
        codes=sorted(codes.items()),
        las_codes=las_codes,
        moments=pooled,
        shapes=shapes,
        spacing=median,
        quantiles=quantiles,
        spacing_range=(densest, sparsest),
        elongation=_elongation(np.concatenate(samples)),
    )


def _elongation(xyz: np.ndarray) -> tuple[float, float]:
    flat = xyz[:, 0] + 1j * xyz[:, 1]
    squares = np.square(flat - flat.mean())
    moment = squares.sum() / (np.abs(squares).sum() or 1)
    return float(moment.real), float(moment.imag)


def _moments(cloud: Cloud) -> dict[str, tuple[float, float]]:
    columns = {
        name if values.ndim == 1 else f"{name}.{number}": column
        for name, values in cloud.fields.items()
        if values.dtype.kind in "biuf"
        for number, column in enumerate(values.reshape(len(values), -1).T)
    }
    with np.errstate(invalid="ignore", over="ignore"):
        return {
            name: (float(known.mean(dtype=np.float64)), float(known.var(dtype=np.float64)))
            for name, values in columns.items()
            for known in [values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)]
        }


def pool_moments(parts: list[tuple[int, float, float]]) -> tuple[float, float]:
    """The mean and variance of parts that each give their size, mean and variance."""
    sizes, means, variances = np.array(parts).T
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.average(means, weights=sizes)
        return float(mean), float(np.average(variances + (means - mean) ** 2, weights=sizes))


class _SpacingMeter:
    """Follows the nearest neighbours of a few points through every chunk of a file.

    One chunk alone may hold only one of the flight lines that cross a place.
    """

    def __init__(self) -> None:
        self._probes = np.empty((0, 3))
        self._distances = np.empty((0, 0))

    def add(self, xyz: np.ndarray) -> None:
        if not len(self._probes):
            self._probes = xyz[np.random.default_rng(0).integers(len(xyz), size=_PROBES)]
            self._distances = np.empty((_PROBES, 0))
        nearest = nearest_neighbors(self._probes, xyz, min(_PROBE_NEIGHBORS + 1, len(xyz)))
        found = np.linalg.norm(xyz[nearest] - self._probes[:, None], axis=2)
        self._distances = np.sort(np.hstack([self._distances, found]))[:, : _PROBE_NEIGHBORS + 1]

    def quantiles(self, shares: list[float]) -> list[float]:
        neighbors = max(self._distances.shape[1] - 1, 1)
        return (np.quantile(self._distances[:, -1], shares) * np.sqrt(np.pi / neighbors)).tolist()
