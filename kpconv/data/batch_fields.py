"""The fields that travel to `Batch.fields`: from each point, to each cell, to a batch."""

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.geometry.arguments import times

TYPES: dict[str, type] = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}


class FieldReader:
    """Reads those of the fields that its first cloud has, as new data need not have a target."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._layout: np.dtype | None = None

    def read(self, cloud: Cloud) -> np.ndarray:
        """(N,) records, with a member for each field."""
        found = {name: values for name in self._names if (values := cloud.find(name)) is not None}
        if wrong := [name for name, values in found.items() if values.dtype.kind not in TYPES]:
            raise DataError(f"{cloud.name}: the field {wrong[0]!r} does not hold numbers.")
        layout = np.dtype([(name, TYPES[v.dtype.kind], v.shape[1:]) for name, v in found.items()])
        if self._layout is None:
            self._layout = layout
        elif layout != self._layout:
            raise DataError(
                f"{cloud.name} differs from the points before it in its batch_fields "
                f"({', '.join(self._names)}): in which it has, or in their types or shapes."
            )
        records = np.empty(len(cloud), layout)
        for name, values in found.items():
            records[name] = values
        return records


def pool_fields(records: np.ndarray, cell_of_point: np.ndarray, cells: int) -> np.ndarray:
    """Each cell's mean of floats, without NaN; or its commonest integer, the smallest if tied."""
    pooled = np.empty(cells, records.dtype)
    for name in records.dtype.names or ():
        pool = _mean if records[name].dtype.kind == "f" else _commonest
        for channel in np.ndindex(records[name].shape[1:]):
            pooled[name][:, *channel] = pool(records[name][:, *channel], cell_of_point, cells)
    return pooled


@np.errstate(invalid="ignore")
def _mean(values: np.ndarray, cell_of_point: np.ndarray, cells: int) -> np.ndarray:
    known = ~np.isnan(values)
    sums = np.bincount(cell_of_point[known], values[known], cells)
    return sums / np.bincount(cell_of_point[known], minlength=cells)


def _commonest(values: np.ndarray, cell_of_point: np.ndarray, cells: int) -> np.ndarray:
    distinct, ranks = np.unique(values, return_inverse=True)
    base = max(len(distinct), 1)
    pairs, counts = np.unique(cell_of_point.astype(np.int64) * base + ranks, return_counts=True)
    ordered = pairs[np.lexsort((-counts, pairs // base))]
    return distinct[ordered[np.searchsorted(ordered // base, np.arange(cells))] % base]


def follow(name: str, kind: str, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """A "vector", a "normal" or a "length", once its points have been multiplied by `matrix`."""
    if values.dtype.kind != "f" or (kind != "length" and values.shape[1:][-1:] != (3,)):
        wanted = "floats" if kind == "length" else "floats, three along the last axis"
        raise DataError(
            f"The field {name!r} holds {values.dtype} in rows of shape {values.shape[1:]}, but "
            f"one in {kind}_fields must hold {wanted}."
        )
    if kind == "length":
        return values * float(abs(np.linalg.det(matrix)) ** (1 / 3))
    turn = np.linalg.pinv(matrix).T if kind == "normal" else matrix
    return times(values.reshape(-1, 3), turn).reshape(values.shape).astype(values.dtype)


def join_field(name: str, parts: list[np.ndarray]) -> np.ndarray:
    """The crops of a batch, which come from several clouds, end to end."""
    if len(kinds := {(str(part.dtype), *part.shape[1:]) for part in parts}) > 1:
        raise DataError(f"The field {name!r} differs in type or shape between clouds: {kinds}.")
    return np.concatenate(parts)
