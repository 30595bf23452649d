"""The Point Cloud Library's PCD."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pypcd4

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.io.columns import cloud_from_columns
from kpconv.io.files import explaining_damage

_PADDING_PREFIX = "#$%&~~"  # how pypcd4 renames the fields called "_"
_MOST_VALUES = 10_000
_BEST_COMPRESSION = 100  # LZF cannot do better.


def read(path: Path, columns: Sequence[str]) -> Iterator[Cloud]:
    content = path.read_bytes()
    end = re.search(rb"^DATA[ \t]+(\w+)[ \t\r]*\n", content, re.MULTILINE)
    if end is None:
        raise DataError(f"{path} is not a PCD file, or its header is cut short.")
    lines = [
        line.strip() for line in content[: end.end()].decode("utf-8-sig", "replace").splitlines()
    ]
    body = content[end.end() :]
    if end[1] == b"ascii":
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    with explaining_damage(path, "PCD"):
        header = pypcd4.MetaData.parse_header(lines)
        if sum(header.count) > _MOST_VALUES:
            raise DataError(f"{path} has over {_MOST_VALUES:,} values a point, which is the limit.")
        cut_short = DataError(f"{path} is cut short: its header promises {header.points:,} points.")
        if header.points * header.build_dtype().itemsize > _BEST_COMPRESSION * len(body):
            raise cut_short
        tidy = "".join(f"{line}\n" for line in lines if line).encode() + body
        points = np.atleast_1d(pypcd4.PointCloud.from_fileobj(io.BytesIO(tidy)).pc_data)
    if len(points) < header.points:  # pypcd4 does not check.
        raise cut_short

    fields = {n: points[n] for n in points.dtype.names or () if not n.startswith(_PADDING_PREFIX)}
    for name in [
        name for name in fields if name.lower() in ("rgb", "rgba") and fields[name].itemsize == 4
    ]:
        packed = np.ascontiguousarray(fields.pop(name)).view(np.uint32)
        shifts = {"red": 16, "green": 8, "blue": 0} | ({"alpha": 24} if len(name) == 4 else {})
        fields |= {color: (packed >> shift).astype(np.uint8) for color, shift in shifts.items()}
    yield cloud_from_columns(path, fields)
