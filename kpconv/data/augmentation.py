"""Random changes to a crop that leave its labels true."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.crops import Crop
from kpconv.data.transforms import CropCloud, CropsAsClouds, Draw, field_name
from kpconv.errors import SettingsError
from kpconv.features.table import find_feature
from kpconv.geometry.arguments import times
from kpconv.settings import Batching

_SHARE_DISTORTED = 0.5  # Other crops stay as they are, as most new data will be like them.
_LINE_GAPS, _LINE_TILT = (1.5, 4), 0.05  # in cells; as rise over run
_FEWEST_IN_LINES = 20  # cells


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing."""

    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))  # applied to rows, on the right
    noise: np.ndarray | float = 0.0
    grid: np.ndarray | None = None  # the axes of the pyramid's grids, if not x, y and z

    @classmethod
    def draw(cls, rng: np.random.Generator, points: int, settings: Batching) -> "Augmentation":
        low, high = settings.augment_scale
        scales = np.resize(rng.uniform(low, high, 3 if settings.augment_anisotropic else 1), 3)
        for axis in settings.augment_mirror:
            scales["xyz".index(axis)] *= rng.choice([-1, 1])
        return cls(
            matrix=_rotation(rng, settings.augment_rotation) * scales,
            noise=settings.augment_noise * rng.standard_normal((points, 3), np.float32),
            grid=_rotation(rng, "all") if settings.turn_grids else None,
        )

    def move(self, points: np.ndarray) -> np.ndarray:
        return (times(points, self.matrix) + self.noise).astype(np.float32)


def distort(
    crop: Crop, rng: np.random.Generator, settings: Batching, draw: Draw | None = None
) -> Crop:
    """For training only: our own transforms, which make the crop sparser, hillier or poorer.

    `draw` gives another crop, for `augment_mix`.
    """
    crops = CropsAsClouds(settings, draw)
    cloud = given = crops.as_cloud(crop)
    for transform in (_mix, _cut_into_lines, _thin, _bend, _drop_features):
        cloud = transform(cloud, rng, settings)
    return crop if cloud is given else crops.as_crop(cloud)


def _mix(crop: Any, rng: np.random.Generator, settings: Batching) -> CropCloud:
    """Swaps one class for one of another crop, so that nothing is known by its place alone."""
    if not settings.augment_mix or rng.random() >= settings.augment_mix:
        return crop
    other, label = crop.another(rng), field_name("label", settings)
    if other.fields.keys() != crop.fields.keys():
        raise SettingsError(
            "augment_mix joins crops, and your transform gives its fields to only one of them. "
            "Add --set augment_mix=0, and mix crops in the transform."
        )
    added = other[other.fields[label] == rng.choice(np.unique(other.fields[label]))]
    shift = np.append(rng.uniform(-0.5, 0.5, 2) * settings.crop_radius, 0)
    if len(present := np.unique(crop.fields[label])) > 2:
        crop = crop[crop.fields[label] != rng.choice(present)]
    fields = {name: np.concatenate([own, added.fields[name]]) for name, own in crop.fields.items()}
    return replace(crop, xyz=np.concatenate([crop.xyz, added.xyz + shift]), fields=fields)


def _cut_into_lines(crop: Any, rng: np.random.Generator, settings: Batching) -> CropCloud:
    """Far from a scanner on the ground, a wall is a stack of level lines, and each like a wire."""
    if not settings.augment_lines or rng.random() >= settings.augment_lines:
        return crop
    cell = settings.cell_size
    gap, tilt = cell * rng.uniform(*_LINE_GAPS), rng.normal(0, _LINE_TILT, 2)
    heights = crop.xyz[:, 2] + (crop.xyz[:, :2] * tilt).sum(axis=1) + rng.uniform(0, gap)
    above_line = heights % gap - cell / 2
    is_hit = above_line < cell / 2
    if is_hit.sum() < _FEWEST_IN_LINES:
        return crop
    lines = crop[is_hit]
    return replace(lines, xyz=lines.xyz - np.outer(above_line[is_hit], [0, 0, 1]))


def _thin(crop: Any, rng: np.random.Generator, settings: Batching) -> CropCloud:
    if settings.augment_density == 1 or rng.random() >= _SHARE_DISTORTED:
        return crop
    kept = math.ceil(len(crop) * settings.augment_density ** rng.random())
    return crop[np.sort(rng.choice(len(crop), kept, replace=False))]


def _bend(crop: CropCloud, rng: np.random.Generator, settings: Batching) -> CropCloud:
    if not settings.augment_slope or rng.random() >= _SHARE_DISTORTED:
        return crop
    xyz = np.concatenate([part.xyz for part in _with_context(crop)])
    rise = _hillside(xyz, rng, settings)
    xyz[:, 2] += rise - rise[: len(crop)].mean()
    context = crop.context and replace(crop.context, xyz=xyz[len(crop) :])
    return replace(crop, xyz=xyz[: len(crop)], context=context)


def _drop_features(crop: CropCloud, rng: np.random.Generator, settings: Batching) -> CropCloud:
    for feature in filter(lambda f: f.drop_setting, map(find_feature, settings.features)):
        name, chance = (
            field_name(feature.name, settings),
            getattr(settings, feature.drop_setting or ""),
        )
        before = np.concatenate([part.fields[name] for part in _with_context(crop)])
        if (after := feature.distort(before, rng, chance)) is not before:
            own, around = np.split(np.broadcast_to(after, before.shape), [len(crop)])
            context = crop.context and replace(
                crop.context, fields=crop.context.fields | {name: around}
            )
            crop = replace(crop, fields=crop.fields | {name: own}, context=context)
    return crop


def _with_context(crop: CropCloud) -> list[Cloud]:
    """The context bends with the crop, and loses the same features."""
    return [crop] if crop.context is None else [crop, crop.context]


def _hillside(points: np.ndarray, rng: np.random.Generator, settings: Batching) -> np.ndarray:
    """A rise for each point, from a long wave and a short one. Walls and trunks stay upright."""
    rise, slope = np.zeros(len(points)), settings.augment_slope * rng.random()
    for radii, share in ((rng.uniform(6, 20), 0.75), (rng.uniform(1, 4), 0.25)):
        angle, phase = rng.uniform(0, 2 * np.pi, 2)
        rate = 2 * np.pi / (radii * settings.crop_radius)
        along = points[:, 0] * np.cos(angle) + points[:, 1] * np.sin(angle)
        rise += share * slope / rate * np.sin((rate * along + phase).astype(np.float32))
    return rise


def _rotation(rng: np.random.Generator, kind: str) -> np.ndarray:
    if kind == "all":
        basis, triangle = np.linalg.qr(rng.standard_normal((3, 3)))
        basis *= np.sign(np.diag(triangle))
        return basis * np.linalg.det(basis)
    angle = rng.uniform(0, 2 * np.pi) if kind == "vertical" else 0.0
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
