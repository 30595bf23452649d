"""The fields after a LAS point's standard ones. Their descriptions and values pass as bytes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from laspy.extradims import get_id_for_extra_dim_type
from laspy.vlrs.known import ExtraBytesStruct

from kpconv.errors import DataError
from kpconv.io.additions import MARK
from kpconv.io.las.container import LONGEST_VLR, Container, Record
from kpconv.progress import warn_once

_EXTRA_BYTES = (b"LASF_Spec", 4)
_DESCRIPTION_SIZE, _LONGEST_NAME, _MOST_UNTYPED_BYTES, _LAST_TYPE = 192, 32, 255, 30
_HAS_NO_DATA = 1  # a bit of the options
_FRACTION_STEPS = 250


@dataclass(frozen=True)
class ExtraField:
    description: ExtraBytesStruct
    name: str  # unlike the description's, it is unique
    start: int = 0  # in the point record that it was read from

    @classmethod
    def new(cls, name: str, dtype: np.dtype, is_ours: bool) -> "ExtraField":
        short_name = name.encode()[:_LONGEST_NAME].decode(errors="ignore").encode()
        note = MARK.encode() if is_ours else b""
        description = ExtraBytesStruct(short_name, get_id_for_extra_dim_type(dtype), note)
        description.options = 0  # No minimum or maximum is recorded.
        return cls(description, name)

    @classmethod
    def of_fractions(cls, name: str) -> "ExtraField":
        """One of ours, in a byte whose scale makes it read from 0 to 1. See `as_fractions`."""
        field = cls.new(name, np.dtype(np.uint8), is_ours=True)
        field.description.scale, field.description.offset = [1 / _FRACTION_STEPS], [0]
        return field

    @property
    def is_ours(self) -> bool:
        return self.description.description == MARK.encode()

    @property
    def size(self) -> int:
        return self.description.dtype().itemsize

    def bytes_in(self, points: np.ndarray) -> np.ndarray:
        return points[:, self.start : self.start + self.size]

    @np.errstate(all="ignore")  # A scale or a mark may be any bytes at all.
    def values_in(self, points: np.ndarray) -> np.ndarray:
        """NaN where a point has the value that stands for no data."""
        description, dtype = self.description, self.description.dtype()
        stored = self.bytes_in(points).copy().view(dtype.base).reshape(len(points), *dtype.shape)
        if description.data_type == 0:
            return stored
        values = stored if description.scale is None else stored * np.array(description.scale)
        values = values if description.offset is None else values + np.array(description.offset)
        if description.options & _HAS_NO_DATA:
            marks = np.frombuffer(bytes(description), f"<{dtype.base.kind}8", 3, offset=40)
            missing = stored == marks[: dtype.itemsize // dtype.base.itemsize].astype(dtype.base)
            values = np.where(missing, np.nan, values) if missing.any() else values
        return values


def as_bytes(values: np.ndarray) -> np.ndarray:
    """(N,) of any type, as (N, itemsize) bytes."""
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), values.itemsize)


def as_fractions(values: np.ndarray) -> np.ndarray:
    """The bytes of a field `of_fractions`. Only zero becomes zero, as it has its own meaning."""
    return np.maximum(np.rint(values * _FRACTION_STEPS).astype(np.uint8), values > 0)


def extra_fields(container: Container, path: Path) -> list[ExtraField]:
    """Fields that together cover every byte after the standard ones."""
    fields: list[ExtraField] = []
    start, end = container.point_format.size, container["point_size"]
    taken = set(container.point_format.standard_dimension_names)

    def add(description: ExtraBytesStruct) -> int:
        name = stated = description.name.decode(errors="replace")
        while name in taken:
            name += "_"
        if name != stated:
            warn_once(f"{path} has two fields named {stated!r}. The second is read as {name!r}.")
        taken.add(name)
        fields.append(ExtraField(description, name, start))
        return fields[-1].size

    content = b"".join(r.content for r in container.records if r.kind == _EXTRA_BYTES)
    for first in range(0, len(content) - _DESCRIPTION_SIZE + 1, _DESCRIPTION_SIZE):
        description = ExtraBytesStruct.from_buffer_copy(content, first)
        if (
            description.data_type > _LAST_TYPE
            or not 0 < description.dtype().itemsize <= end - start
        ):
            warn_once(f"{path} describes extra fields that its points do not hold.")
            break
        start += add(description)
    while start < end:
        name = f"ExtraBytes{start}" if "ExtraBytes" in taken else "ExtraBytes"
        start += add(ExtraBytesStruct(name.encode(), (0, min(end - start, _MOST_UNTYPED_BYTES))))
    return fields


def with_extra_fields(container: Container, fields: list[ExtraField]) -> Container:
    """A copy that describes exactly these fields, in one record."""
    content, header = (
        b"".join(bytes(field.description) for field in fields),
        container.header.copy(),
    )
    size = container.point_format.size + sum(field.size for field in fields)
    if len(content) > LONGEST_VLR or size > LONGEST_VLR:
        raise DataError(f"LAS holds {LONGEST_VLR // _DESCRIPTION_SIZE} extra fields at most.")
    header["point_size"] = size
    old = [record for record in container.records if record.kind == _EXTRA_BYTES]
    record = old[0] if old else Record(*_EXTRA_BYTES, b"Extra Bytes Record", b"")
    vlrs, evlrs = ([r for r in part if r not in old] for part in (container.vlrs, container.evlrs))
    vlrs += [record._replace(content=content)] * bool(fields)
    return replace(container, header=header, vlrs=vlrs, evlrs=evlrs)
