"""Real tiles to simulate on: their labels put right, and squares cut from them."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.spatial import KDTree

from kpconv.cloud import Cloud, join_clouds
from kpconv.datasets.simulator.scene import GROUND, OTHER, UNLABELLED, VEGETATION, WATER, Scene
from kpconv.io.formats import read_cloud

_FIELDS = ("return_number", "number_of_returns", "classification")
# Partial labels.
_VEGETATION_OR_OTHER, _GROUND_OR_WATER = 71, 72
_WITHOUT_WIRES = {70: 73, 71: 74}


class River(BaseModel):
    """Water that the producer did not label. Metres count from the tile's lowest corner.

    Ground within `half_width` of the `course` may be water. Points with no label that lie
    under `level` are water.
    """

    model_config = ConfigDict(extra="forbid")

    course: list[tuple[float, float]]
    half_width: float
    level: float = 0


@dataclass(frozen=True)
class RealTile:
    cloud: Cloud
    density: float  # pulses on a square metre

    def square(self, side: float, density: float, rng: np.random.Generator) -> Cloud:
        """A square of it, with at most about that density. A small tile is mirrored."""
        cloud = self.cloud
        if density < self.density:
            cloud = cloud[rng.random(len(cloud)) < density / self.density]
        xy = cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)
        extent, parts = xy.max(axis=0), []
        # Around a point, since a tile that is clipped to a lot has empty corners.
        corner = (rng.choice(xy) - side / 2).clip(0, np.maximum(extent - side, 0))
        for place in itertools.product(*(range(int(side // length) + 1) for length in extent)):
            moved = np.where(np.array(place) % 2, extent - xy, xy) + place * extent - corner
            kept = ((moved >= 0) & (moved < side)).all(axis=1)
            xyz = np.column_stack([moved[kept], cloud.xyz[kept, 2]])
            parts.append(replace(cloud[kept], xyz=xyz))
        return join_clouds(parts)


def read_real_tile(path: Path, in_town: bool, river: River | None = None) -> RealTile:
    """Read a tile, and loosen or tighten the labels that would teach something false."""
    cloud = read_cloud(path)
    scene = Scene(cloud, np.random.default_rng(0))
    _correct_wires(scene, in_town)
    if river is not None:
        _correct_river(scene, river)
    fields = {name: cloud.fields[name] for name in _FIELDS} | {"classification": scene.codes}
    return RealTile(replace(cloud, fields=fields), scene.density)


def _correct_wires(scene: Scene, in_town: bool) -> None:
    codes = scene.codes
    # If a partial label let any point be a wire, the twigs of bare trees would be taken for wires.
    for partial_label, without_wires in () if in_town else _WITHOUT_WIRES.items():
        rows = np.flatnonzero(codes == partial_label)
        codes[rows[~_lie_in_a_line(scene.xyz[rows], 10)]] = without_wires
    # IGN's "other" includes wires and poles, and in any town some wires are labelled vegetation.
    rows = np.flatnonzero((codes == OTHER) | (codes == VEGETATION) & in_town)
    rows = rows[scene.xyz[rows, 2] > scene.terrain(scene.xy[rows]) + 4.5]
    may_be_wire = (codes[rows] == OTHER) | _lie_in_a_line(scene.xyz[rows], 6)
    codes[rows[may_be_wire]] = _VEGETATION_OR_OTHER


def _lie_in_a_line(xyz: np.ndarray, neighbors: int) -> np.ndarray:
    if len(xyz) < neighbors:
        return np.zeros(len(xyz), bool)
    around = xyz[KDTree(xyz, balanced_tree=False).query(xyz, neighbors)[1]]
    around -= around.mean(axis=1, keepdims=True)
    _, second, first = np.linalg.eigvalsh(around.swapaxes(1, 2) @ around).T
    return second < 0.15 * first


def _correct_river(scene: Scene, river: River) -> None:
    course = np.vstack([np.linspace(*leg, 50) for leg in itertools.pairwise(river.course)])
    ground = np.flatnonzero(scene.codes == GROUND)
    distances = KDTree(course).query(scene.xy[ground], distance_upper_bound=river.half_width)[0]
    scene.codes[ground[distances < river.half_width]] = _GROUND_OR_WATER
    scene.codes[(scene.codes == UNLABELLED) & (scene.xyz[:, 2] < river.level)] = WATER
