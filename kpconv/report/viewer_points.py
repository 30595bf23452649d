"""The points that one view shows: those of a file, or of a box across the tiles of a survey."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud, join_clouds
from kpconv.data.edits import Classes, Fingerprint, join_classes, prediction_field
from kpconv.data.labels import LAS_CLASS_NAMES, find_label_field, holds_predictions
from kpconv.errors import DataError, SettingsError
from kpconv.io.additions import decode_classes
from kpconv.io.finding import find_clouds
from kpconv.io.formats import is_las, read_chunks, read_extent
from kpconv.io.geopackage import read_points
from kpconv.io.las.points import open_las
from kpconv.io.las.reader import CLASSES, note
from kpconv.io.ownership import PRIVATE
from kpconv.report.summary import NO_CODE, FileLabels, count_pairs, stored_codes
from kpconv.settings import CellSettings
from kpconv.settings.data import MOST_CLASSES

Box = tuple[float, float, float, float]  # the lowest x and y, then the highest, in a file's units

LAS_NAMES = LAS_CLASS_NAMES | {7: "low_noise", 18: "high_noise"}
_PAST_THE_POINTS = 0.01  # of their extent. A place may be the middle of a pixel at the edge.
_DELIVERED_CODES = (1, 2, 3, 4, 5, 6, 7, 9, 14, 15, 17, 18)  # offered even where a tile has none


@dataclass(frozen=True)
class Viewed:
    files: list[Path]  # those that have any of the points
    points: int
    corners: np.ndarray  # (2, 3), in the files' units
    labels: FileLabels
    sample: Cloud  # Classes that kpconv wrote into a field of the user's are its `preds` too.
    field: str  # the one that corrections change
    fingerprint: str


def read_view(paths: Sequence[Path], box: Box | None, config: CellSettings, most: int) -> Viewed:
    """The sample has all the points, in order, if there are no more than `most`."""
    if box and not (box[0] < box[2] and box[1] < box[3]):
        raise SettingsError("--box takes XMIN YMIN XMAX YMAX, with each minimum below its maximum.")
    sample, pairs, points = _Sample(most), Counter[tuple[int, int]](), 0
    firsts, fingerprints = dict[Path, Cloud](), list[str]()
    tiles = _tiles_in(paths)
    # Those of the tiles outside the box too, so that a class added here takes none of their codes.
    classes = join_classes(map(_noted_classes, filter(is_las, tiles)))
    for path in (tile for tile in tiles if box is None or _may_overlap(tile, box, config)):
        fingerprint = Fingerprint()
        for cloud in read_chunks(path, config.columns):
            fingerprint.add(cloud)
            cloud = cloud[_in_box(cloud.xyz, box)] if box else cloud
            if len(cloud) == 0:
                continue
            firsts.setdefault(path, cloud[:0])
            _check_alike(cloud, next(iter(firsts.values())), config)
            classes = join_classes([classes, cloud.predicted_classes])
            cloud, points = _with_preds(cloud, classes, config), points + len(cloud)
            pairs += count_pairs(*stored_codes(cloud, config))
            sample.add(cloud[np.isfinite(cloud.xyz).all(axis=1)])
        if path in firsts:
            fingerprints.append(fingerprint.of(_corrected_field(firsts[path], config)))
    if not sample.corners:
        raise DataError(_why_nothing(paths, tiles, box, config))

    first = next(iter(firsts.values()))
    if first.las_codes and not prediction_field(first) and holds_predictions(first, config):
        classes = _with_las_classes(classes, {code for _, code in pairs})
    cloud = replace(sample.joined(), predicted_classes=classes)
    return Viewed(
        list(firsts),
        points,
        np.array([np.min(sample.corners, axis=0), np.max(sample.corners, axis=0)]),
        FileLabels.of(cloud, pairs, config),
        cloud,
        _corrected_field(first, config),
        " ".join(map(str, [*fingerprints, *(box or ())])),
    )


def review_places(viewed: Viewed) -> Iterator[tuple[np.ndarray, str]]:
    """Where a delivery's review says to look, within the view, and why; the costliest first."""
    low, high = viewed.corners[:, :2]
    slack = _PAST_THE_POINTS * (high - low)
    deliveries = (f.parent for file in viewed.files for f in file.absolute().parents if _is_laz(f))
    for review in filter(Path.exists, (each / "review.gpkg" for each in dict.fromkeys(deliveries))):
        xy, columns = read_points(review, "places")
        if not {"rank", "description"} <= columns.keys():
            raise DataError(f"{review} lacks its ranks or descriptions. Move it away.")
        rows = np.flatnonzero(_in_box(xy, np.concatenate([low - slack, high + slack])))
        for row in sorted(rows, key=lambda row: columns["rank"][row]):
            yield xy[row], f"{columns['rank'][row]}. {columns['description'][row]}"


class _Sample:
    """An even sample of clouds that come one by one, with the fields that they all have."""

    def __init__(self, most: int) -> None:
        self.corners: list[np.ndarray] = []
        self._most, self._rng = most, np.random.default_rng(0)
        self._parts, self._keys = list[Cloud](), np.empty(0)

    def add(self, cloud: Cloud) -> None:
        self.corners += [cloud.xyz.min(axis=0), cloud.xyz.max(axis=0)] if len(cloud) else []
        self._parts.append(cloud)
        self._keys = np.append(self._keys, self._rng.random(len(cloud)))
        if len(self._keys) > self._most:
            kept = np.sort(np.argpartition(self._keys, self._most)[: self._most])
            self._parts, self._keys = [self.joined()[kept]], self._keys[kept]

    def joined(self) -> Cloud:
        first, *others = self._parts
        shared = {n: v for n, v in first.fields.items() if all(n in c.fields for c in others)}
        return join_clouds([replace(first, fields=shared), *others])


def _is_laz(folder: Path) -> bool:
    """Whether it is the folder of a delivery's tiles."""
    return folder.name == "laz" and (folder.parent / PRIVATE).is_dir()


def _tiles_in(paths: Sequence[Path]) -> list[Path]:
    """A table that lies among LAS tiles is of control points, or the like."""
    found = find_clouds(path / "laz" if _is_laz(path / "laz") else path for path in paths)
    has_las = any(map(is_las, found))
    return [file for file in found if is_las(file) or not has_las or file in paths]


def _in_box(xy: np.ndarray, box: Box | np.ndarray) -> np.ndarray:
    x, y = xy.T[:2]
    return (x >= box[0]) & (y >= box[1]) & (x <= box[2]) & (y <= box[3])


def _may_overlap(tile: Path, box: Box, config: CellSettings) -> bool:
    if not is_las(tile):  # Only LAS can tell without being read.
        return True
    low, high = read_extent(tile, config.columns, trust_header=True)[1][:, :2]
    return bool((low <= box[2:]).all() and (high >= box[:2]).all())


def _why_nothing(
    paths: Sequence[Path], tiles: list[Path], box: Box | None, config: CellSettings
) -> str:
    named = ", ".join(map(str, paths))
    ends = [read_extent(tile, config.columns, trust_header=True)[1] for tile in tiles if box]
    if not ends or np.isnan(ends).all():
        return f"{named} has no points to draw."
    low, high = np.nanmin(ends, axis=(0, 1)), np.nanmax(ends, axis=(0, 1))
    whole = " ".join(f"{value:.10g}" for value in (*low[:2], *high[:2]))
    return (
        f"No point of {named} lies in the box. Give it as XMIN YMIN XMAX YMAX, in the files' own "
        f"units. All the points are within --box {whole}"
    )


def _corrected_field(cloud: Cloud, config: CellSettings) -> str:
    return prediction_field(cloud) or find_label_field(cloud, config) or "label"


def _check_alike(cloud: Cloud, first: Cloud, config: CellSettings) -> None:
    labels = {(_corrected_field(c, config), holds_predictions(c, config)) for c in (cloud, first)}
    units = {str(each.units) for each in (cloud, first) if each.units}
    if len(labels) > 1 or len(units) > 1:
        raise DataError(
            f"{first.name} and {cloud.name} have different "
            f"{'units' if len(units) > 1 else 'kinds of labels'}, so one view cannot show both. "
            "Name only files that belong together."
        )


def _noted_classes(tile: Path) -> Classes:
    return decode_classes(note(open_las(tile).container, CLASSES))


def _with_preds(cloud: Cloud, classes: Classes, config: CellSettings) -> Cloud:
    """With its predicted classes in a field of their own, under the codes of `classes`."""
    field = prediction_field(cloud)
    if not (field or holds_predictions(cloud, config)):
        return cloud
    stated = codes = cloud.fields[_corrected_field(cloud, config)]
    for name, own in cloud.predicted_classes.items():
        if name in classes and own[0] != classes[name][0]:
            codes = np.where(np.isin(stated, own), np.int32(classes[name][0]), codes)
    return replace(cloud, fields=cloud.fields | {field or "preds": codes})


def _with_las_classes(known: Classes, present: set[int]) -> Classes:
    codes = sorted({*_DELIVERED_CODES, *present} - {NO_CODE} - set().union(*known.values()))
    named = {LAS_NAMES.get(code, f"class_{code}"): [code] for code in codes[:MOST_CLASSES]}
    return known | {name: codes for name, codes in named.items() if name not in known}
