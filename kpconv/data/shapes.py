"""Turns whole shapes into Cells. A shape is small, so it needs no blocks, threads or disk."""

from collections.abc import Sequence

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import join_clouds
from kpconv.data.batch_fields import FieldReader, pool_fields
from kpconv.data.cells import CellCounts, Cells, Role
from kpconv.data.frame import in_metres, in_unit_ball
from kpconv.data.labels import (
    allowed_classes,
    class_lookup,
    count_codes,
    find_label_field,
    holds_predictions,
    read_meant_codes,
    usable_points,
)
from kpconv.data.source import Source
from kpconv.data.subsampler import Subsampler
from kpconv.features.fields import ChannelReader
from kpconv.features.table import frames_of
from kpconv.geometry import grid_subsample
from kpconv.settings import CellSettings
from kpconv.specs import SHAPE_TASKS

Shape = tuple[Cells, CellCounts]


def takes_whole_shapes(settings: CellSettings) -> bool:
    """Whether each cloud is one input of the network, with nothing around it."""
    return settings.task in SHAPE_TASKS and not settings.has_context


class ShapeSubsampler:
    """Gives the cells that `Subsampler` would, in one bucket. Shapes share what can be prepared."""

    def __init__(self, settings: CellSettings, labelled: bool) -> None:
        self._settings, self._labelled = settings, labelled
        self._classes_of, self._labels = class_lookup(settings), len(allowed_classes(settings))
        self._has_terrain = "world" in frames_of(settings.features)

    def subsample_all(self, sources: Sequence[Source]) -> list[Shape]:
        return [self.subsample(source) for source in sources]

    def subsample(self, source: Source) -> Shape:
        settings, labelled = self._settings, self._labelled and source.labelled
        cloud = join_clouds(list(source.read()))
        if self._has_terrain or len(cloud) == 0 or not usable_points(cloud, settings).all():
            general = Subsampler(settings, labelled)
            cells, (counts,) = general.finish([general.add(source).checked()])
            return cells, counts

        truth, unlisted = np.full(len(cloud), IGNORED, np.int16), []
        if labelled:
            truth = self._classes_of(codes := read_meant_codes(cloud, settings))
            if truth.min() == IGNORED:
                unlisted = sorted(count_codes(codes[truth == IGNORED]).items())
        xyz = in_metres(cloud, settings)
        xyz = in_unit_ball(xyz) if settings.normalize_shapes else xyz
        reader = ChannelReader(settings)
        reader.measure(channels := reader.read(cloud, xyz, find_label_field(cloud, settings)))
        channels *= reader.gains(source.name)

        votes = truth if truth.min() < truth.max() else None  # or there is nothing to vote on
        grid = grid_subsample(
            xyz, settings.cell_size, channels, votes, ignore_label=IGNORED, threads=1
        )
        size = len(grid.points)
        labels = truth[:size] if grid.labels is None else grid.labels
        assert grid.features is not None
        fields = pool_fields(FieldReader(settings.batch_fields).read(cloud), grid.inverse, size)
        cells = self.as_cells(grid.points, grid.features, labels, fields, grid.inverse, truth)
        class_cells, class_points = cells.bucket_counts[0].tolist(), self._count(truth).tolist()
        is_predicted = labelled and holds_predictions(cloud, settings)
        return cells, CellCounts(size, 0, class_cells, class_points, unlisted, is_predicted)

    def as_cells(
        self,
        xyz: np.ndarray,
        channels: np.ndarray,
        labels: np.ndarray,
        fields: np.ndarray,
        point_cells: np.ndarray,
        truth: np.ndarray,
    ) -> Cells:
        buckets = np.array([[0, 0, 0, len(xyz)]])
        return Cells(
            xyz=xyz,
            channels=channels,
            labels=labels,
            owned=np.ones(len(xyz), bool),
            buckets=buckets,
            bucket_counts=self._count(labels)[None],
            bucket_owned=np.ones(1, bool),
            context_xyz=xyz[:0],
            context_channels=channels[:0],
            context_buckets=buckets[:0],
            fields=fields,
            point_cells=point_cells,
            point_roles=np.full(len(truth), Role.MEMBER, np.uint8),
            truth=truth,
        )

    def _count(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels - IGNORED, minlength=self._labels + 1)[1:]
