"""NumPy's .npy and .npz: a table, a structured array, or arrays by name."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io.columns import cloud_from_columns, name_columns
from kpconv.io.files import explaining_damage

_log = logging.getLogger(__name__)

_TRIPLES = {
    ("x", "y", "z"): ("xyz", "points", "coord", "coords", "pos", "positions", "vertices"),
    ("red", "green", "blue"): ("rgb", "color", "colors", "colour", "colours"),
    ("nx", "ny", "nz"): ("normal", "normals"),
}


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    with explaining_damage(path, "NumPy data without Python objects"):
        # Mapped, so that a header's claim is held against the file's size before it is believed.
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            arrays = {"": content}
        else:
            with content:
                arrays = dict(content)
    yield cloud_from_columns(path, _as_columns(path, arrays, columns))


def _as_columns(
    path: Path, arrays: dict[str, np.ndarray], columns: Sequence[str]
) -> dict[str, np.ndarray]:
    if len(arrays) == 1:
        (array,) = arrays.values()
        if array.dtype.names and array.ndim == 1:
            return {name: array[name] for name in array.dtype.names}
        if array.ndim != 2 or array.shape[1] < 3:
            raise DataError(f"{path} must hold a row for each point, but has shape {array.shape}.")
        return dict(zip(name_columns(path, list(array.T), columns), array.T, strict=True))

    found: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        triple = next((names for names, keys in _TRIPLES.items() if name.lower() in keys), None)
        is_triple = triple is not None and array.shape[1:] == (3,)
        found |= dict(zip(triple or (), array.T, strict=True)) if is_triple else {name: array}
    points = next((array.shape[:1] for name, array in found.items() if name.lower() == "x"), None)
    if others := [name for name, array in found.items() if points and array.shape[:1] != points]:
        _log.warning(
            "%s: left out, as they have no value for each point: %s.", path, ", ".join(others)
        )
    return {n: a[:, 0] if a.shape[1:] == (1,) else a for n, a in found.items() if n not in others}
