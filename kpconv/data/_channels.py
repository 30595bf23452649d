"""The features that come from a file's fields. They are averaged over each cell."""

import logging

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.config import Config, feature_width
from kpconv.data._labels import find_label_field
from kpconv.errors import DataError, SettingsError
from kpconv.io._columns import unnamed_hint

_log = logging.getLogger(__name__)

FROM_THE_CROP = ("one", "height", "relief", "absolute_height")
_FIELDS = {
    "color": ("red", "green", "blue"),
    "normals": ("nx", "ny", "nz"),
    "returns": ("return_number", "number_of_returns"),
    "intensity": ("intensity",),
    "x": (),
    "y": (),
    "z": (),
}


def is_plain_field(feature: str) -> bool:
    return feature not in FROM_THE_CROP and feature not in _FIELDS


def fields_of(feature: str) -> tuple[str, ...]:
    return _FIELDS.get(feature, (feature.removeprefix("field:"),))


def channel_slices(config: Config) -> dict[str, slice]:
    """Where each feature that is read from the file lies among the channels."""
    slices, start = {}, 0
    for feature in config.features:
        if feature not in FROM_THE_CROP:
            slices[feature] = slice(start, start + feature_width(feature))
            start = slices[feature].stop
    return slices


def read_channels(cloud: Cloud, xyz: np.ndarray, config: Config) -> np.ndarray:
    """(N, channels) float32, still in the file's own scale."""
    features = list(channel_slices(config))
    absent = ["returns"] if _may_go_without_returns(cloud, config) else []
    _check_fields(cloud, [n for f in features if f not in absent for n in fields_of(f)], config)
    columns: list[np.ndarray] = []
    for feature in features:
        if feature in absent:
            columns += [np.zeros(len(cloud))] * feature_width(feature)
            continue
        values = [_read_field(cloud, name) for name in fields_of(feature)]
        if feature == "returns":
            values = _return_terms(*values)
        elif feature in ("x", "y", "z"):
            values = [xyz[:, "xyz".index(feature)]]
        elif feature in config.feature_scaling:
            # Before float32, which would flatten a field such as GPS time.
            mean, deviation = config.feature_scaling[feature]
            values = [(column.astype(np.float64) - mean) / deviation for column in values]
        columns += values
    channels = np.empty((len(cloud), len(columns)), np.float32)
    for number, column in enumerate(columns):
        channels[:, number] = column
    return channels


def _may_go_without_returns(cloud: Cloud, config: Config) -> bool:
    """A model that has practised on crops with no return numbers does not insist on them."""
    lacks_one = any(match_field(name, cloud.fields) is None for name in _FIELDS["returns"])
    return lacks_one and config.augment_returns_drop > 0


def _check_fields(cloud: Cloud, names: list[str], config: Config) -> None:
    found = {name: match_field(name, cloud.fields) for name in names}
    if missing := [name for name, field in found.items() if field is None]:
        raise DataError(
            f"{cloud.name} lacks the fields {', '.join(missing)}, which the features "
            f"({', '.join(config.features)}) need. It has: {', '.join(cloud.fields) or 'none'}. "
            f"{unnamed_hint(cloud)}".rstrip()
        )
    label_field = find_label_field(cloud, config)
    if label_field is not None and label_field in found.values():
        raise SettingsError(f"{label_field!r} holds the labels, so it cannot be a feature.")


def _read_field(cloud: Cloud, name: str) -> np.ndarray:
    values = cloud.find(name)
    if values is None or values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DataError(f"{cloud.name}: the field {name!r} must hold one number a point.")
    if values.dtype.kind == "f" and (bad := np.count_nonzero(~(np.abs(values) < 1e30))):
        raise DataError(f"{cloud.name}: the field {name!r} has {bad:,} values that are not finite.")
    return values


def _return_terms(number: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    """Whether the pulse went on, whether it had hit something before, and how often it split."""
    count = np.maximum(count, 1).astype(np.float32)
    return [np.maximum(number, 1) < count, number > 1, 1 - 1 / count]


class GainMeter:
    """Finds the factors that bring a whole file's colours and intensity to a common scale."""

    def __init__(self, config: Config) -> None:
        self._slices = channel_slices(config)
        self._brightest = self._log_sum = 0.0
        self._log_count = 0

    def add(self, channels: np.ndarray) -> None:
        if "color" in self._slices:
            brightest = float(channels[:, self._slices["color"]].max(initial=0))
            self._brightest = max(self._brightest, brightest)
        if "intensity" in self._slices:
            strengths = np.abs(channels[:, self._slices["intensity"]], dtype=np.float64)
            self._log_sum += np.log(strengths[strengths > 0]).sum()
            self._log_count += int(np.count_nonzero(strengths))

    def gains(self, name: str) -> np.ndarray:
        gains = np.ones(max((part.stop for part in self._slices.values()), default=0), np.float32)
        if "color" in self._slices:
            if self._brightest == 0:
                _log.warning("%s: colour is a feature, but every point is black.", name)
            gains[self._slices["color"]] = 1 / self._white()
        if self._log_count:
            # The geometric mean, which a few glints cannot move.
            gains[self._slices["intensity"]] = np.exp(-self._log_sum / self._log_count)
        return gains

    def _white(self) -> float:
        if self._brightest <= 255:
            return 1 if self._brightest <= 1 else 255
        return 255 * 256 if self._brightest % 256 == 0 else 65535
