"""Single trees: a model of instances beside a classical method. See docs/instances.md."""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from harness import aerial_data
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

import kpconv
from kpconv.geometry import grid_subsample
from kpconv.scoring.panoptic import PanopticTally, count_overlaps
from kpconv.scoring.tester import score_model
from kpconv.training.runs import start_run

_GROUND, _TREE = 2, 5
_CELL, _NEIGHBORS = 0.15, 12
# The baseline tries each: the slice of stems in metres above the ground, the gap that parts two
# stems, the fewest cells of one, and how much a step upwards counts against one sideways.
_TRIED = [(0.3, 1.3), (1, 2.5)], [0.3, 0.6], [5, 15], [0.3, 1]

Splitter = Callable[[kpconv.Cloud], np.ndarray]  # gives each point's tree, or 0


def grow_from_stems(
    cloud: kpconv.Cloud, slice_: tuple[float, float], gap: float, fewest: int, upwards: float
) -> np.ndarray:
    """Each point joins the stem to which it has the shortest path. The true classes are given."""
    codes = cloud.fields["classification"]
    ground, cells = cloud.xyz[codes == _GROUND], grid_subsample(cloud.xyz[codes == _TREE], _CELL)
    xyz, count = cells.points, len(cells.points)
    heights = xyz[:, 2] - ground[KDTree(ground[:, :2]).query(xyz[:, :2])[1], 2]

    low = np.flatnonzero((heights > slice_[0]) & (heights < slice_[1]))
    search = KDTree(xyz[low, :2])
    stems = csgraph.connected_components(search.sparse_distance_matrix(search, gap), False)[1]
    is_stem = np.bincount(stems)[stems] >= fewest
    tree_of_cell = np.zeros(count, int)
    tree_of_cell[low[is_stem]] = 1 + stems[is_stem]

    squashed = xyz * [1, 1, upwards]
    lengths, others = KDTree(squashed).query(squashed, _NEIGHBORS)
    graph = coo_array((lengths.ravel(), (np.arange(count).repeat(_NEIGHBORS), others.ravel())))
    starts = csgraph.dijkstra(graph, False, low[is_stem], True, min_only=True)[2]
    reached = np.flatnonzero(starts >= 0)
    trees = np.zeros(len(cloud), int)
    nearest = reached[KDTree(xyz[reached]).query(xyz)[1]]
    trees[codes == _TREE] = tree_of_cell[starts[nearest]][cells.inverse]
    return trees


def quality_of(split: Splitter, clouds: Sequence[kpconv.Cloud]) -> dict[str, float]:
    tally = PanopticTally(["rest", "tree"], ["tree"])
    for cloud in clouds:
        sides = cloud.fields["instance"].astype(int), split(cloud)
        tally.add(count_overlaps(*(tally.segments(np.sign(ids), ids) for ids in sides)), {})
    return tally.scores()["panoptic"]["tree"]


def score_baseline(root: Path) -> None:
    train, test = (
        [kpconv.read_cloud(path) for path in sorted((root / split).glob("*.laz"))]
        for split in ("train", "test")
    )

    def quality(settings: tuple, clouds: Sequence[kpconv.Cloud]) -> dict[str, float]:
        return quality_of(lambda cloud: grow_from_stems(cloud, *settings), clouds)

    on_train = {each: quality(each, train)["pq"] for each in itertools.product(*_TRIED)}
    best = max(on_train, key=on_train.__getitem__)
    print(f"The baseline has a PQ of {on_train[best]:.3f} on train, with {best}.")
    print("| Baseline | {pq:.3f} | {sq:.3f} | {rq:.3f} |".format(**quality(best, test)))


def score_run(run: Path, root: Path) -> None:
    scores = score_model(run, [root / "test"], None, None, {})
    trees = " | ".join(f"{v:.3f}" for v in scores.details["panoptic"]["high_vegetation"].values())
    steps = len((run / "training.txt").read_text().splitlines()) - 1
    print(f"| {run.name} | {trees} | {scores.miou:.3f} | {steps:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="a folder that keeps the runs, or has them")
    arguments = parser.parse_args()
    root = aerial_data().parent / "objects/trees"
    print("| Trees | PQ | SQ | RQ | AP50 | mIoU | Steps |")
    with tempfile.TemporaryDirectory() as temporary:
        for seed in arguments.seeds:
            if not (run := Path(arguments.out or temporary) / f"seed_{seed}").exists():
                settings = {"train_data": root / "train", "instances": "instance"}
                start_run(settings | {"minutes": arguments.minutes, "seed": seed}, run)
            score_run(run, root)
    score_baseline(root)


if __name__ == "__main__":
    main()
