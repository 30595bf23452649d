"""The viewer's corrections. They are shapes, so they reach the points that a page leaves out."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from pydantic import Field

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud
from kpconv.data.labels import (
    LAS_NOISE,
    classes_of,
    find_label_field,
    read_codes,
    read_meant_codes,
)
from kpconv.data.source import Source
from kpconv.errors import DataError
from kpconv.settings import ClassScheme

FORMAT_VERSION = 1
_Triple = tuple[float, float, float]
_Range = tuple[float, float]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Stroke(_Strict):
    """A lasso or a brush on a screen. viewer_edits.js must pick the very same points."""

    sources: list[str | None]  # the classes that it changes; None is for points with none
    target: str
    axes: tuple[_Triple, _Triple, _Triple]  # to the right, up and ahead
    eye: _Triple
    perspective: bool
    depths: _Range
    heights: _Range
    path: Annotated[list[_Range], Field(min_length=1, max_length=10_000)]
    radius: float | None  # of a brush; None closes the path into a lasso

    def covers(self, xyz: np.ndarray) -> np.ndarray:
        """The rows of the points (N, 3), in the page's frame, that lie within it."""
        x, y, z = (xyz - self.eye).T
        u, v, depth = (x * a + y * b + z * c for a, b, c in self.axes)
        near = (depth >= self.depths[0]) & (depth <= self.depths[1])
        rows = np.flatnonzero(
            near & (xyz[:, 2] >= self.heights[0]) & (xyz[:, 2] <= self.heights[1])
        )
        uv = np.array([u[rows], v[rows]]) / (depth[rows] if self.perspective else 1)
        low, high = np.min(self.path, axis=0), np.max(self.path, axis=0)
        boxed = (np.abs(uv.T - (low + high) / 2) <= (high - low) / 1.99 + (self.radius or 0)).all(1)
        (u, v), inside = uv[:, boxed], np.zeros(boxed.sum(), bool)
        before = [self.path[-1 if self.radius is None else 0], *self.path]
        for (au, av), (bu, bv) in zip(before, self.path, strict=False):
            du, dv = bu - au, bv - av
            if self.radius is None:
                inside ^= ((av > v) != (bv > v)) & (u < au + (v - av) * du / (dv or 1))
            else:
                along = np.clip(((u - au) * du + (v - av) * dv) / (du * du + dv * dv or 1), 0, 1)
                inside |= np.hypot(u - au - along * du, v - av - along * dv) <= self.radius
        return rows[boxed][inside]


class Edits(_Strict):
    format_version: Literal[1]
    file: str  # its name, for messages
    fingerprint: str
    field: str  # that the page showed. A file without it has no classes yet.
    origin: _Triple  # A point is at (xyz - origin) * units in the page's frame.
    units: _Triple
    classes: dict[str, list[int]]
    added: dict[str, list[int]]
    strokes: list[Stroke]

    @property
    def all_classes(self) -> dict[str, list[int]]:
        return self.classes | self.added

    def replay(self, cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
        """Each point's code after the strokes, and whether any of them took it."""
        codes, names = codes_in(cloud, self.field), list(self.all_classes)
        places = np.full(len(cloud), IGNORED, np.int16)
        if self.classes and self.field in cloud.fields:
            shown = ClassScheme(classes=self.classes, label_field=self.field)
            places = classes_of(read_meant_codes(cloud, shown), shown)
            places[places >= len(self.classes)] = IGNORED
        xyz = ((cloud.xyz - self.origin) * self.units).astype(np.float32).astype(np.float64)
        before, taken = places.copy(), np.zeros(len(cloud), bool)
        for stroke in self.strokes:
            rows = stroke.covers(xyz)
            sources = [IGNORED if name is None else names.index(name) for name in stroke.sources]
            rows = rows[np.isin(places[rows], sources)]
            places[rows], taken[rows] = names.index(stroke.target), True
        firsts = np.array([own[0] for own in self.all_classes.values()] + [IGNORED])
        return np.where(places == before, codes, firsts[places]), taken


def codes_in(cloud: Cloud, field: str) -> np.ndarray:
    if field not in cloud.fields:
        return np.full(len(cloud), IGNORED)
    return read_codes(cloud, ClassScheme(label_field=field))


class Fingerprint:
    """Of a file's positions and of each field that could be corrected."""

    def __init__(self) -> None:
        self._points, self._sums = 0, dict[str, int]()

    def add(self, cloud: Cloud) -> None:
        self._points += len(cloud)
        for name, values in {"": cloud.xyz, **cloud.fields}.items():
            self._sums[name] = zlib.crc32(values.tobytes(), self._sums.get(name, 0))

    def of(self, field: str) -> str:
        return f"{self._points}-{self._sums['']:08x}-{self._sums.get(field, 0):08x}"


def fingerprint_of(clouds: Iterable[Cloud]) -> Fingerprint:
    fingerprint = Fingerprint()
    for cloud in clouds:
        fingerprint.add(cloud)
    return fingerprint


def read_edits(path: Path) -> Edits:
    try:
        edits = Edits.model_validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        if (
            error.errors()[0]["loc"] == ("format_version",)
            and error.errors()[0]["type"] != "missing"
        ):
            raise DataError(f"{path} has a later format version. Upgrade kpconv.") from None
        raise DataError(f"{path} is damaged, or is not a file of edits from kpconv view.") from None
    ClassScheme(classes=edits.all_classes)
    named = {name for stroke in edits.strokes for name in (stroke.target, *stroke.sources)}
    if unknown := named - {None, *edits.all_classes}:
        raise DataError(f"{path} is damaged: it does not list the class {unknown.pop()!r}.")
    return edits


def with_edits(sources: list[Source], paths: Sequence[str], scheme: ClassScheme) -> list[Source]:
    """For training. Of a prediction, only the corrected points have labels.

    Several files of edits for one cloud are rounds of correcting, each made on a new prediction.
    So they are matched by the positions alone.
    """
    if not paths:
        return sources
    unused, corrected = {Path(path): read_edits(Path(path)) for path in paths}, []
    for source in sources:
        positions = fingerprint_of(source.read()).of("").rpartition("-")[0]
        own = [path for path, edits in unused.items() if edits.fingerprint.startswith(positions)]
        rounds = [unused.pop(path) for path in own]

        def read(source: Source = source, rounds: list[Edits] = rounds) -> Iterator[Cloud]:
            return (_labelled_by(cloud, rounds, scheme) for cloud in source.read())

        changed = replace(source, read=read, files=(*source.files, *own))
        corrected.append(changed if own else source)
    for path, edits in unused.items():
        raise DataError(f"{path} was made for {edits.file}, which is not in the training data.")
    return corrected


def _labelled_by(cloud: Cloud, rounds: list[Edits], scheme: ClassScheme) -> Cloud:
    name = find_label_field(cloud, scheme) or scheme.label_field or "label"
    stated = codes_in(cloud, name)
    is_truth = name not in cloud._overwritten and any(edits.field == name for edits in rounds)
    labels = stated if is_truth else np.where(np.isin(stated, LAS_NOISE), stated, IGNORED)
    for edits in rounds:
        codes, taken = edits.replay(cloud)
        labels = np.where(taken, codes, labels)
    return replace(cloud, fields=cloud.fields | {name: labels}, _overwritten=())
