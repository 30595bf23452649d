"""A picture of a prediction, drawn without a screen."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kpconv.errors import DataError
from kpconv.io._atomic import write_atomically
from kpconv.report._labels import FileLabels

_PIXELS = 900
_TURN, _TILT = np.radians(30), np.radians(40)
_RIGHT, _WRONG = "#d5d5d5", "#e0112b"
_BY_WORD = {
    "ground": "#c9b28a",
    "veg": "#4f9d4a",
    "building": "#d1583b",
    "water": "#3f88c5",
    "car": "#3f6fd1",
    "other": "#7a68c9",
}


def class_colors(names: list[str]) -> np.ndarray:
    """(classes, 3): the colour that people expect where a name suggests one."""
    palette = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]
    unused, colors = dict(_BY_WORD), []
    for number, name in enumerate(names):
        word = next((word for word in unused if word in name.lower()), None)
        colors.append(to_rgb(unused.pop(word) if word else palette[number % len(palette)]))
    return np.array(colors)


def save_picture(path: Path, xyz: np.ndarray, labels: FileLabels, title: str) -> None:
    """The prediction and, with the truth, the truth and the errors."""
    if len(xyz) == 0:
        raise DataError(f"{title} has no points to draw.")
    names, predicted, truth = labels.names, labels.predicted, labels.truth
    colors = np.vstack([class_colors(names), to_rgb(_RIGHT)])  # The last is for ignored points.
    panels = {"Prediction": colors[predicted]}
    legend = [Patch(color=color) for color in colors[:-1]]
    if truth is not None:
        is_wrong = (truth >= 0) & (truth != predicted)
        panels["Truth"] = colors[truth]
        panels["Errors"] = np.where(is_wrong[:, None], to_rgb(_WRONG), to_rgb(_RIGHT))

    nearest, shade = _render(xyz)
    aspect = np.clip(nearest.shape[0] / nearest.shape[1], 0.3, 1.2)
    figure = Figure(figsize=(6 * len(panels), 6 * aspect + 1.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.imshow(np.where(nearest[..., None] < 0, 1, panels[name][nearest] * shade[..., None]))
        axes.set_title(name)
        axes.set_axis_off()
    key = figure.legend(
        legend,
        names,
        loc="outside lower center",
        ncols=min(len(names), 4 * len(panels)),
        frameon=False,
    )
    for text in key.get_texts():
        text.set_parse_math(False)
    with write_atomically(path) as stream:
        figure.savefig(stream, format="png", dpi=110)


def _render(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An oblique view: the nearest point at each pixel (-1 for none), and its shading."""
    x, y, z = (xyz - np.median(xyz, axis=0)).T
    across, away = x * np.cos(_TURN) - y * np.sin(_TURN), x * np.sin(_TURN) + y * np.cos(_TURN)
    screen = np.stack([-(away * np.sin(_TILT) + z * np.cos(_TILT)), across])
    depth = away * np.cos(_TILT) - z * np.sin(_TILT)
    low, high = np.quantile(
        screen, [0.0002, 0.9998], axis=1
    )  # A stray point must not set the frame.
    scale = _PIXELS / ((high - low).max() or 1)
    dot = int(np.clip(1.3 * _PIXELS / np.sqrt(len(xyz)), 1, 12))
    shape = ((high - low) * scale).astype(int) + dot + 1

    order = np.argsort(-depth)
    order = order[((low <= screen[:, order].T) & (high >= screen[:, order].T)).all(axis=1)]
    rows, columns = ((screen[:, order] - low[:, None]) * scale).astype(int)
    ranks = np.full(shape, -1)
    for down, right in np.ndindex(dot, dot):
        np.maximum.at(ranks, (rows + down, columns + right), np.arange(len(order)))
    nearest = np.append(order, -1)[ranks]

    # A pixel darkens where those beside it are nearer, which outlines every object.
    depths = np.where(nearest < 0, depth.max(), depth[nearest]) * scale
    steps = sum(
        np.maximum(depths - np.roll(depths, shift, axis), 0) for shift in (-2, 2) for axis in (0, 1)
    )
    return nearest, 0.45 + 0.55 * np.exp(-steps / (12 * dot))
