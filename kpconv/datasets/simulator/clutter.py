"""Vehicles, fences and walls: what stands on the ground, and is neither plant nor building."""

import numpy as np
from scipy.spatial import KDTree

from kpconv.datasets.simulator.scene import GROUND, OTHER, UNLABELLED, Frame, Scene

_LOWEST_LABELLED = 0.2  # metres
# Heights along a vehicle, as shares of its length and of its height.
_SALOON = [0, 0.05, 0.27, 0.42, 0.72, 0.87, 1], [0.35, 0.52, 0.66, 1, 0.98, 0.72, 0.6]
_HATCHBACK = [0, 0.05, 0.25, 0.42, 0.88, 1], [0.35, 0.55, 0.66, 1, 0.96, 0.55]
_VAN = [0, 0.12, 0.25, 1], [0.4, 0.55, 1, 1]
_LORRY = [0, 0.03, 0.17, 0.18, 0.21, 0.22, 1], [0.5, 0.8, 0.82, 0.3, 0.3, 1, 1]
# Each with its length, width and height.
_VEHICLES = [
    (_SALOON, (4.6, 1.8, 1.45)),
    (_HATCHBACK, (4.2, 1.8, 1.55)),
    (_VAN, (5.4, 2, 2.2)),
    (_LORRY, (12, 2.5, 3.6)),
]
_VEHICLE_SHARES = [0.3, 0.54, 0.13, 0.03]


def add_vehicles(scene: Scene) -> None:
    """Alone, nose to tail along a kerb, and side by side in a car park."""
    rng, rows = scene.rng, _ground_rows(scene)
    tree, kept = KDTree(scene.xy, balanced_tree=False), np.ones(len(scene.xyz), bool)
    is_free = np.zeros(len(scene.xyz), bool)
    is_free[rows] = True
    for _ in range(min(round(scene.side**2 * scene.draw(0.0007, 0.003)), 60) * (len(rows) > 0)):
        row = Frame(scene.xy[rng.choice(rows)].copy(), rng.uniform(0, 2 * np.pi))
        step = np.array([rng.uniform(5.5, 7), 0] if scene.chance(0.5) else [0, 2.6])
        for place in np.flatnonzero(rng.random(round(scene.draw(1, 14))) < 0.8):
            frame = Frame(row.world(place * step), row.angle + rng.normal(0, 0.04))
            near = np.array(tree.query_ball_point(frame.origin, 7), int)
            heights = vehicle_heights(scene, frame.local(scene.xy[near]))
            hit, heights = near[heights > 0], heights[heights > 0]
            # Crowns may hang over it, but it needs even ground with nothing else on it.
            is_on_ground = is_free[hit]
            if len(hit) == 0 or is_on_ground[scene.is_last[hit]].sum() < 0.75 * len(hit):
                continue
            hit, heights = hit[is_on_ground], heights[is_on_ground]
            if np.ptp(scene.xyz[hit, 2]) < 0.9:
                scene.xyz[hit, 2] += heights
                scene.codes[hit], is_free[hit] = OTHER, False
                kept[hit] = rng.random(len(hit)) < rng.uniform(0.5, 1.3)  # glass and dark paint
    scene.keep(kept)


def vehicle_heights(scene: Scene, places: np.ndarray) -> np.ndarray:
    """Where pulses meet a random vehicle that is centred on the origin; 0 where they miss it."""
    rng = scene.rng
    (stations, profile), size = _VEHICLES[rng.choice(len(_VEHICLES), p=_VEHICLE_SHARES)]
    length, width, height = size * rng.uniform(0.9, 1.1, 3)
    along, across = places[:, 0] / length + 0.5, np.abs(places[:, 1]) / (width / 2)
    heights = height * np.interp(along, stations, profile, 0, 0) * (across < 1)
    flank = np.where(across > 0.8, rng.uniform(0.4, 1, len(places)), 1 - 0.06 * across**2)
    return heights * flank


def add_fences(scene: Scene) -> None:
    """Fences and garden walls, along two or three sides of each plot."""
    rng, rows = scene.rng, _ground_rows(scene)
    for _ in range(min(round(scene.side**2 * scene.draw(0.0005, 0.002)), 30)):
        if len(rows) == 0:
            return
        corner, angle = scene.xy[rng.choice(rows)].copy(), rng.uniform(0, 2 * np.pi)
        is_wall = scene.chance(0.4)
        height = scene.draw(0.6, 2.6) if is_wall else rng.uniform(0.9, 2.2)
        thickness = rng.uniform(0.15, 0.5) if is_wall else scene.draw(0.02, 0.1)
        for turn in range(rng.integers(1, 4)):
            frame, length = Frame(corner, angle + turn * np.pi / 2), scene.draw(5, 45)
            _build_side(scene, rows, frame, length, height, thickness)
            corner = frame.world(np.array([length, 0]))
        rows = rows[scene.codes[rows] != OTHER]


def _build_side(
    scene: Scene, rows: np.ndarray, frame: Frame, length: float, height: float, thickness: float
) -> None:
    """Pulses land on its top, or meet its face on their slanting way to the ground behind."""
    local = frame.local(scene.xy[rows])
    along, across = local[:, 0], local[:, 1]
    shadow = height * scene.draw(0.02, 0.25)
    heights = np.interp(across, [0, thickness, thickness + shadow], [height, height, 0], 0, 0)
    is_hit = (along > 0) & (along < length) & (heights > _LOWEST_LABELLED)
    is_hit &= scene.codes[rows] != OTHER
    places = np.column_stack([along[is_hit], np.minimum(across[is_hit], thickness)])
    hit = rows[is_hit]
    scene.xyz[hit, :2] = frame.world(places) + scene.rng.normal(0, 0.03, places.shape)
    scene.xyz[hit, 2] += heights[is_hit]
    scene.codes[hit] = OTHER


def _ground_rows(scene: Scene) -> np.ndarray:
    """Many producers leave most of the points on the ground without a label."""
    is_ground, unlabelled = scene.codes == GROUND, np.flatnonzero(scene.codes == UNLABELLED)
    heights = scene.xyz[unlabelled, 2] - scene.terrain(scene.xy[unlabelled])
    is_ground[unlabelled] = heights < 0.3
    return np.flatnonzero(is_ground)
