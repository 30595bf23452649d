"""What is wrong with some finished scans: cloud, stray photons, strips that disagree, gaps."""

import numpy as np
from scipy.spatial import KDTree

from kpconv.datasets.simulator.scene import (
    HIGH_NOISE,
    LOW_NOISE,
    PYLON,
    UNLABELLED,
    WIRE,
    Scene,
)
from kpconv.datasets.simulator.surfaces import central_frame, from_ragged_ring, texture


def add_cloud(scene: Scene) -> None:
    """A sheet well above all that stands. Where it is thick, no pulse reaches the ground."""
    rng, is_real = scene.rng, ~np.isin(scene.codes, (LOW_NOISE, HIGH_NOISE))
    edge = from_ragged_ring(scene, scene.side * scene.draw(0.1, 0.5))(scene.xy)
    opacity = 1 if scene.chance(0.5) else scene.draw(0.05, 1)
    is_stopped = rng.random(len(edge)) < opacity * (-edge / scene.draw(0.3, 25)).clip(0, 1)
    xy = scene.xy[is_stopped & scene.is_last]

    base = scene.xyz[is_real, 2].max() + scene.draw(45, 700)
    billows = scene.draw(0.1, 5) * texture(scene, scene.draw(20, 150), 3)(xy)
    thickness = scene.draw(0.5, 7)
    depths = rng.normal(size=len(xy)) if scene.chance(0.5) else rng.gamma(2, 0.7, len(xy)) - 3
    xyz = np.column_stack([xy, base + billows - thickness * depths.clip(max=4)])
    is_haze = opacity < 1 and scene.chance(0.5)
    if not is_haze:
        scene.keep(~is_stopped)
    scene.add(xyz, HIGH_NOISE, (1, 2) if is_haze else (1, 1))


def add_photon_noise(scene: Scene) -> None:
    """Sunlight in a single-photon sensor: lone points all through the range gate."""
    rng, real = scene.rng, scene.xyz[~np.isin(scene.codes, (LOW_NOISE, HIGH_NOISE))]
    count = round(len(real) * scene.draw(0.005, 0.2))
    xy = rng.choice(real, count)[:, :2] + rng.normal(0, 1, (count, 2))
    ground = scene.terrain(xy)
    middle = ground if scene.chance(0.5) else np.median(ground)
    gate = -scene.draw(8, 120), scene.draw(25, 150)
    xyz = np.column_stack([xy, middle + rng.uniform(*gate, count)])

    # Nobody could tell those among real points from them, so they get no label.
    reach = max(1, 1.5 / scene.density**0.5)
    gaps = KDTree(real, balanced_tree=False).query(xyz, distance_upper_bound=reach)[0]
    is_low = (xyz[:, 2] < ground - 0.5) & (gaps > 0.5 * reach)
    is_high = (xyz[:, 2] > ground) & (gaps > reach)
    scene.add(xyz[is_low], LOW_NOISE)
    scene.add(xyz[is_high], HIGH_NOISE)
    scene.add(xyz[~is_low & ~is_high], UNLABELLED)


def misalign_strips(scene: Scene) -> None:
    """Two strips up to 0.9 m apart, so that each surface is there twice in their overlap."""
    rng = scene.rng
    along, across = central_frame(scene).local(scene.xy).T
    overlap = scene.side * scene.draw(0.1, 0.7)
    in_lines = along * scene.density**0.5 / scene.draw(1, 3) % 1
    turns = in_lines if scene.chance(0.4) else rng.random(len(along))
    is_second = turns < rng.uniform(0.35, 0.65)
    is_moved = np.where(np.abs(across) < overlap, is_second, across > 0)
    step = rng.uniform(0.15, 0.9) * rng.choice([-1, 1])
    scene.xyz[is_moved] += [*rng.normal(0, scene.draw(0.03, 0.5), 2), step]
    if scene.chance(0.5):  # Outside the overlap there is only one strip's share of the points.
        scene.keep(is_moved == is_second)


def blur_positions(scene: Scene) -> None:
    """An old sensor's wide beam errs sideways more than in height, so steep ground looks rough."""
    scene.xyz[:, :2] += scene.rng.normal(0, scene.draw(0.1, 0.4), scene.xy.shape)
    scene.xyz[:, 2] += scene.rng.normal(0, scene.draw(0.03, 0.12), len(scene.xyz))


def give_wires_single_returns(scene: Scene) -> None:
    """As where an echo from a wire ends the pulse, or the numbers were lost on the way."""
    is_line = np.isin(scene.codes, (WIRE, PYLON))
    scene.returns[is_line & (scene.rng.random(len(is_line)) < scene.rng.uniform(0.7, 1.5))] = 1


def add_dry_gaps(scene: Scene) -> None:
    """Fresh asphalt, dark roofs and deleted buildings, so that not every gap passes for water."""
    for _ in range(scene.rng.integers(1, 5)):
        halves = np.minimum([scene.draw(4, 50), scene.draw(2, 15)], scene.side / 6)
        inside = (np.abs(scene.frame().local(scene.xy)) < halves).all(axis=1)
        echoes = scene.draw(0.03, 0.5) * scene.chance(0.4)
        scene.keep(~inside | (scene.rng.random(len(inside)) < echoes))


def change_density(scene: Scene) -> None:
    """Beside the overlap of two strips, dry land has fewer points too."""
    across = central_frame(scene).local(scene.xy)[:, 1]
    in_overlap = np.abs(across) < scene.side * scene.draw(0.08, 0.4)
    scene.keep(in_overlap | (scene.rng.random(len(across)) < scene.rng.uniform(0.25, 0.6)))


def clip_to_corridor(scene: Scene) -> None:
    """A survey's outline need not be its tile's."""
    across = central_frame(scene).local(scene.xy)[:, 1]
    scene.keep(np.abs(across) < scene.side * scene.rng.uniform(0.2, 0.45))
