"""A deformable kernel at one place: where its points were, and where they went."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.inference.predictor import load_engine
from kpconv.io import read_cloud
from kpconv.nn import KPConv
from kpconv.report.picture import check_target, png_of, save
from kpconv.runtime import evaluating


def save_deformation(
    model: str, file: Path, at: tuple[float, float, float] | None, layer: int, out: Path
) -> str:
    """`at` is in the file's coordinates, and `layer` counts the deformable ones from 0."""
    check_target(out, ".png")
    engine = load_engine(model, "cpu", {})
    config = engine.config
    layers = [m for m in engine.net.modules() if isinstance(m, KPConv) and m.offset_conv]
    if not layers:
        raise ModelError(
            f"{model} has no deformable layer. Train with --set network=kpconv_deformable."
        )
    if not 0 <= layer < len(layers):
        raise SettingsError(f"--layer must be from 0 to {len(layers) - 1}, got {layer}.")
    cloud = read_cloud(file, config.columns)
    if len(cloud) == 0:
        raise DataError(f"{file} has no points.")
    cells, _ = subsample_source(Source.of_cloud(cloud), config, labelled=False)
    if len(cells) == 0:
        raise DataError(f"{file}: every point is withheld or noise.")
    point = _nearest(cloud.xyz, np.median(cloud.xyz, axis=0) if at is None else np.array(at))
    place = cells.xyz[cells.point_cells[point]]
    crop = cells.crop(0, place, config)
    with evaluating(engine.net):
        engine.net(stack_crops([crop], [Augmentation()], config))

    deformation = layers[layer].deformation
    assert deformation is not None, "the forward pass has just set it"
    query = _nearest(deformation.queries.numpy(), place - crop.centre)
    rigid, shifted = layers[layer].kernel_points.numpy(), deformation.kernel_points[query].numpy()
    around = crop.points - deformation.queries[query].numpy()
    near = ", ".join(f"{value:.2f}" for value in cloud.xyz[point])
    moved = np.linalg.norm(shifted - rigid, axis=1).mean()
    summary = f"Layer {layer} near ({near}): the kernel points moved {moved:.2f} m on average"
    save(out, png_of(_draw(around, rigid, shifted, summary)))
    return summary


def _nearest(xyz: np.ndarray, place: np.ndarray) -> int:
    return int(np.square(xyz - place).sum(axis=1).argmin())


def _draw(points: np.ndarray, rigid: np.ndarray, shifted: np.ndarray, title: str) -> Figure:
    reach = 1.3 * np.linalg.norm([*rigid, *shifted], axis=1).max()
    points = points[(np.abs(points) < reach).all(axis=1)]
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(title)
    for axes, plane in zip(figure.subplots(1, 3), ([0, 1], [0, 2], [1, 2]), strict=True):
        axes.scatter(*points[:, plane].T, s=5, color="0.72", linewidths=0, label="cloud")
        axes.plot(*np.stack([rigid, shifted]).transpose(2, 0, 1)[plane], color="0.3", linewidth=0.8)
        axes.scatter(
            *rigid[:, plane].T, facecolors="white", edgecolors="C0", zorder=3, label="rigid"
        )
        axes.scatter(*shifted[:, plane].T, color="C3", zorder=3, label="shifted")
        labels = {
            f"{side}label": f"{'xyz'[axis]} (m)" for side, axis in zip("xy", plane, strict=True)
        }
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", **labels)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure
