"""The fields after a LAS point's standard ones.

laspy reads only the first record that describes them, and forgets parts of it when it writes. So
the descriptions are carried over as they are, and the values as plain bytes.
"""

from dataclasses import dataclass

import laspy
import numpy as np
from laspy.extradims import get_id_for_extra_dim_type
from laspy.vlrs.known import ExtraBytesStruct, ExtraBytesVlr

from kpconv.io.additions import MARK

_LONGEST_NAME = 32
_MOST_UNTYPED_BYTES = 255


@dataclass(frozen=True)
class ExtraField:
    description: ExtraBytesStruct
    start: int = 0  # in the point record that it was read from

    @classmethod
    def new(cls, name: str, dtype: np.dtype, is_ours: bool) -> "ExtraField":
        short_name = name.encode()[:_LONGEST_NAME].decode(errors="ignore").encode()
        note = MARK.encode() if is_ours else b""
        description = ExtraBytesStruct(short_name, get_id_for_extra_dim_type(dtype), note)
        description.options = 0  # No minimum or maximum is recorded.
        return cls(description)

    @property
    def name(self) -> str:
        return self.description.name.decode(errors="replace")

    @property
    def is_ours(self) -> bool:
        return self.description.description == MARK.encode()

    @property
    def size(self) -> int:
        return self.description.dtype().itemsize

    def bytes_in(self, records: np.ndarray) -> np.ndarray:
        return records[:, self.start : self.start + self.size]

    def values_in(self, records: np.ndarray) -> np.ndarray:
        dtype = self.description.dtype()
        values = self.bytes_in(records).copy().view(dtype.base).reshape(-1, *dtype.shape)
        if self.description.data_type == 0:
            return values
        scale, offset = self.description.scale, self.description.offset
        if scale is not None:
            values = values * np.array(scale)
        return values if offset is None else values + np.array(offset)


def as_bytes(values: np.ndarray) -> np.ndarray:
    """(N,) of any type, as (N, itemsize) bytes."""
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), values.itemsize)


def standard_size(header: laspy.LasHeader) -> int:
    return laspy.PointFormat(header.point_format.id).size


def extra_fields(header: laspy.LasHeader) -> list[ExtraField]:
    """Fields that together cover every byte after the standard ones."""
    records = [*header.vlrs, *(header.evlrs or [])]
    fields, start, end = [], standard_size(header), header.point_format.size
    for record in records:
        for description in record.extra_bytes_structs if isinstance(record, ExtraBytesVlr) else []:
            field = ExtraField(description, start)
            if start + field.size <= end:
                fields.append(field)
                start += field.size
    for first in range(start, end, _MOST_UNTYPED_BYTES):
        name = "ExtraBytes" if first == start else f"ExtraBytes{first}"
        size = min(end - first, _MOST_UNTYPED_BYTES)
        fields.append(ExtraField(ExtraBytesStruct(name.encode(), (0, size)), first))
    return fields


def set_extra_fields(header: laspy.LasHeader, fields: list[ExtraField]) -> None:
    """Make `header` describe exactly these fields, in one record."""
    point_format = laspy.PointFormat(header.point_format.id)
    for number, field in enumerate(fields):
        point_format.add_extra_dimension(
            laspy.ExtraBytesParams(f"field{number}", field.description.dtype())
        )
    header.point_format = point_format
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if not isinstance(record, ExtraBytesVlr)]
    if fields:
        content = b"".join(bytes(field.description) for field in fields)
        header.vlrs.append(laspy.VLR("LASF_Spec", 4, "Extra Bytes Record", content))
