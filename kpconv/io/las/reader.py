"""Reads LAS points as clouds, a chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import lazrs
import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.io.additions import decode_classes
from kpconv.io.las.container import STANDARD_TIME, Container
from kpconv.io.las.crs import StatedCrs, read_crs
from kpconv.io.las.extra_bytes import extra_fields
from kpconv.io.las.points import open_las

# Our own records: the predicted classes, and the name of a standard field that took them.
CLASSES, OVERWRITTEN = (b"kpconv", 1), (b"kpconv", 2)
_POINTS_TO_CHECK_A_BOX = 1000
_BASIC_FIELDS = {None, "return_number", "number_of_returns", "classification", "withheld"}
_BASIC_LAYERS = (
    lazrs.SELECTIVE_DECOMPRESS_XY_RETURNS_CHANNEL
    | lazrs.SELECTIVE_DECOMPRESS_Z
    | lazrs.SELECTIVE_DECOMPRESS_CLASSIFICATION
    | lazrs.SELECTIVE_DECOMPRESS_FLAGS
)


def note(container: Container, kind: tuple[bytes, int]) -> str:
    return b"".join(r.content for r in container.vlrs if r.kind == kind).decode(errors="replace")


def extent(path: Path) -> tuple[Cloud, np.ndarray, int] | None:
    """None if the first points belie the header's box."""
    file = open_las(path)
    container, stated = file.container, read_crs(file.container, path)
    xyz = container.positions(next(file.chunks(_POINTS_TO_CHECK_A_BOX)))
    (high, low), slack = container.header["box"].T, np.abs(container.header["scales"])
    if not (len(xyz) and ((xyz >= low - slack) & (xyz <= high + slack))[:, :2].all()):
        return None
    # The first points are a scan line or two, which would be judged to lie on their side.
    return _cloud(xyz[:1], {}, stated, path), np.array([low, high]), file.count


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    return read_only(path, None)


def read_only(path: Path, needed: Sequence[str] | None) -> Iterator[Cloud]:
    """Fields that are not `needed` have their names, but not their values."""
    file = open_las(path)
    container, stated = file.container, read_crs(file.container, path)
    names = list(container.point_format.standard_dimension_names)[3:]
    extras = extra_fields(container, path)
    wanted = set(names if needed is None else (match_field(name, names) for name in needed))
    is_basic = (
        needed is not None
        and wanted <= _BASIC_FIELDS
        and not any(match_field(name, [extra.name for extra in extras]) for name in needed)
    )
    for points in file.chunks(layers=_BASIC_LAYERS if is_basic else lazrs.SELECTIVE_DECOMPRESS_ALL):
        standard, zeros = container.standard_fields(points), np.zeros(len(points), np.uint8)
        fields = {name: np.array(standard[name]) if name in wanted else zeros for name in names}
        fields |= {extra.name: extra.values_in(points) for extra in extras}
        yield replace(
            _cloud(container.positions(points), fields, stated, path),
            _has_standard_time=bool(container["encoding"] & STANDARD_TIME),
            las_codes=True,
            predicted_fields=tuple(extra.name for extra in extras if extra.is_ours),
            predicted_classes=decode_classes(note(container, CLASSES)),
            _overwritten=tuple(note(container, OVERWRITTEN).split()),
        )


def _cloud(xyz: np.ndarray, fields: dict[str, np.ndarray], stated: StatedCrs, path: Path) -> Cloud:
    crs, units, height_unit = stated
    return Cloud(xyz, fields, name=str(path), crs=crs, units=units, _height_unit=height_unit)
