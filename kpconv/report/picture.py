"""Pictures of clouds, drawn without a screen, and the saving of pictures and pages."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kpconv.errors import SettingsError
from kpconv.io.ownership import check_replaceable, write_output
from kpconv.progress import warn_once
from kpconv.report.colors import Layer

_PIXELS = 1100
_TURN, _TILT = np.radians(30), np.radians(40)


def draw_layers(
    xyz: np.ndarray, layers: Sequence[Layer], title: str = "", inches: float = 6
) -> Figure:
    """A panel for each layer, `inches` wide, or half as much again if it is alone."""
    nearest, shade = _render(xyz)
    inches *= 1.5 if len(layers) == 1 else 1
    height = (
        inches * np.clip(nearest.shape[0] / nearest.shape[1], 0.3, 1.2) + 0.8 + 0.3 * bool(title)
    )
    figure = Figure(figsize=(inches * len(layers), height), layout="constrained")
    key: dict[str, np.ndarray] = {}
    if title:
        figure.suptitle(title, parse_math=False)
    for axes, layer in zip(figure.subplots(1, len(layers), squeeze=False)[0], layers, strict=True):
        shaded = layer.paint()[nearest] * shade[..., None] / 255
        axes.imshow(np.where(nearest[..., None] < 0, 1, shaded))
        axes.set_title(layer.name)
        axes.set_axis_off()
        if layer.kind == "ramp":
            ramp = ScalarMappable(
                Normalize(layer.low, layer.high), ListedColormap(layer.colors / 255)
            )
            figure.colorbar(ramp, ax=axes, shrink=0.5)
        elif layer.kind == "classes":
            key |= {layer.names[k]: layer.colors[k] / 255 for k in np.unique(layer.values)}
    if key:
        patches = [Patch(color=tuple(color)) for color in key.values()]
        add_key(figure, patches, list(key), int(figure.get_figwidth() / 1.5))
    return figure


def add_key(figure: Figure, marks: Sequence[Artist], names: Sequence[str], across: int) -> None:
    """A legend under the figure. The names stay text, whatever matplotlib would read into them."""
    columns = min(len(names), across)
    key = figure.legend(
        marks, ["-"] * len(names), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def _render(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An oblique view: the nearest point at each pixel (-1 for none), and its shading."""
    x, y, z = (xyz - np.median(xyz, axis=0)).T
    across, away = x * np.cos(_TURN) - y * np.sin(_TURN), x * np.sin(_TURN) + y * np.cos(_TURN)
    screen = np.stack([-(away * np.sin(_TILT) + z * np.cos(_TILT)), across])
    depth = away * np.cos(_TILT) - z * np.sin(_TILT)
    # A stray point must not set the frame.
    low, high = np.quantile(screen, [0.0002, 0.9998], axis=1, method="nearest")
    scale = _PIXELS / ((high - low).max() or 1)
    dot = int(np.clip(1.2 * _PIXELS / np.sqrt(len(xyz)), 1, 18))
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


def check_target(out: Path, *suffixes: str) -> None:
    if out.suffix.lower() not in suffixes:
        raise SettingsError(f"The output's name must end in {' or '.join(suffixes)}, got {out}.")
    check_replaceable(out)


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as raised:
        figure.savefig(buffer, format="png", dpi=120, metadata={"Software": "kpconv"})
    if any("Glyph" in str(warning.message) for warning in raised):
        warn_once(
            "The picture's font lacks some letters, which are drawn as boxes. A page has all."
        )
    return buffer.getvalue()


def save(out: Path, content: bytes) -> None:
    with write_output(out) as stream:
        stream.write(content)
