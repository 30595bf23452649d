"""Draws built-in.png: slices through the worst errors of the ground and the roofs on four tiles."""

import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from kpconv import Predictor, read_cloud
from kpconv.report.survey import PALETTE

TILES = ["cr_sea_cliffs_west", "fi_rocky_park", "br_school_quinta_do_sol", "fr_forest_houses"]
LENGTHS = [60, 70, 50, 40]  # of each slice, in metres

predictor, figure = Predictor("asprs"), Figure(figsize=(12, 5.5), layout="constrained")
for axes, name, length in zip(figure.subplots(2, 2).flat, TILES, LENGTHS, strict=True):
    cloud = read_cloud(Path(os.environ["KPCONV_TEST_DATA"], f"data/surveys/val/{name}.laz"))
    truth = cloud.fields.pop("classification")
    found, xyz = predictor.predict(cloud).labels, cloud.xyz - cloud.xyz.min(axis=0)
    wrong = (np.isin(truth, (2, 9)) != np.isin(found, (2, 9))) | ((truth == 6) & (found != 6))
    wrong &= ~np.isin(truth, (0, 3, 7))
    squares, counts = np.unique(xyz[wrong, :2] // 4, axis=0, return_counts=True)
    near = (np.abs(xyz[:, :2] - 4 * squares[counts.argmax()] - 2) < [length / 2, 2]).all(axis=1)
    axes.scatter(*xyz[near & wrong][:, ::2].T, s=22, color="black", linewidths=0)
    axes.scatter(*xyz[near][:, ::2].T, s=6, color=PALETTE[found[near]], linewidths=0)
    axes.set(title=name, aspect="equal", adjustable="datalim")
figure.supxlabel("Metres. Ground is sand, vegetation green, building red. Errors are ringed.")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
