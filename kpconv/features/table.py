"""Every input feature, each defined once. docs/settings.md says what their values mean."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kpconv.cloud import match_field
from kpconv.features import crop_terrain, gains, ground_and_gaps, terrain
from kpconv.geometry.arguments import times

# Heights are linear up to about this many cells, and logarithmic beyond.
_HEIGHT_KNEE, _RELIEF_KNEE = 8, 0.25
_COLOR_MEANS, _COLOR_DEVIATIONS = np.array(
    [[0.514, 0.495, 0.449], [0.183, 0.184, 0.193]]
)  # S3DIS's


@dataclass
class CropView:
    """What a feature may know of an augmented crop."""

    points: np.ndarray  # (N, 3) float32, about the centre
    centre: np.ndarray  # (3,) in the cloud, in metres
    matrix: np.ndarray  # (3, 3): how augmentation turned, scaled and mirrored the points
    cell_size: float

    @functools.cached_property
    def heights(self) -> np.ndarray:
        return crop_terrain.height_above_slope(self.points, self.cell_size)


def _blank(values: np.ndarray, rng: np.random.Generator, chance: float) -> np.ndarray:
    return 0 * values if rng.random() < chance else values


@dataclass(frozen=True)
class Feature:
    """A feature is read for each point and averaged over each cell, or computed in a crop."""

    name: str
    width: int = 1
    fields: tuple[str, ...] = ()  # that a file must have
    # From the points (N, 3) in metres and those fields, `width` columns. None if nothing is read.
    read: Callable[..., Iterable[np.ndarray]] | None = lambda xyz, *fields: fields
    # Measures the factor that brings one file's values to the scale of all.
    gain: type[gains.Gain] | None = None
    # From a crop and what was read (N, width), the network's input. Augmentation acts here.
    compute: Callable[[CropView, np.ndarray], np.ndarray] = lambda crop, values: values
    # The setting that gives the chance of a training crop losing it, and how it is then lost.
    drop_setting: str | None = None
    distort: Callable[[np.ndarray, np.random.Generator, float], np.ndarray] = _blank
    is_array: bool = False  # whether its one field holds all its channels
    is_vector: bool = False  # whether its fields lie along x, y and z, and so turn with `up`
    optional: bool = False  # whether a model trained with such crops takes files that lack it
    proposed: bool = False  # for new runs, provided that its fields vary in every training file
    # What its value is measured against. A feature of the crop rules out labelling in tiles.
    frame: Literal["point", "world", "crop"] = "point"


def _returns(xyz: np.ndarray, number: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    """Whether the pulse went on, whether it had hit something before, and how often it split."""
    count = np.maximum(count, 1).astype(np.float32)
    return [np.maximum(number, 1) < count, number > 1, 1 - 1 / count]


def _distort_colors(colors: np.ndarray, rng: np.random.Generator, chance: float) -> np.ndarray:
    """As Thomas et al. (2024) do: at times more contrast, and at times one colour for the crop."""
    if rng.random() < 0.2:
        stretched = (colors - colors.min(axis=0)) / np.maximum(np.ptp(colors, axis=0), 1e-6)
        colors = colors + rng.random() * (stretched - colors)
    if rng.random() < chance:
        return _COLOR_MEANS + _COLOR_DEVIATIONS * rng.choice([-2, 0, 2], 3)
    return colors


def _normals(crop: CropView, normals: np.ndarray) -> np.ndarray:
    turned = times(normals, np.linalg.inv(crop.matrix).T)
    return turned / np.maximum(np.linalg.norm(turned, axis=1, keepdims=True), 1e-6)


def _height(crop: CropView, _: np.ndarray) -> np.ndarray:
    return np.arcsinh(crop.heights / (_HEIGHT_KNEE * crop.cell_size)).clip(min=-1)


def _relief(crop: CropView, _: np.ndarray) -> np.ndarray:
    above = crop_terrain.relief(crop.points, crop.heights, crop.cell_size)
    return np.arcsinh(above / (_RELIEF_KNEE * crop.cell_size)) / 2


def _terrain(crop: CropView, heights: np.ndarray) -> np.ndarray:
    stretch = float(np.linalg.norm(crop.matrix[2]))  # what became of an upright metre
    values = np.array(heights)  # Contiguous, and then in place: this is done for every cell.
    values *= np.float32(stretch / (_RELIEF_KNEE * crop.cell_size))
    values += 1
    # Only a stray echo lies below the terrain, and its depth says nothing more.
    np.log(np.maximum(values, 0.15, out=values), out=values)
    values *= 0.5
    return values


def _ground_and_gaps(crop: CropView, channels: np.ndarray) -> np.ndarray:
    stretch = float(np.linalg.norm(crop.matrix[2]))
    heights, shares = np.split(channels, [ground_and_gaps.HEIGHTS], axis=1)
    sizes = np.abs(heights * np.float32(stretch / crop.cell_size))
    arcsinh = np.copysign(np.log(sizes + np.sqrt(sizes**2 + 1)), heights)  # NumPy's is far slower.
    return np.hstack([arcsinh / 2, 2 * np.sqrt(shares)])


# Stored models depend on these values. To change a feature, add one under a new name.
_TABLE = [
    Feature("one", read=None, compute=lambda crop, _: np.ones(len(crop.points)), proposed=True),
    Feature(
        "returns",
        3,
        ("return_number", "number_of_returns"),
        _returns,
        gain=gains.PossibleReturns,
        drop_setting="augment_returns_drop",
        optional=True,
        proposed=True,
    ),
    Feature(
        "color",
        3,
        ("red", "green", "blue"),
        gain=gains.ColorDepth,
        drop_setting="augment_color_drop",
        proposed=True,
    ),
    Feature(
        "standard_color",
        3,
        ("red", "green", "blue"),
        gain=gains.ColorDepth,
        compute=lambda crop, colors: (colors - _COLOR_MEANS) / _COLOR_DEVIATIONS,
        drop_setting="augment_color_drop",
        distort=_distort_colors,
    ),
    Feature("height", read=None, compute=_height, proposed=True, frame="crop"),
    Feature("relief", 3, read=None, compute=_relief, proposed=True, frame="crop"),
    Feature(
        "above_terrain", terrain.HEIGHTS, read=None, compute=_terrain, proposed=True, frame="world"
    ),
    Feature(
        "ground_and_gaps",
        ground_and_gaps.CHANNELS,
        read=None,
        compute=_ground_and_gaps,
        frame="world",
    ),
    # Not proposed: its scale and its meaning change from one survey to the next.
    Feature(
        "intensity",
        fields=("intensity",),
        gain=gains.GeometricMean,
        compute=lambda crop, values: np.arcsinh(values),
    ),
    Feature("normals", 3, ("nx", "ny", "nz"), compute=_normals, is_vector=True),
    Feature("unturned_normals", 3, ("nx", "ny", "nz"), compute=_normals),  # of stored models
    Feature(
        "absolute_height",
        read=None,
        compute=lambda c, _: c.points[:, 2] + c.centre[2],
        frame="crop",
    ),
    Feature("crop_position", 3, read=None, compute=lambda crop, _: crop.points, frame="crop"),
    Feature("x", read=lambda xyz: [xyz[:, 0]]),
    Feature("y", read=lambda xyz: [xyz[:, 1]]),
    Feature("z", read=lambda xyz: [xyz[:, 2]]),
]
FEATURES = {feature.name: feature for feature in _TABLE}


def find_feature(name: str) -> Feature:
    """Any other name stands for the file's field of that name; `name*8`, for one of 8 channels."""
    if several := re.fullmatch(r"(?:field:)?(.+)\*([1-9]\d{0,3})", name):
        return Feature(name, int(several[2]), (several[1],), _channels, is_array=True)
    return FEATURES.get(name) or Feature(name, fields=(name.removeprefix("field:"),))


def _channels(xyz: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.T


def with_widths(names: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Name each feature that is a field of several channels with its width."""

    def named(name: str) -> str:
        feature = find_feature(name)
        is_open = name not in FEATURES and not feature.is_array
        field = match_field(feature.fields[0], shapes) if is_open else None
        return f"{name}*{math.prod(shapes[field])}" if field and shapes[field] else name

    return list(map(named, names))


def scaled_names(feature: Feature) -> list[str]:
    """What the setting `feature_scaling` calls each channel."""
    channels = range(feature.width)
    return [f"{feature.name}.{n}" if feature.is_array else feature.name for n in channels]


def input_width(names: Sequence[str]) -> int:
    return sum(find_feature(name).width for name in names)


def frames_of(names: Sequence[str]) -> set[str]:
    return {find_feature(name).frame for name in names}


def with_channels(names: Sequence[str]) -> Iterator[tuple[Feature, slice]]:
    """Each feature, and its place among the channels that cells store; empty if it has none.

    Those of the world come last, since they are added once all the points are read.
    """
    features = [find_feature(name) for name in names]
    start, world_start = 0, -sum(f.width for f in features if f.frame == "world")
    for feature in features:
        if feature.frame == "world":
            yield feature, slice(world_start, world_start + feature.width or None)
            world_start += feature.width
        else:
            end = start + (feature.width if feature.read else 0)
            yield feature, slice(start, end)
            start = end


def crop_features(names: Sequence[str], crop: CropView, channels: np.ndarray) -> np.ndarray:
    """The network's input (N, F) float32, from the channels of the crop's cells."""
    columns = [feature.compute(crop, channels[:, own]) for feature, own in with_channels(names)]
    return np.column_stack([column.astype(np.float32, copy=False) for column in columns])
