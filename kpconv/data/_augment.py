"""Random changes to a crop that leave its labels true."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from kpconv.config import Config
from kpconv.data._cells import Crop
from kpconv.data._channels import channel_slices

_SHARE_DISTORTED = 0.5  # The other crops stay like the data that will most likely be met.


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing."""

    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))  # applied to rows, on the right
    noise: np.ndarray | float = 0.0
    grid: np.ndarray | None = None  # the axes of the pyramid's grids, if not x, y and z
    dropped: tuple[str, ...] = ()  # features that become zero

    @classmethod
    def draw(cls, rng: np.random.Generator, points: int, config: Config) -> "Augmentation":
        low, high = config.augment_scale
        scales = np.resize(rng.uniform(low, high, 3 if config.augment_anisotropic else 1), 3)
        for axis in config.augment_mirror:
            scales["xyz".index(axis)] *= rng.choice([-1, 1])
        return cls(
            matrix=_rotation(rng, config.augment_rotation) * scales,
            noise=config.augment_noise * rng.standard_normal((points, 3), np.float32),
            grid=_rotation(rng, "all") if config.turn_grids else None,
            dropped=("color",) if rng.random() < config.augment_color_drop else (),
        )

    def move(self, points: np.ndarray) -> np.ndarray:
        return (times(points, self.matrix) + self.noise).astype(np.float32)

    def turn_normals(self, normals: np.ndarray) -> np.ndarray:
        turned = times(normals, np.linalg.inv(self.matrix).T)
        return turned / np.maximum(np.linalg.norm(turned, axis=1, keepdims=True), 1e-6)


def distort(crop: Crop, rng: np.random.Generator, config: Config) -> Crop:
    """The crop as a sparser survey, or one of hillier land, would have seen it. For training."""
    if config.augment_density < 1 and rng.random() < _SHARE_DISTORTED:
        kept = math.ceil(len(crop) * config.augment_density ** rng.random())
        crop = crop[np.sort(rng.choice(len(crop), kept, replace=False))]
    if config.augment_slope and rng.random() < _SHARE_DISTORTED:
        points = crop.points.copy()
        points[:, 2] += _hillside(points, rng, config)
        crop = replace(crop, points=points)
    if config.augment_returns_drop and rng.random() < config.augment_returns_drop:
        channels = crop.channels.copy()
        channels[:, channel_slices(config).get("returns", slice(0))] = 0
        crop = replace(crop, channels=channels)
    return crop


def _hillside(points: np.ndarray, rng: np.random.Generator, config: Config) -> np.ndarray:
    """A rise for each point, from a long wave and a short one. Walls and trunks stay upright."""
    rise, slope = np.zeros(len(points)), config.augment_slope * rng.random()
    for radii, share in ((rng.uniform(6, 20), 0.75), (rng.uniform(1, 4), 0.25)):
        angle, phase = rng.uniform(0, 2 * np.pi, 2)
        rate = 2 * np.pi / (radii * config.crop_radius)
        along = points[:, 0] * np.cos(angle) + points[:, 1] * np.sin(angle)
        rise += share * slope / rate * np.sin((rate * along + phase).astype(np.float32))
    return rise - rise.mean()


def times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    # Not `@`: BLAS would wake threads of its own, which then spin beside the network's.
    return rows[:, :1] * matrix[0] + rows[:, 1:2] * matrix[1] + rows[:, 2:] * matrix[2]


def _rotation(rng: np.random.Generator, kind: str) -> np.ndarray:
    if kind == "all":
        basis, triangle = np.linalg.qr(rng.standard_normal((3, 3)))
        basis *= np.sign(np.diag(triangle))
        return basis * np.linalg.det(basis)
    angle = rng.uniform(0, 2 * np.pi) if kind == "vertical" else 0.0
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
