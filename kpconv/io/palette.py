"""The colours of classes, in files and in pictures alike."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array

UNSCORED = "#8a8f98"
_LUMA, _DARKEST = (0.299, 0.587, 0.114), 110  # A darker colour is lost on the viewer's black.
_BY_WORD = {
    "ground": "#c9b28a",
    "low_veg": "#b4d670",
    "medium_veg": "#7dbb57",
    "veg": "#4f9d4a",
    "building": "#d1583b",
    "water": "#3f88c5",
    "bridge": "#b0489a",
    "wire": "#5ce1e6",
    "pylon": "#e8b400",
    "tower": "#e8b400",
    "low_noise": "#ff00ff",
    "high_noise": "#ffb3d9",
    "car": "#3f6fd1",
    "other": "#7a68c9",
    "unclassified": "#7a68c9",
}


def as_bytes(colors: list | np.ndarray) -> np.ndarray:
    return np.round(255 * to_rgba_array(colors)[:, :3]).astype(np.uint8)


def distinct_colors(used: Sequence[np.ndarray], count: int) -> np.ndarray:
    """(count, 3) bytes, each as unlike those before it as the palette allows."""
    names = ("tab10", "Set1", "Set2", "Set3", "Dark2", "tab20b")
    palette = as_bytes(np.vstack([colormaps[name](range(colormaps[name].N)) for name in names]))
    palette = palette[palette @ _LUMA >= _DARKEST]
    chosen = [*as_bytes([UNSCORED, "white", "black"]), *used]
    for number in range(count):
        gaps = np.linalg.norm(palette[:, None].astype(int) - chosen[:100], axis=2).min(axis=1)
        chosen.append(palette[gaps.argmax() if gaps.max() else number % len(palette)])
    return np.reshape(chosen[len(chosen) - count :], (count, 3)).astype(np.uint8)


def class_colors(classes: Sequence[str]) -> np.ndarray:
    """(classes + 1, 3) bytes, the last for no class. A name may suggest its colour."""
    unused, known = dict(_BY_WORD), {}
    for label in classes:
        if word := next((word for word in unused if word in label.lower()), None):
            known[label] = as_bytes([unused.pop(word)])[0]
    spare = iter(distinct_colors(list(known.values()), len(classes) - len(known)))
    colors = [known[label] if label in known else next(spare) for label in classes]
    return np.vstack([*colors, as_bytes([UNSCORED])])
