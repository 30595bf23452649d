"""A point cloud in memory, whatever file it came from."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kpconv.errors import DataError

__all__ = ["Cloud"]

# What programs call the same field, in order of preference. Spelling is compared loosely.
_SYNONYMS = {
    "x": ("x", "easting", "east", "e"),
    "y": ("y", "northing", "north", "n"),
    "z": ("z", "elevation", "elev", "height", "altitude", "h"),
    "label": ("label", "labels", "class", "classification", "classid", "semantic", "semclass"),
    "red": ("red", "r", "diffusered"),
    "green": ("green", "g", "diffusegreen"),
    "blue": ("blue", "b", "diffuseblue"),
    "intensity": ("intensity", "reflectance", "remission", "i"),
    "return_number": ("returnnumber", "returnnum"),
    "number_of_returns": ("numberofreturns", "numreturns"),
    "nx": ("nx", "normalx"),
    "ny": ("ny", "normaly"),
    "nz": ("nz", "normalz"),
}
_UNIT = r"([cm]?m|met(re|er)s?|(us[ -]?(survey )?|s)?(ft|feet|foot)|ft ?us)"
_SAMPLE_POINTS = 2000


@dataclass(frozen=True, eq=False)
class Cloud:
    """A point cloud: positions as the file gives them, and every other value of each point.

    `len(cloud)` counts the points, and `cloud[rows]` picks some by a mask, a slice or indices.

    Args:
        xyz: (N, 3) positions in the file's own units. They are kept as float64.
        fields: Arrays of N rows each, by name.
        name: What messages call the cloud.
        crs: The coordinate system as WKT, if it is known.
        units: The metres in one unit of x, y and z. NaN stands for degrees, and None for unknown.
        las_codes: Whether `classification` has the LAS standard's codes, where 7 and 18 are noise.
        predicted_fields: The fields that an earlier prediction added, which a new one may replace.
        predicted_classes: The names and codes of the classes of the model that added them.

    Raises:
        DataError: `xyz` is not (N, 3), or a field does not have N rows.
    """

    xyz: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    name: str = field(default="the cloud", kw_only=True)
    crs: str | None = field(default=None, kw_only=True)
    units: tuple[float, float, float] | None = field(default=None, kw_only=True)
    las_codes: bool = field(default=False, kw_only=True)
    predicted_fields: tuple[str, ...] = field(default=(), kw_only=True)
    predicted_classes: dict[str, list[int]] = field(default_factory=dict, kw_only=True)
    # The user's fields that a prediction wrote into, which are therefore no truth.
    _overwritten: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    # The metres in a unit of z, for a file that states that alone.
    _height_unit: float | None = field(default=None, kw_only=True, repr=False)
    # For LAS, whether `gps_time` is adjusted standard time, and not seconds of the week.
    _has_standard_time: bool | None = field(default=None, kw_only=True, repr=False)
    # For a chunk of a file, some positions of its first chunk, so that all are judged alike.
    _sample: np.ndarray | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        xyz = np.asarray(self.xyz, dtype=np.float64)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise DataError(f"{self.name}: xyz must have shape (N, 3), got {xyz.shape}.")
        fields = {name: np.asarray(values) for name, values in self.fields.items()}
        for name, values in fields.items():
            if values.shape[:1] != (len(xyz),):
                raise DataError(
                    f"{self.name}: the field {name!r} has shape {values.shape}, "
                    f"but there are {len(xyz)} points."
                )
        object.__setattr__(self, "xyz", xyz)
        object.__setattr__(self, "fields", fields)

    def __len__(self) -> int:
        return len(self.xyz)

    def __getitem__(self, rows: np.ndarray | slice) -> "Cloud":
        """The points that a mask, a slice or an array of indices picks."""
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, xyz=self.xyz[rows], fields=fields)

    def _sampled(self) -> np.ndarray:
        """A few finite positions, from which to judge the cloud's frame."""
        if self._sample is not None:
            return self._sample
        some = self.xyz[:: 1 + len(self) // _SAMPLE_POINTS]
        is_sane = np.abs(some) < 1e12
        return some.copy() if is_sane.all() else some[is_sane.all(axis=1)]

    def find(self, name: str) -> np.ndarray | None:
        """Look up a field, in any letter case or under one of its usual other names.

        Args:
            name: Such as "intensity", which also finds "Reflectance". docs/formats.md lists them.

        Returns:
            The field's (N, ...) values, or None if the cloud has no such field.
        """
        found = match_field(name, self.fields)
        return None if found is None else self.fields[found]


@functools.lru_cache(1024)
def _loosely(name: str) -> str:
    return re.sub(rf"^scalar_|[(\[]{_UNIT}[)\]]|[\W_]", "", name.lower())


def match_field(name: str, available: Iterable[str]) -> str | None:
    names = list(available)
    if name in names:
        return name
    spellings = _SYNONYMS.get(name, (_loosely(name),))
    return next((n for spelling in spellings for n in names if _loosely(n) == spelling), None)


def join_clouds(parts: Sequence[Cloud]) -> Cloud:
    """Parts with the same fields, end to end."""
    if len(parts) == 1:
        return parts[0]
    fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
    return replace(parts[0], xyz=np.concatenate([part.xyz for part in parts]), fields=fields)
