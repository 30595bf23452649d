"""The ways in which a cloud can be coloured, for the viewer and the pictures alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb, to_rgba_array

from kpconv.cloud import Cloud, match_field
from kpconv.report.summary import FileLabels, find_output, stored_codes
from kpconv.settings import CellSettings

_UNSCORED, _RIGHT, _WRONG = "#8a8f98", "#d5d5d5", "#e0112b"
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


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Literal["classes", "ramp", "rgb"]
    values: np.ndarray  # a place in `names`; a number; or three bytes
    colors: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.uint8))
    names: list[str] = field(default_factory=list)
    low: float = 0.0  # the ends of a ramp
    high: float = 1.0
    ids: np.ndarray | None = None  # of each point's instance, which the colours stand for

    def paint(self) -> np.ndarray:
        """(N, 3) bytes."""
        if self.kind == "ramp":
            shares = np.clip((self.values - self.low) / (self.high - self.low or 1), 0, 1)
            return self.colors[np.round(shares * (len(self.colors) - 1)).astype(int)]
        return self.values if self.kind == "rgb" else self.colors[self.values]


class Sampled(Protocol):
    """Some of a file's points, and the classes of them all."""

    @property
    def sample(self) -> Cloud: ...

    @property
    def labels(self) -> FileLabels: ...


def _as_bytes(colors: list | np.ndarray) -> np.ndarray:
    return np.round(255 * to_rgba_array(colors)[:, :3]).astype(np.uint8)


def distinct_colors(used: Sequence[np.ndarray], count: int) -> np.ndarray:
    """(count, 3) bytes, each as unlike those before it as the palette allows."""
    names = ("tab10", "Set1", "Set2", "Set3", "Dark2", "tab20b")
    palette = _as_bytes(np.vstack([colormaps[name](range(colormaps[name].N)) for name in names]))
    palette = palette[palette @ _LUMA >= _DARKEST]
    chosen = [*_as_bytes([_UNSCORED, "white", "black"]), *used]
    for number in range(count):
        gaps = np.linalg.norm(palette[:, None].astype(int) - chosen[:100], axis=2).min(axis=1)
        chosen.append(palette[gaps.argmax() if gaps.max() else number % len(palette)])
    return np.reshape(chosen[len(chosen) - count :], (count, 3)).astype(np.uint8)


def class_layer(name: str, classes: list[str], places: np.ndarray) -> Layer:
    """A class has the colour that people expect where its name suggests one."""
    unused, known = dict(_BY_WORD), {}
    for label in classes:
        if word := next((word for word in unused if word in label.lower()), None):
            known[label] = _as_bytes([unused.pop(word)])[0]
    spare = iter(distinct_colors(list(known.values()), len(classes) - len(known)))
    colors = [known[label] if label in known else next(spare) for label in classes]
    values = (places % (len(classes) + 1)).astype(np.uint16)
    return Layer(
        name,
        "classes",
        values,
        np.vstack([*colors, _as_bytes([_UNSCORED])]),
        [*classes, "no class"],
    )


def label_layers(
    classes: list[str], predicted: np.ndarray | None, truth: np.ndarray | None
) -> list[Layer]:
    """The arrays hold places in `classes`, or -1."""
    sides = {"Prediction": predicted, "Truth": truth}
    layers = [class_layer(name, classes, side) for name, side in sides.items() if side is not None]
    if predicted is not None and truth is not None:
        verdicts = np.where((truth < 0) | (predicted < 0), 2, truth != predicted).astype(np.uint16)
        colors = _as_bytes([_RIGHT, _WRONG, _UNSCORED])
        layers.append(Layer("Error", "classes", verdicts, colors, ["right", "wrong", "not scored"]))
    return layers


def _ramp(name: str, values: np.ndarray, colormap: str, low: float, high: float) -> Layer:
    colors = _as_bytes(colormaps[colormap](np.linspace(0.1, 0.95, 64)))
    return Layer(name, "ramp", values.astype(np.float32), colors, low=float(low), high=float(high))


def _instance_layers(cloud: Cloud, config: CellSettings) -> list[Layer]:
    """Those that kpconv found, and the file's own."""
    ours = next((name for name in cloud.predicted_fields if name.endswith("instance")), None)
    others = cloud.fields.keys() - {ours}
    fields = {"Instance": ours, "Own instance": match_field(config.instances or "instance", others)}
    layers = []
    for title, name in fields.items():
        if name and (ids := cloud.fields[name]).ndim == 1 and ids.dtype.kind in "iuf":
            ids = np.nan_to_num(ids, nan=-1, posinf=-1, neginf=-1).astype(np.float64)
            # Steps of the golden ratio give instances that were numbered in turn unlike hues.
            hsv = np.c_[ids * 0.618034 % 1, 0.5 + ids % 3 / 5, 0.8 + ids % 2 / 5]
            colors = np.round(255 * hsv_to_rgb(hsv)).astype(np.uint8)
            colors[(ids < 0) | (ids == config.no_instance)] = _as_bytes([_UNSCORED])
            layers.append(Layer(title if ours else "Instance", "rgb", colors, ids=ids))
    return layers


def layers_of(summary: Sampled, config: CellSettings) -> list[Layer]:
    """Each that the file's fields allow; height at the least."""
    cloud, labels = summary.sample, summary.labels
    truth, predicted = stored_codes(cloud, config)
    layers = label_layers(
        list(labels.classes),
        labels.places(predicted) if labels.has_prediction else None,
        labels.true_places(truth) if labels.has_truth else None,
    )
    layers += _instance_layers(cloud, config)
    if (confidence := find_output(cloud, "confidence")) is not None and confidence.ndim == 1:
        values = np.nan_to_num(confidence, posinf=0, neginf=0)
        layers.append(_ramp("Confidence", values, "magma", 0, max(1, values.max())))
    if (intensity := cloud.find("intensity")) is not None and intensity.ndim == 1:
        values = np.nan_to_num(intensity, posinf=0, neginf=0)
        if values.dtype.kind in "iuf" and values.any():
            layers.append(_ramp("Intensity", values, "gray", *np.quantile(values, [0.02, 0.98])))
    layers.append(
        _ramp("Height", cloud.xyz[:, 2], "turbo", *np.quantile(cloud.xyz[:, 2], [0.01, 0.99]))
    )
    channels = [cloud.find(name) for name in ("red", "green", "blue")]
    if all(channel is not None and channel.ndim == 1 for channel in channels):
        rgb = np.nan_to_num(np.array(channels, np.float32).T, posinf=0).clip(min=0)
        if brightest := rgb.max():
            white = next((top for top in (1, 255, 65535) if brightest <= top), brightest)
            layers.append(Layer("RGB", "rgb", np.round(rgb * (255 / white)).astype(np.uint8)))
    return layers
