"""The shapes of a split, packed in one entry of the cache."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kpconv.data.cache import CloudSet, check_batch_fields, ensure_entry, entry_path, open_entry
from kpconv.data.cells import Cells, refuse_own_labels
from kpconv.data.shapes import ShapeSubsampler, takes_whole_shapes
from kpconv.data.source import Source
from kpconv.data.workers import map_groups
from kpconv.errors import DataError
from kpconv.io.disk import GrowingArray
from kpconv.progress import progress
from kpconv.settings import CellSettings
from kpconv.settings.base import CELLS, READING


def open_clouds(sources: Sequence[Source], settings: CellSettings) -> CloudSet:
    """The cached cells of a split: one entry for all its shapes, or one for each scene."""
    return (PackedShapes if takes_whole_shapes(settings) else CloudSet)(sources, settings)


class _Pack(NamedTuple):
    """Shapes end to end. Training needs only their cells, and not the way back to the points."""

    sizes: np.ndarray  # (shapes, 2): the rows that each has in `xyz`, and in `labels`
    xyz: np.ndarray  # float32, as the network gets it
    channels: np.ndarray
    fields: np.ndarray
    labels: np.ndarray  # of each cell; but only one for a shape whose cells all agree


class _Totals(NamedTuple):
    class_points: np.ndarray
    unlisted: Counter[int]


class PackedShapes(CloudSet):
    """It keeps totals, and no `counts` for each shape."""

    def __init__(self, sources: Sequence[Source], settings: CellSettings) -> None:
        self.sources, self._settings = sources, settings
        self._subsampler = ShapeSubsampler(settings, labelled=True)
        path = entry_path(sources, settings, READING | CELLS, "shapes")
        totals = ensure_entry(path, self._build_pack)
        self._pack = _Pack(*open_entry(path)[1])
        self._starts = np.pad(self._pack.sizes.cumsum(axis=0), [(1, 0), (0, 0)])

        self.counts, self.densities = [], []
        self.sizes = self._pack.sizes[:, 0].astype(np.int64)
        self.class_points = np.array(totals["class_points"])
        self.unlisted = Counter(dict(totals["unlisted"]))
        self.class_cells = np.zeros((len(sources), len(self.class_points)), np.int64)
        for shape, size in enumerate(self.sizes.tolist()):
            labels = self._labels(shape)
            if len(labels) == 1 and labels[0] >= 0:
                self.class_cells[shape, labels[0]] = size
            else:
                np.add.at(self.class_cells[shape], labels[labels >= 0], 1)

    def __getitem__(self, cloud: int) -> Cells:
        pack, rows = self._pack, slice(*self._starts[cloud : cloud + 2, 0])
        xyz = pack.xyz[rows].astype(np.float64)
        labels = np.broadcast_to(self._labels(cloud), len(xyz)).copy()
        channels, fields = pack.channels[rows].copy(), pack.fields[rows].copy()
        no_points = np.empty(0, np.int32), labels[:0]
        return self._subsampler.as_cells(xyz, channels, labels, fields, *no_points)

    def _labels(self, shape: int) -> np.ndarray:
        return self._pack.labels[self._starts[shape, 1] : self._starts[shape + 1, 1]]

    def _build_pack(self) -> tuple[dict[str, Any], Iterable[np.ndarray]]:
        columns, layouts, done = defaultdict[int, GrowingArray](GrowingArray), set(), 0
        class_points, unlisted = list[np.ndarray](), Counter[int]()
        with progress("Subsampling") as report:
            for group, (pack, totals) in map_groups(self._pack_group, self.sources):
                layouts.add(pack.fields.dtype)
                _check_one_layout(layouts)
                for place, values in enumerate(pack):
                    columns[place].append(values)
                class_points.append(totals.class_points)
                unlisted += totals.unlisted
                report((done := done + len(group)) / len(self.sources), group[-1].name)
        facts = {"class_points": np.sum(class_points, axis=0).tolist()}
        return facts | {"unlisted": [*unlisted.items()]}, [c.finish() for c in columns.values()]

    def _pack_group(self, sources: Sequence[Source]) -> tuple[_Pack, _Totals]:
        packs, class_points, unlisted = [], [], Counter[int]()
        for source in sources:
            cells, counts = self._subsampler.subsample(source)
            refuse_own_labels(source, counts)
            check_batch_fields(source, cells, self._settings)
            labels = cells.labels[:1] if (cells.labels == cells.labels[:1]).all() else cells.labels
            sizes = np.array([[len(cells), len(labels)]], np.int32)
            xyz = cells.xyz.astype(np.float32)
            packs.append(_Pack(sizes, xyz, cells.channels, cells.fields, labels))
            class_points.append(counts.class_points)
            unlisted.update(dict(counts.unlisted))
        _check_one_layout({pack.fields.dtype for pack in packs})
        joined = _Pack(*map(np.concatenate, zip(*packs, strict=True)))
        return joined, _Totals(np.sum(class_points, axis=0), unlisted)


def _check_one_layout(layouts: set[np.dtype]) -> None:
    if len(layouts) > 1:
        raise DataError(
            f"The batch_fields differ in type or shape between shapes: {sorted(map(str, layouts))}."
        )
