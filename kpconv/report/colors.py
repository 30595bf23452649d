"""The ways in which a cloud can be coloured, for the viewer and the pictures alike."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb

from kpconv.cloud import Cloud, match_field
from kpconv.io.palette import UNSCORED, as_bytes, class_colors
from kpconv.report.summary import FileLabels, find_output, stored_codes
from kpconv.settings import CellSettings

_RIGHT, _WRONG = "#d5d5d5", "#e0112b"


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


def class_layer(name: str, classes: list[str], places: np.ndarray) -> Layer:
    values = (places % (len(classes) + 1)).astype(np.uint16)
    return Layer(name, "classes", values, class_colors(classes), [*classes, "no class"])


def label_layers(
    classes: list[str], predicted: np.ndarray | None, truth: np.ndarray | None
) -> list[Layer]:
    """The arrays hold places in `classes`, or -1."""
    sides = {"Prediction": predicted, "Truth": truth}
    layers = [class_layer(name, classes, side) for name, side in sides.items() if side is not None]
    if predicted is not None and truth is not None:
        verdicts = np.where((truth < 0) | (predicted < 0), 2, truth != predicted).astype(np.uint16)
        colors = as_bytes([_RIGHT, _WRONG, UNSCORED])
        layers.append(Layer("Error", "classes", verdicts, colors, ["right", "wrong", "not scored"]))
    return layers


def _ramp(name: str, values: np.ndarray, colormap: str, low: float, high: float) -> Layer:
    colors = as_bytes(colormaps[colormap](np.linspace(0.1, 0.95, 64)))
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
            colors[(ids < 0) | (ids == config.no_instance)] = as_bytes([UNSCORED])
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
