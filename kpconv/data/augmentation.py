"""Random changes to a crop that leave its labels true."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from kpconv.data.crops import Context, Crop
from kpconv.features.table import with_channels
from kpconv.geometry.arguments import times
from kpconv.settings import Batching

_SHARE_DISTORTED = 0.5  # Other crops stay as they are, as most new data will be like them.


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


def distort(crop: Crop, rng: np.random.Generator, settings: Batching) -> Crop:
    """For training only: make the crop sparser or hillier, or take features from it."""
    if settings.augment_density < 1 and rng.random() < _SHARE_DISTORTED:
        kept = math.ceil(len(crop) * settings.augment_density ** rng.random())
        crop = crop[np.sort(rng.choice(len(crop), kept, replace=False))]
    # The context bends with the crop, and loses the same features.
    context = crop.context or Context(crop.points[:0], crop.channels[:0])
    points, channels = map(np.concatenate, zip((crop.points, crop.channels), context, strict=True))
    if settings.augment_slope and rng.random() < _SHARE_DISTORTED:
        rise = _hillside(points, rng, settings)
        points[:, 2] += rise - rise[: len(crop)].mean()
    for feature, own in with_channels(settings.features):
        if feature.drop_setting:
            chance = getattr(settings, feature.drop_setting)
            channels[:, own] = feature.distort(channels[:, own], rng, chance)
    around = crop.context and Context(points[len(crop) :], channels[len(crop) :])
    return replace(crop, points=points[: len(crop)], channels=channels[: len(crop)], context=around)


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
