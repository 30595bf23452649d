"""A cloud as named columns, which is how most formats hold one."""

from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError


def cloud_from_columns(path: Path, columns: dict[str, np.ndarray]) -> Cloud:
    fields = {
        name: np.array(values, dtype=values.dtype.newbyteorder("="))
        for name, values in columns.items()
    }
    axes = []
    for axis in "xyz":
        name = match_field(axis, fields)
        if name is None or fields[name].ndim != 1 or fields[name].dtype.kind not in "iuf":
            raise DataError(f"{path} has no {axis} coordinate. It has: {', '.join(columns)}.")
        axes.append(fields.pop(name))
    return Cloud(np.stack(axes, axis=1), fields, name=str(path))


def flat_fields(cloud: Cloud) -> dict[str, np.ndarray]:
    """The fields with one number a point; a field of several becomes name_0, name_1, ..."""
    columns = {}
    for name, values in cloud.fields.items():
        if values.dtype.kind not in "biuf":
            raise DataError(
                f"{cloud.name}: the field {name!r} does not hold numbers, "
                "so it cannot be written in this format."
            )
        if values.dtype.kind == "b" or values.dtype == np.float16:
            values = values.astype(np.uint8 if values.dtype.kind == "b" else np.float32)
        if values.ndim == 1:
            columns[name] = values
        else:
            parts = values.reshape(len(values), np.prod(values.shape[1:])).T
            columns |= {f"{name}_{i}": part for i, part in enumerate(parts)}
    return columns
