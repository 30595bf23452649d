"""Draws concepts.png from a simulated survey, with the code that kpconv itself runs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from kpconv import Config
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.geometry import build_pyramid, grid_subsample, kernel_points
from kpconv.inference.windows import plan_windows

COLORS = np.array(["#c2a36b", "#3f9b4f", "#d1553f", "#4f74c9"])
CONFIG = Config(classes=CLASSES, cell_size=0.6, crop_radius=13)


def main() -> None:
    cloud = simulate_survey(3, size=60, corner=(0, 0))
    cells, _ = subsample_source(Source.of_cloud(cloud), CONFIG, labelled=True)
    crop = cells.crop(0, np.array([30.0, 30, 0]), CONFIG)
    figure = Figure((12, 7.6), layout="constrained")
    axes = figure.subplot_mosaic("AAB;CDE", height_ratios=(1, 1.15))

    x, y, _ = cloud.xyz.T
    profile = cloud.xyz[(np.abs(y - 30.3) < 0.3) & (np.abs(x - 30) < 12)] * [1, 0, 1]
    merged = grid_subsample(profile, CONFIG.cell_size).points
    for corner in np.floor(merged[:, ::2] / CONFIG.cell_size) * CONFIG.cell_size:
        square = corner + CONFIG.cell_size * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        axes["A"].fill(*square.T, facecolor="#eef2f8", edgecolor="#9fb0cc", linewidth=0.6)
    axes["A"].scatter(*profile[:, ::2].T, s=4, c="#666666", zorder=2)
    axes["A"].scatter(*merged[:, ::2].T, s=22, c="#d1553f", zorder=3)

    axes["B"].scatter(*cells.xyz[:, :2].T, s=3, c=COLORS[cells.labels], alpha=0.15, linewidth=0)
    axes["B"].scatter(*cells.xyz[crop.rows, :2].T, s=4, c=COLORS[crop.labels], linewidth=0)
    axes["B"].add_patch(Circle(crop.centre[:2], CONFIG.crop_radius, fill=False))

    axes["C"].scatter(*cells.xyz[:, :2].T, s=2, c=COLORS[cells.labels], alpha=0.4, linewidth=0)
    for window in plan_windows(cells, 2, CONFIG):
        style = {"linestyle": ":", "color": "#4f74c9"} if window.vote else {}
        axes["C"].add_patch(Circle(window.centre[:2], CONFIG.crop_radius, fill=False, **style))
    axes["C"].set(xlim=(0, 60), ylim=(0, 60))

    for level, xyz in enumerate(build_pyramid(crop.points, CONFIG.cell_size, 4).points):
        place = xyz[:, :2] + np.array([level % 2, -(level // 2)]) * 30
        axes["D"].scatter(*place.T, s=1.5 * 3**level, c="#444444", linewidth=0)

    neighbors = np.random.default_rng(0).uniform(-1, 1, (45, 2))
    axes["E"].scatter(*neighbors[np.linalg.norm(neighbors, axis=1) < 1].T, s=14, c="#666666")
    axes["E"].add_patch(Circle((0, 0), 1, fill=False))
    kernel = kernel_points(15)
    for point in kernel[np.abs(kernel[:, 2]) < 0.4, :2]:
        axes["E"].add_patch(Circle(point, 0.48, color="#d1553f", alpha=0.12, linewidth=0))
        axes["E"].plot(*point, "o", color="#d1553f")

    titles = (
        "Cells, from the side: the points (grey) in each cube become one (red)",
        "A crop, from above",
        "The windows of one vote,\nand of a second (dotted)",
        "Four levels of the crop's pyramid",
        "A slice of a kernel: its points (red),\ntheir reach, and the neighbours",
    )
    for name, title in zip("ABCDE", titles, strict=True):
        axes[name].set(title=title, aspect="equal")
        axes[name].set_axis_off()
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=80)


if __name__ == "__main__":
    main()
