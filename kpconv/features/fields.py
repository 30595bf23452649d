"""Reads the features of each point from a cloud's fields."""

import math

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError, SettingsError
from kpconv.features.table import Feature, scaled_names, with_channels
from kpconv.io.columns import unnamed_hint
from kpconv.settings import CellSettings


class ChannelReader:
    """Reads the chunks of one file, and measures the gains that its channels need."""

    def __init__(self, settings: CellSettings) -> None:
        self._settings = settings
        self._features = list(with_channels(settings.features))
        self.width = sum(feature.width for feature, _ in self._features if feature.read)
        self._gains = [(feature.gain(), own) for feature, own in self._features if feature.gain]

    def read(self, cloud: Cloud, xyz: np.ndarray, label_field: str | None) -> np.ndarray:
        """(N, channels) float32, still in the file's own scale. `xyz` is in metres."""
        present = [pair for pair in self._features if not self._may_lack(cloud, pair[0])]
        self._check_fields(cloud, [name for f, _ in present for name in f.fields], label_field)
        channels = np.zeros((len(cloud), self.width), np.float32)
        for feature, own in present:
            fields = [_read_field(cloud, name, feature) for name in feature.fields]
            if feature.is_vector:
                fields = [fields[axis] for axis in self._settings.upright_axes]
            names = scaled_names(feature)
            for number, column in enumerate(feature.read(xyz, *fields) if feature.read else ()):
                if scaling := self._settings.feature_scaling.get(names[number]):
                    # Before float32, which would flatten a field such as GPS time.
                    column = (column.astype(np.float64) - scaling[0]) / scaling[1]
                channels[:, own.start + number] = column
        return np.nan_to_num(channels, copy=False) if np.isnan(channels.sum()) else channels

    def measure(self, channels: np.ndarray) -> None:
        for gain, own in self._gains:
            gain.add(channels[:, own])

    def gains(self, file_name: str) -> np.ndarray:
        """(channels,): the factors for all that was measured."""
        factors = np.ones(self.width, np.float32)
        for gain, own in self._gains:
            factors[own] = gain.factor(file_name)
        return factors

    def _may_lack(self, cloud: Cloud, feature: Feature) -> bool:
        """Whether the cloud lacks a feature that the model has learnt to do without."""
        is_optional = feature.optional and getattr(self._settings, feature.drop_setting or "") > 0
        return is_optional and any(cloud.find(name) is None for name in feature.fields)

    def _check_fields(self, cloud: Cloud, names: list[str], label_field: str | None) -> None:
        found = {name: match_field(name, cloud.fields) for name in names}
        if missing := [name for name, field in found.items() if field is None]:
            raise DataError(
                f"{cloud.name} lacks the fields {', '.join(missing)}, which the features "
                f"({', '.join(self._settings.features)}) need. "
                f"It has: {', '.join(cloud.fields) or 'none'}. {unnamed_hint(cloud)}".rstrip()
            )
        if label_field in found.values():
            raise SettingsError(f"{label_field!r} holds the labels, so it cannot be a feature.")


def _read_field(cloud: Cloud, name: str, feature: Feature) -> np.ndarray:
    values, width = cloud.find(name), feature.width if feature.is_array else 1
    if values is None or math.prod(values.shape[1:]) != width or values.dtype.kind not in "biuf":
        count = f"{width} numbers" if width > 1 else "one number"
        raise DataError(f"{cloud.name}: the field {name!r} must hold {count} a point.")
    values = values.reshape(len(values), *[width] * feature.is_array)
    # NaN marks a missing value. A field of nothing else is a mistake.
    if values.dtype.kind == "f" and (
        bad := np.count_nonzero(np.abs(values) >= 1e30) or len(values) * np.isnan(values).all()
    ):
        raise DataError(f"{cloud.name}: the field {name!r} has {bad:,} values that are not finite.")
    return values
