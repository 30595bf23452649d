"""Training data with the viewer's corrections as its labels, and the strokes that are held out."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.edits import (
    Classes,
    Edits,
    codes_in,
    edits_fit,
    fingerprint_of,
    join_classes,
    read_edits,
    recode_classes,
)
from kpconv.data.frame import frame_of
from kpconv.data.labels import (
    LAS_NO_LABEL,
    LAS_NOISE,
    LAS_UNCLASSIFIED,
    find_label_field,
    has_las_labels,
    holds_predictions,
    usable_points,
)
from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError
from kpconv.io.formats import is_las, read_chunks, read_extent
from kpconv.progress import warn_once

_TOUCH_IN_CELLS = 4  # Strokes that come this near are on one object.
_SOME_MAY_LACK = 0.01  # of a stroke's points, without a word: another file may show them as noise


def classes_of_edits(paths: Sequence[str], known: Classes | None = None) -> Classes:
    """The `known` classes, and those of each file of edits that they lack."""
    return join_classes([known or {}, *(read_edits(Path(path)).all_classes for path in paths)])


def classes_to_fine_tune(paths: Sequence[str], old: Classes) -> Classes:
    """A model's classes and those that were painted; or none, if the edits have another scheme.

    A delivery names its classes otherwise than the model that made it, and may lack some.
    """
    rounds = [read_edits(Path(path)) for path in paths]
    if not all(e.is_prediction and len(e.classes.keys() & old.keys()) >= 2 for e in rounds):
        return {}
    painted = [{s.target: edits.all_classes[s.target] for s in edits.strokes} for edits in rounds]
    return join_classes([old, *painted])


@dataclass(frozen=True, eq=False)
class _Patch:
    """The points that one stroke took in one file."""

    stroke: tuple[Path, int]  # its file of edits, and its number there
    viewed: str
    code: int
    rows: np.ndarray  # ascending
    xyz: np.ndarray  # in metres


@dataclass(frozen=True)
class _File:
    source: Source
    patches: list[_Patch]  # in the order in which they were drawn
    keeps_labels: bool  # or else it is a prediction, of which only the strokes are known


class Corrected:
    """Sources with the labels that `config.edits` gives them, or as they are if there are none."""

    def __init__(self, sources: list[Source], config: Config) -> None:
        self._config = config
        self._rounds = {Path(path): read_edits(Path(path)) for path in config.edits}
        # Two pages may have given one code to different classes, so the names decide.
        named = {name for edits in self._rounds.values() for name in edits.all_classes}
        known = {name: codes for name, codes in config.classes.items() if name in named}
        self._classes = classes_of_edits(config.edits, known)

        files = [self._correct(source) for source in sources]
        self._check_found([patch for file in files for patch in file.patches])
        self._files = [
            file
            for file in files
            if file.patches or not self._rounds or _has_true_labels(file.source, config)
        ]

    @property
    def has_only_strokes(self) -> bool:
        return not any(file.keeps_labels for file in self._files)

    def sources(self) -> list[Source]:
        return [self._labelled(file) if file.patches else file.source for file in self._files]

    def split(self, training: bool) -> list[Source | None]:
        """One side of each source, or None for one that has more labels than its strokes.

        Training never sees the points of a held-out stroke, or it would learn to leave them alone.
        """
        patches = [patch for file in self._files if not file.keeps_labels for patch in file.patches]
        held = _held_out(patches, self._config)
        return [
            None if file.keeps_labels else self._labelled(file, held, training)
            for file in self._files
        ]

    def _correct(self, source: Source) -> _File:
        patches, fields = [], set[str]()
        for path, edits in self._rounds.items():
            if not _may_reach(edits, source.files[0]):
                continue
            found = list(self._patches(path, edits, source))
            patches += found
            fields |= {edits.field} if found and not edits.is_prediction else set()
        if not patches:
            return _File(source, [], True)
        first = next(iter(source.read()))
        name = find_label_field(first, self._config) or self._config.label_field or "label"
        return _File(source, patches, name in fields and name not in first._overwritten)

    def _patches(self, path: Path, edits: Edits, source: Source) -> Iterator[_Patch]:
        clouds = source.read()
        if edits.format_version == 1:
            edits, clouds = _as_viewed(path, edits, source)
        parts: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in edits.strokes]
        for first, cloud in _numbered(clouds):
            for own, rows in zip(parts, edits.rows_taken(cloud), strict=True):
                if len(rows):
                    own += [
                        (first + rows, frame_of(cloud, self._config).in_metres(cloud.xyz[rows]))
                    ]
        classes = recode_classes(edits.all_classes, self._classes)
        for number, (stroke, own) in enumerate(zip(edits.strokes, parts, strict=True)):
            if own:
                rows, xyz = map(np.concatenate, zip(*own, strict=True))
                yield _Patch((path, number), stroke.viewed, classes[stroke.target][0], rows, xyz)

    def _check_found(self, patches: list[_Patch]) -> None:
        for path, edits in self._rounds.items():
            found = np.zeros(len(edits.strokes), int)
            for patch in patches:
                if patch.stroke[0] == path:
                    found[patch.stroke[1]] += len(patch.rows)
            if not found.any():
                raise DataError(
                    f"{path} was made for {edits.file}, and the training data has none of the "
                    "points that its strokes took. Name a file that has them."
                )
            listed = np.array([len(stroke.taken) for stroke in edits.strokes])
            if (missing := (listed - found).clip(min=0).sum()) > _SOME_MAY_LACK * listed.sum():
                warn_once(
                    f"{missing:,} of the {listed.sum():,} points of {path} are not in the training "
                    f"data. It was made for {edits.file}."
                )

    def _labelled(
        self, file: _File, held: set[_Patch] | None = None, training: bool = True
    ) -> Source:
        config = self._config

        def read() -> Iterator[Cloud]:
            for first, cloud in _numbered(file.source.read()):
                name = find_label_field(cloud, config) or config.label_field or "label"
                labels, is_held = codes_in(cloud, name), np.zeros(len(cloud), bool)
                is_noise = np.isin(labels, LAS_NOISE) & has_las_labels(cloud, config)
                if not file.keeps_labels:
                    labels[~is_noise] = IGNORED
                for patch in file.patches:
                    start, end = np.searchsorted(patch.rows, [first, first + len(cloud)])
                    rows = patch.rows[start:end] - first
                    labels[rows], is_held[rows] = patch.code, patch in (held or ())
                changed = {name: labels}
                if "withheld" in cloud.fields:  # What was painted is no longer noise.
                    is_revived = is_noise & ~np.isin(labels, LAS_NOISE)
                    changed["withheld"] = np.where(is_revived, 0, cloud.fields["withheld"])
                cloud = replace(cloud, fields=cloud.fields | changed, _overwritten=())
                if training:
                    yield cloud[~is_held] if is_held.any() else cloud
                else:
                    only_held = cloud.fields | {name: np.where(is_held, labels, IGNORED)}
                    yield replace(cloud, fields=only_held)[usable_points(cloud, config)]

        labelling = [(p.stroke[1], p.code, len(p.rows), p in (held or ())) for p in file.patches]
        paths = dict.fromkeys(patch.stroke[0] for patch in file.patches)
        return replace(
            file.source,
            read=read,
            files=(*file.source.files, *paths),
            variant=f"{file.source.variant} strokes {labelling} {training}",
        )


def _numbered(clouds: Iterable[Cloud]) -> Iterator[tuple[int, Cloud]]:
    """Each chunk, after the row of its first point."""
    first = 0
    for cloud in clouds:
        yield first, cloud
        first += len(cloud)


def _may_reach(edits: Edits, tile: Path) -> bool:
    """The header of a LAS tile can save reading it."""
    if not is_las(tile):
        return True
    corners = read_extent(tile, (), trust_header=True)[1]
    return any(stroke.may_reach(corners) for stroke in edits.strokes)


def _has_true_labels(source: Source, config: Config) -> bool:
    """A tile that no stroke touched teaches nothing if it is raw, or is a prediction."""
    for cloud in source.read():
        if not (name := find_label_field(cloud, config)) or holds_predictions(cloud, config):
            return False
        no_label = [*LAS_NO_LABEL, *LAS_NOISE, LAS_UNCLASSIFIED]
        if not (has_las_labels(cloud, config) and np.isin(cloud.fields[name], no_label).all()):
            return True
    return False


def _as_viewed(path: Path, edits: Edits, source: Source) -> tuple[Edits, Iterable[Cloud]]:
    """For edits of format 1: the source's points, with the classes that the page showed."""
    fingerprint = fingerprint_of(source.read()).of(edits.field)
    if fingerprint == edits.fingerprint:
        return edits, source.read()
    if fingerprint.rpartition("-")[0] != edits.fingerprint.rpartition("-")[0]:
        return edits, ()
    for folder in (source.files[0].parent, path.parent):
        read = functools.partial(read_chunks, folder / Path(edits.file).name)
        try:
            if edits_fit(edits, read()):
                return edits, read()
        except KPConvError:  # It is not there.
            continue
    warn_once(
        f"{path} has format 1, which does not list its points, and {edits.file} is no longer as it "
        "was viewed. So each stroke takes the points that now have its old class or its new one. "
        "To be exact, put that file beside the edits."
    )
    strokes = [
        s.model_copy(update={"outline": s.outline.model_copy(update={"sources": sources})})
        for s in edits.strokes
        if s.outline and (sources := [*s.outline.sources, s.target])
    ]
    return edits.model_copy(update={"strokes": strokes}), source.read()


def _held_out(patches: list[_Patch], config: Config) -> set[_Patch]:
    """A share of each class's objects, with all the strokes on each.

    An object that was painted again in a later round is what the model most needs, so it is never
    held out. Nor is one that has most of its class's points.
    """
    held, rng = set[_Patch](), np.random.default_rng(0)
    for code in sorted({patch.code for patch in patches}):
        own = [patch for patch in patches if patch.code == code]
        objects = _touching(own, _TOUCH_IN_CELLS * config.cell_size)
        half = sum(len(patch.rows) for patch in own) / 2
        spare = [
            strokes
            for strokes in objects
            if len({patch.viewed for patch in strokes}) == 1
            and sum(len(patch.rows) for patch in strokes) <= half
        ]
        count = min(round(config.holdout * len(objects)), len(objects) - 1)
        for number in rng.permutation(len(spare))[:count]:
            held.update(spare[number])
    return held


def _touching(patches: list[_Patch], side: float) -> list[list[_Patch]]:
    """The patches in groups. Two are together if they have points in adjoining cubes."""
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    groups: list[tuple[set, list[_Patch]]] = []
    for patch in patches:
        cubes = np.unique(patch.xyz // side, axis=0)
        # Cubes that adjoin share a corner. A stroke across two tiles stays whole too.
        marks = {patch.stroke, *map(tuple, (cubes[:, None] + corners).reshape(-1, 3).tolist())}
        near = [group for group in groups if not marks.isdisjoint(group[0])]
        groups = [group for group in groups if marks.isdisjoint(group[0])]
        members = [member for _, others in near for member in others]
        groups.append((marks.union(*(theirs for theirs, _ in near)), [*members, patch]))
    return [members for _, members in groups]
