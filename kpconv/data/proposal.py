"""Settings proposed from the training data: from its statistics, then from a sample of crops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import match_field
from kpconv.config import Config
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.cache import CloudSet
from kpconv.data.crops import Crop
from kpconv.data.labels import LAS_CLASS_NAMES, LAS_NO_LABEL
from kpconv.data.sampling import make_sampler
from kpconv.data.statistics import Statistics, pool_moments
from kpconv.errors import DataError
from kpconv.features.table import FEATURES, Feature, find_feature, scaled_names, with_widths
from kpconv.settings import Batching
from kpconv.specs import SHAPE_TASKS

_CELLS_IN_A_RADIUS = 33
_LOCAL, _CELLS_IN_A_LOCAL_RADIUS = "kpconvd_local", 20  # It sees less far.
_UNEVEN_SPACING = 4  # Dense airborne scans reach 3, and streets begin at 5.
_SHORT_STREET = 1_000_000  # points
_ROUND_SIZES = np.outer(10.0 ** np.arange(-4, 4), [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel()


def propose(measured: Sequence[Statistics], config: Config) -> Config:
    """Fill in the cell, the classes, the features and the radius, unless they were given."""
    measured = [statistics for statistics in measured if statistics.points]
    if not measured:
        raise DataError("The training data holds no points.")
    given = config.model_fields_set
    if "cell_size" not in given:
        config = config.replace(cell_size=_cell_size(measured))
    if _learns_a_scene_anew(config) and _thins_with_range(measured):
        config = _for_a_street(config, sum(statistics.points for statistics in measured))
    proposal: dict[str, Any] = {}
    if not config.classes:
        proposal["classes"] = _classes(measured, config)
    proposal["features"] = (
        with_widths(config.features, measured[0].shapes)
        if "features" in given
        else _features(measured, config)
    )
    if "crop_radius" not in given:
        cells = _CELLS_IN_A_LOCAL_RADIUS if config.network == _LOCAL else _CELLS_IN_A_RADIUS
        proposal["crop_radius"] = _round(cells * config.cell_size)
    config = config.replace(**proposal)
    return config.replace(feature_scaling=_scaling(measured, config) | config.feature_scaling)


def street_settings(cell_size: float, is_short: bool) -> dict[str, Any]:
    """A scan from the ground has few far objects to learn from, so near ones are made like them."""
    settings = {
        "augment_density": 0.2,
        "augment_lines": 0.4,
        "augment_scale": (0.7, 1.4),
        "augment_noise": _round(0.075 * cell_size),
    }
    # In a short one, a network would learn where each thing stands, and not what it is.
    return {**settings, "augment_mix": 0.7, "network": _LOCAL} if is_short else settings


def _for_a_street(config: Config, points: int) -> Config:
    given = config.model_dump(exclude_unset=True)
    proposal = street_settings(config.cell_size, is_short=points < _SHORT_STREET)
    if given.keys() & {"architecture", "neighbor_limits"}:  # They fix the number of levels.
        proposal.pop("network", None)
    return Config(**proposal | given)


def propose_shape_cell(measured: Sequence[Statistics], config: Config, most_across: int) -> float:
    """About the spacing of the points, but with no more than so many cells across a shape."""
    cells = []
    for statistics in measured:
        size = float(np.linalg.norm([statistics.span(axis) for axis in range(3)]))
        if size > 0:
            cells.append(
                max(statistics.spacing, size / most_across)
                * (2 / size if config.normalize_shapes else 1)
            )
    if not cells:
        raise DataError("No training shape has more than one point.")
    return _round(float(np.median(cells)))


def are_aligned(measured: Sequence[Statistics]) -> bool:
    """Whether the shapes face one way, to within quarter turns. With few shapes, nobody can tell.

    This is Rayleigh's test on four times the heading. A round shape has none, and counts little.
    """
    moments = np.array([complex(*statistics.elongation) for statistics in measured])
    weights = np.abs(moments)
    resultant = abs(np.sum(weights * np.exp(2j * np.angle(moments))))
    is_no_chance = resultant**2 > 7 * np.sum(weights**2)  # once in a thousand
    return bool(is_no_chance and resultant > weights.sum() / 2)


def _round(size: float) -> float:
    return float(f"{_ROUND_SIZES[np.abs(np.log(_ROUND_SIZES / size)).argmin()]:.2g}")


def _classes(measured: Sequence[Statistics], config: Config) -> dict[str, list[int]]:
    """A class for each code that is a label."""
    codes, is_las = set[int](), all(statistics.las_codes for statistics in measured)
    for statistics in measured:
        no_label = {IGNORED, *LAS_NO_LABEL} if statistics.las_codes else {IGNORED}
        codes |= {code for code, _ in statistics.codes} - no_label
    if len(codes) < 2 and config.batch_fields:  # Those fields are what is to be learnt.
        return {}
    if len(codes) < 2:
        found = (
            f"Every labelled point has the label {min(codes)}" if codes else "No point has a label"
        )
        remedy = "If the labels are in another field, name it with --label-field."
        if is_las:
            remedy += " LAS's codes 0 and 12 are no labels, unless --class lists them."
        raise DataError(f"{found} in the training data, so there is nothing to learn. {remedy}")
    names = LAS_CLASS_NAMES if is_las else {}
    return {names.get(code, f"class_{code}"): [code] for code in sorted(codes)}


def _moments(statistics: Statistics, field: str) -> tuple[float, float] | None:
    name = match_field(field, statistics.moments)
    return None if name is None else statistics.moments[name]


def _varies_everywhere(measured: Sequence[Statistics], feature: Feature) -> bool:
    moments = [_moments(statistics, field) for statistics in measured for field in feature.fields]
    return all(found is not None and found[1] > 0 for found in moments)


def _features(measured: Sequence[Statistics], config: Config) -> list[str]:
    # A network with a context labels in tiles, where there is no crop to measure heights in.
    unsuited = "crop" if config.has_context else "world"
    suited = [f for f in FEATURES.values() if f.proposed and f.frame != unsuited]
    return [feature.name for feature in suited if _varies_everywhere(measured, feature)]


def _cell_size(measured: Sequence[Statistics]) -> float:
    """About the spacing of the points, but large enough for a crop to see the scene's objects."""
    spacing = _typical(measured, lambda statistics: statistics.spacing)
    if _thins_with_range(measured):  # A far wall must not fall apart into lines.
        spacing = _typical(measured, lambda statistics: statistics.spacing_range[1])
    return _round(max(spacing, _least_cell(measured), 1e-4))


def _least_cell(measured: Sequence[Statistics]) -> float:
    return min(_typical(measured, lambda statistics: statistics.span(2)) / 80, 0.25)


def _thins_with_range(measured: Sequence[Statistics]) -> bool:
    """Whether a scan is dense in places and sparse in others, as one from the ground is."""
    densest = _typical(measured, lambda statistics: statistics.spacing_range[0])
    sparsest = _typical(measured, lambda statistics: statistics.spacing_range[1])
    is_dense = _typical(measured, lambda statistics: statistics.spacing) < _least_cell(measured)
    return is_dense and sparsest > _UNEVEN_SPACING * densest


def _typical(measured: Sequence[Statistics], value: Callable[[Statistics], float]) -> float:
    """The median over all the points."""
    values, weights = [value(each) for each in measured], [each.points for each in measured]
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _learns_a_scene_anew(config: Config) -> bool:
    """Other runs learn sizes, augment in their own way, or must stay near an old model."""
    has_more = config.batch_fields or config.instances or config.heads or config.outputs
    return config.task not in SHAPE_TASKS and not (
        has_more or config.own_transform or config.remember
    )


def _scaling(measured: Sequence[Statistics], config: Config) -> dict[str, tuple[float, float]]:
    scaling = {}
    for feature in (find_feature(name) for name in config.features if name not in FEATURES):
        for name in scaled_names(feature):
            field = feature.fields[0] + name.removeprefix(feature.name)
            parts = [(s.points, *m) for s in measured if (m := _moments(s, field))]
            # A missing or non-finite field is reported, with its file, when it is read.
            if parts and np.isfinite(parts).all():
                mean, variance = pool_moments(parts)
                scaling[name] = (mean, variance**0.5 or 1.0)
    return scaling


_MOST_CROPS = 64
_MOST_POINTS = 250_000
_WHOLE_NEIGHBORHOODS = 0.9
_TALL_SCENE = 4  # how many spheres' worth of points a cylinder may hold


def calibrate(clouds: CloudSet, config: Config) -> Config:
    """Fill in the densities, crop shape, point budget and neighbour limits that were not given."""
    given = config.model_fields_set
    if "trained_density" not in given and config.crop_axes.any():
        bounds = min(clouds.densities), max(clouds.densities)
        config = config.replace(trained_density=[float(f"{bound:.2g}") for bound in bounds])
    if "crop_shape" not in given:
        # A cylinder sees the ground under each point, so it wins unless the scene is many
        # storeys tall.
        cylinders, spheres = (
            _mean_size(_sample(clouds, config.replace(crop_shape=shape)))
            for shape in ("cylinder", "sphere")
        )
        shape = "sphere" if cylinders > _TALL_SCENE * spheres else "cylinder"
        config = config.replace(crop_shape=shape)
    if "batch_points" in given and config.neighbor_limits:
        return config
    crops = _sample(clouds, config)
    if "batch_points" not in given:
        # Filling stops, on average, half a crop short of the budget.
        budget = round(_mean_size(crops) * (config.crops_per_batch + 0.5))
        config = config.replace(batch_points=budget)
    return config.replace(neighbor_limits=config.neighbor_limits or neighbor_limits(crops, config))


def neighbor_limits(crops: Sequence[Crop], config: Batching) -> list[int]:
    """For each level, the count that leaves nine neighbourhoods in ten whole."""
    counts: list[list[np.ndarray]] = [[] for _ in range(config.levels)]
    rng = np.random.default_rng(0)
    for crop in crops:
        unchanged = Augmentation(grid=Augmentation.draw(rng, 0, config).grid)
        for level, table in enumerate(stack_crops([crop], [unchanged], config).neighbors):
            counts[level].append((table.numpy() < len(table)).sum(axis=1))
    return [
        int(np.quantile(np.concatenate(level), _WHOLE_NEIGHBORHOODS, method="inverted_cdf"))
        for level in counts
    ]


def _sample(clouds: CloudSet, config: Config) -> list[Crop]:
    sampler, rng = make_sampler(clouds, config), np.random.default_rng(0)
    crops: list[Crop] = []
    while len(crops) < _MOST_CROPS and sum(map(len, crops)) < _MOST_POINTS:
        crops.append(sampler.draw(rng))
        sampler.accept(crops[-1])
    return crops


def _mean_size(crops: Sequence[Crop]) -> float:
    return sum(map(len, crops)) / len(crops)
