"""A cloud as named columns, which is how most formats hold one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError
from kpconv.progress import warn_once

NAME_THEM = "Name them in order, as in --set columns=x,y,z,intensity,label."


@np.errstate(invalid="ignore")  # Widening some kinds of NaN would warn.
def cloud_from_columns(path: Path, columns: dict[str, np.ndarray]) -> Cloud:
    fields = {
        name: np.array(values, dtype=values.dtype.newbyteorder("="))
        for name, values in columns.items()
    }
    axes = []
    for axis in "xyz":
        name = match_field(axis, fields)
        if name is None:
            raise DataError(f"{path} has no {axis} coordinate. It has: {', '.join(columns)}.")
        if fields[name].ndim != 1 or fields[name].dtype.kind not in "iuf":
            raise DataError(
                f"{path}: {name} must hold plain numbers, but begins {fields[name][:1].tolist()}."
            )
        axes.append(fields.pop(name))
    return Cloud(np.stack(axes, axis=1), fields, name=str(path))


def name_columns(path: Path, values: Sequence[np.ndarray], given: Sequence[str]) -> list[str]:
    """Names for the columns of a file that has none."""
    if len(given) == len(values):
        return list(given)
    if len(values) == 3:
        return list("xyz")
    problem = f"{path} has {len(values)} columns with no names."
    if given:
        raise DataError(f"{problem} The setting columns gives {len(given)}. {NAME_THEM}")
    if _numbers_the_points(values):
        raise DataError(f"{problem} The first seems to number the points. {NAME_THEM}")
    warn_once(f"{problem} The first three are taken as x, y and z. {NAME_THEM}")
    return [*"xyz", *(f"column_{number}" for number in range(4, len(values) + 1))]


def _numbers_the_points(values: Sequence[np.ndarray]) -> bool:
    """Whether the first column has names, a count, or distinct whole numbers beside fractions."""
    first, second = values[0], values[min(len(values), 2) - 1]
    if first.dtype.kind not in "iuf" or (len(first) > 2 and (np.diff(first) == 1).all()):
        return True
    is_whole = (first == first.round()).all() and len(np.unique(first)) == len(first) > 2
    return bool(is_whole and second.dtype.kind == "f" and (second != second.round()).any())


def unnamed_hint(cloud: Cloud) -> str:
    return f"Its columns have no names. {NAME_THEM} " if "column_4" in cloud.fields else ""


def flat_fields(cloud: Cloud, text_allowed: bool = False) -> dict[str, np.ndarray]:
    """The fields with one number a point; a field of several becomes name_0, name_1, ..."""
    columns = {}
    for name, values in cloud.fields.items():
        if values.dtype.kind not in "biuf" + "U" * text_allowed:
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
            named = {f"{name}_{i}": part for i, part in enumerate(parts)}
            if taken := sorted(named.keys() & cloud.fields.keys()):
                raise DataError(
                    f"A column of the field {name!r} would be written as {taken[0]!r}, which is "
                    "the name of another field. Rename one of them."
                )
            columns |= named
    return columns
