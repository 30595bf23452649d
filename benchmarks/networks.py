"""The networks and a random forest on the aerial tiles, each trained for the same time."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import forest
import numpy as np
from harness import AERIAL_CLASSES, aerial_data

import kpconv
from kpconv.cli.options import parse_overrides
from kpconv.data.labels import class_codes, classes_of
from kpconv.metrics import Scores, confusion_matrix
from kpconv.model.loading import build_network

FOREST = "forest"
_ROWS = [
    "kpconvd_context",
    "kpconv",
    "kpconv_deformable",
    "kpconvd",
    "kpconvx",
    "pointnet2",
    FOREST,
]

Labeller = Callable[[kpconv.Cloud], np.ndarray]  # gives each point's code


def read_folder(folder: str | Path) -> list[kpconv.Cloud]:
    return [kpconv.read_cloud(path) for path in sorted(Path(folder).glob("*.laz"))]


def true_classes(clouds: list[kpconv.Cloud], config: kpconv.Config) -> np.ndarray:
    return classes_of(np.hstack([cloud.fields["classification"] for cloud in clouds]), config)


def score(
    label: Labeller, clouds: list[kpconv.Cloud], classes: dict
) -> tuple[Scores, float, np.ndarray]:
    """The scores, the points labelled in a second, and the labels."""
    config = kpconv.Config(classes=classes)
    label(clouds[0])  # Loads the kernels.
    start = time.perf_counter()
    codes = np.hstack([label(cloud) for cloud in clouds])
    rate = len(codes) / (time.perf_counter() - start)
    pair = true_classes(clouds, config), classes_of(codes, config)
    return Scores(list(classes), confusion_matrix(*pair, len(classes))), rate, codes


def train_network(config: kpconv.Config, run: Path) -> tuple[Labeller, str]:
    config, *loaders = kpconv.prepare(config)
    net = build_network(config)
    kpconv.ModelTrainer(net, config, out=run).train(*loaders)
    # The last weights: the best were chosen on the tiles that are scored.
    predictor = kpconv.Predictor(run / "checkpoints/current_chkp.tar")
    steps = len((run / "training.txt").read_text().splitlines()) - 1
    size = f"{sum(p.numel() for p in net.parameters()) / 1e6:.2f} M | {steps:,} steps"
    return lambda cloud: predictor.predict(cloud).labels, size


def train_forest(config: kpconv.Config) -> tuple[Labeller, str]:
    clouds = read_folder(config.train_data[0])
    trees = forest.grow_forest(clouds, true_classes(clouds, config), config.minutes, config.seed)
    nodes = sum(tree.tree_.node_count for tree in trees.estimators_)
    size = f"{nodes / 1e6:.2f} M nodes | {trees.n_estimators} trees"
    return lambda cloud: class_codes(config)[trees.predict(forest.describe(cloud))], size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=_ROWS, help=f"networks, or {FOREST}")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs")
    parser.add_argument("--set", nargs="+", metavar="KEY=VALUE", help="for every network")
    arguments = parser.parse_args()
    root = aerial_data()
    data = {"train_data": root / "train", "val_data": root / "val"}

    titles = ["Network", "Seed", "mIoU", *AERIAL_CLASSES, "Parameters", "Trained", "Points/s"]
    print(f"| {' | '.join(titles)} |")
    with tempfile.TemporaryDirectory() as temporary:
        for name, seed in ((name, seed) for name in arguments.only for seed in arguments.seeds):
            config = kpconv.Config(
                **data, classes=AERIAL_CLASSES, minutes=arguments.minutes, seed=seed
            )
            run = Path(arguments.out or temporary) / f"{name}_{seed}"
            label, size = (
                train_forest(config)
                if name == FOREST
                else train_network(
                    config.replace(network=name, **parse_overrides(arguments.set)), run
                )
            )
            scores, rate, _ = score(label, read_folder(data["val_data"]), AERIAL_CLASSES)
            ious = " | ".join(f"{iou:.3f}" for iou in [scores.miou, *scores.iou.values()])
            print(f"| {name} | {seed} | {ious} | {size} | {round(rate, -3):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
