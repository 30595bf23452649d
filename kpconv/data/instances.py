"""The truth for instances: each point's id, and each cell's way to the centre of its instance.

An instance is the cells of one cloud that share a class and an id.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kpconv.cloud import Cloud, match_field
from kpconv.data.blocks import group
from kpconv.data.cells import CellCounts, Cells
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.errors import DataError
from kpconv.io.disk import GrowingArray, release, row_slices
from kpconv.settings import CellSettings, ClassScheme
from kpconv.specs import TO_CENTRE

INSTANCE_ID = "instance_id"  # among the fields of cells and of batches


def lack_of_ids(cloud: Cloud, scheme: ClassScheme) -> str | None:
    """Why the cloud has no true instances; None if it has."""
    if (name := match_field(scheme.instances or "", cloud.fields)) is None:
        fields = ", ".join(cloud.fields) or "none"
        return f"it lacks the field {scheme.instances!r}. It has: {fields}"
    return f"its field {name!r} is a prediction" if name in cloud.predicted_fields else None


def read_ids(cloud: Cloud, scheme: ClassScheme) -> np.ndarray:
    """(N,) int64. Many programs save them as floats, where NaN or a huge value is no instance."""
    if reason := lack_of_ids(cloud, scheme):
        raise DataError(
            f"{cloud.name} has no true instances: {reason}. Name them with --set instances=FIELD, "
            "or do without them with --set instances=null."
        )
    ids = cloud.fields[match_field(scheme.instances or "", cloud.fields) or ""]
    if ids.dtype.kind == "f":
        ids = np.where(np.abs(ids) < 2**62, ids, -1)
    if ids.ndim > 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise DataError(
            f"{cloud.name}: {scheme.instances!r} must hold a whole number for each point."
        )
    # The top bit of a 64-bit hash must not make it negative.
    return (ids % np.uint64(2**63 - 1) if ids.dtype == np.uint64 else ids).astype(np.int64)


def subsample_with_centres(source: Source, settings: CellSettings) -> tuple[Cells, CellCounts]:
    """Labelled cells, with two more fields: INSTANCE_ID, and TO_CENTRE in metres."""

    def with_ids(cloud: Cloud) -> Cloud:
        return replace(cloud, fields=cloud.fields | {INSTANCE_ID: read_ids(cloud, settings)})

    numbered = replace(
        source, read=lambda: map(with_ids, source.read()), halo=lambda: map(with_ids, source.halo())
    )
    with_field = settings.replace(batch_fields=[*settings.batch_fields, INSTANCE_ID])
    cells, counts = subsample_source(numbered, with_field, labelled=True)
    if INSTANCE_ID not in cells.fields_by_name:  # It has no points.
        return cells, counts

    sums = sum_by_instance(cells, lambda rows: cells.xyz[rows])
    layout, fields = np.dtype([*cells.fields.dtype.descr, (TO_CENTRE, "f4", 3)]), GrowingArray()
    for rows, keys, members in _instances_in_parts(cells):
        totals = np.reshape([sums[key] for key in keys], (-1, 4))
        part = np.empty(len(members), layout)
        for name, values in cells.fields_by_name.items():
            part[name] = values[rows]
        part[TO_CENTRE] = (totals[:, :3] / totals[:, 3:])[members] - cells.xyz[rows]
        fields.append(part)
    return replace(cells, fields=fields.finish()), counts


def sum_by_instance(
    cells: Cells, vectors: Callable[[slice], np.ndarray]
) -> dict[tuple[int, int], np.ndarray]:
    """For each label and id: the sums of a vector that each cell has, and the number of cells."""
    sums = defaultdict[tuple[int, int], np.ndarray](lambda: np.zeros(4))
    for rows, keys, members in _instances_in_parts(cells):
        columns = [np.bincount(members, column) for column in (*vectors(rows).T, None)]
        for key, totals in zip(keys, np.transpose(columns), strict=True):
            sums[key] += totals
    return sums


def _instances_in_parts(cells: Cells) -> Iterator[tuple[slice, list[tuple[int, int]], np.ndarray]]:
    """For each range of cells: the labels and ids that it has, and which of them each cell has."""
    for rows in row_slices(len(cells)):
        order, keys, bounds = group(np.c_[cells.labels[rows], cells.fields[INSTANCE_ID][rows]])
        members = np.empty_like(order)
        members[order] = np.arange(len(keys)).repeat(bounds[:, 1] - bounds[:, 0])
        yield rows, [(label, number) for label, number in keys.tolist()], members
        release(cells.xyz, cells.labels, cells.fields)
