"""Scores the built-in model on tiles that it never trained on. See docs/aerial.md."""

import argparse
from dataclasses import replace

import numpy as np
from harness import AERIAL_CLASSES, aerial_data
from networks import read_folder, score

import kpconv
from kpconv.model.catalogue import BUILT_IN
from kpconv.model.loading import load_checkpoint

_DUTCH_CLASSES = {"ground": [2], "building": [6], "the rest": [1, 5]}


def without_returns(cloud: kpconv.Cloud) -> kpconv.Cloud:
    return replace(cloud, fields={"classification": cloud.fields["classification"]})


def thinned(cloud: kpconv.Cloud, share: float) -> kpconv.Cloud:
    return cloud[np.random.default_rng(0).random(len(cloud)) < share]


def on_a_slope(cloud: kpconv.Cloud) -> kpconv.Cloud:
    return replace(cloud, xyz=cloud.xyz + (cloud.xyz[:, :1] - cloud.xyz[0, 0]) * [0, 0, 0.4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="aerial")
    parser.add_argument(
        "--install", action="store_true", help="first make that run's last weights the built-in"
    )
    arguments = parser.parse_args()
    root = aerial_data()
    if arguments.install:
        load_checkpoint(arguments.model, last=True).without_paths().save(BUILT_IN["aerial"].weights)
    predictor = kpconv.Predictor(
        BUILT_IN["aerial"].weights if arguments.install else arguments.model
    )

    val = read_folder(root / "val")
    cases = {
        "val": (val, AERIAL_CLASSES),
        "val, positions alone": (list(map(without_returns, val)), AERIAL_CLASSES),
        "val, on a 40% slope": (list(map(on_a_slope, val)), AERIAL_CLASSES),
        "val, a quarter of the points": ([thinned(cloud, 1 / 4) for cloud in val], AERIAL_CLASSES),
        "val, a sixteenth": ([thinned(cloud, 1 / 16) for cloud in val], AERIAL_CLASSES),
        "amsterdam": (read_folder(root / "amsterdam"), _DUTCH_CLASSES),
    }
    for name, case in cases.items():
        scores, *_ = score(lambda cloud: predictor.predict(cloud).labels, *case)
        by_class = ", ".join(f"{name} {iou:.3f}" for name, iou in scores.iou.items())
        print(f"{name}: mIoU {scores.miou:.3f} ({by_class})", flush=True)


if __name__ == "__main__":
    main()
