"""A file of corrections from the viewer: its strokes, its classes, and the clouds that it fits."""

import functools
import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, match_field
from kpconv.data.labels import (
    LAS_FIRST_FREE_CODE,
    LAS_NOISE,
    find_label_field,
    has_las_labels,
    is_among,
    read_codes,
    read_meant_codes,
)
from kpconv.data.strokes import Strict, Stroke
from kpconv.errors import DataError
from kpconv.settings import ClassScheme

FORMAT_VERSION = 2

Classes = dict[str, list[int]]


class Edits(Strict):
    """Version 1 kept only each stroke's outline, so it needs the very classes that were viewed."""

    format_version: Literal[1, 2]
    file: str  # the name of what was viewed
    fingerprint: str
    field: str  # that the page showed. A file without it has no classes yet.
    is_prediction: bool = False  # whether kpconv had written that field
    classes: Classes
    added: Classes
    strokes: list[Stroke]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        if not (isinstance(stored, dict) and stored.get("format_version") == 1):
            return stored
        stored = dict(stored)
        shared = {name: stored.pop(name, None) for name in ("origin", "units")}
        shared |= {"viewed": stored.get("fingerprint"), "takes_noise": True}
        try:
            outlines = [dict(stroke) for stroke in stored["strokes"]]
            strokes = [shared | {"target": o.pop("target"), "outline": o} for o in outlines]
        except (KeyError, TypeError):
            raise ValueError("The strokes are not those of version 1") from None
        return stored | {"strokes": strokes}

    @property
    def all_classes(self) -> Classes:
        return self.classes | self.added

    def field_in(self, cloud: Cloud) -> str:
        """The field that they correct, in a file that need not be the one that was viewed."""
        if self.format_version == 1:
            return self.field
        if predicted := prediction_field(cloud):
            return predicted
        if self.field in cloud.fields and not self.is_prediction:
            return self.field
        return find_label_field(cloud, ClassScheme()) or "label"

    def classes_in(self, cloud: Cloud) -> Classes:
        """Their classes, with the codes that these have or would get in a file."""
        if self.format_version == 1:
            return self.all_classes
        return recode_classes(self.all_classes, cloud.predicted_classes)

    def rows_taken(self, cloud: Cloud) -> list[np.ndarray]:
        """For each stroke, the rows of the points that it takes in a cloud or a chunk of one."""
        names, places = list(self.all_classes), self._places_in(cloud)
        truth = find_label_field(cloud, ClassScheme())
        kinds = np.column_stack([places, codes_in(cloud, truth) if truth else places])
        shown, is_noise = ClassScheme(label_field=self.field_in(cloud)), np.zeros(len(cloud), bool)
        if has_las_labels(cloud, shown):
            is_noise = is_among(read_codes(cloud, shown), LAS_NOISE)

        found = []
        for _, of_a_page in itertools.groupby(self.strokes, lambda s: (s.origin, s.units)):
            strokes = list(of_a_page)
            xyz = strokes[0].in_frame(cloud.xyz)
            for stroke in strokes:
                named = stroke.outline.sources if stroke.outline else []
                sources = [IGNORED if name is None else names.index(name) for name in named]
                rows = stroke.rows_in(xyz, kinds, sources)
                found.append(rows if stroke.takes_noise else rows[~is_noise[rows]])
                kinds[found[-1], 0] = names.index(stroke.target)
        return found

    def replay(self, cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
        """Each point's code in `field_in` after the strokes, and whether any of them took it."""
        classes, before = self.classes_in(cloud), self._places_in(cloud)
        places, taken = before.copy(), np.zeros(len(cloud), bool)
        for stroke, rows in zip(self.strokes, self.rows_taken(cloud), strict=True):
            places[rows], taken[rows] = list(classes).index(stroke.target), True
        firsts = np.array([own[0] for own in classes.values()] + [IGNORED])
        codes = codes_in(cloud, self.field_in(cloud))
        return np.where(places == before, codes, firsts[places]), taken

    def _places_in(self, cloud: Cloud) -> np.ndarray:
        """The place of each point's class; IGNORED for a code of no class, or of several."""
        places, owners = np.zeros((2, len(cloud)), np.int16)
        if (field := self.field_in(cloud)) in cloud.fields:
            codes = read_meant_codes(cloud, ClassScheme(classes=self.classes, label_field=field))
            for place, own in enumerate(self.classes_in(cloud).values()):
                is_own = is_among(codes, own)
                places[is_own] = place
                owners += is_own
        return np.where(owners == 1, places, IGNORED)


def prediction_field(cloud: Cloud) -> str | None:
    """`preds`, or the other name that it took because that one was in use."""
    ours = (name for name in cloud.predicted_fields if name.endswith("preds"))
    return match_field(next(ours, "preds"), cloud.fields)


def codes_in(cloud: Cloud, field: str) -> np.ndarray:
    if field not in cloud.fields:
        return np.full(len(cloud), IGNORED)
    return read_codes(cloud, ClassScheme(label_field=field))


def recode_classes(classes: Classes, known: Classes) -> Classes:
    """The same names, with codes that agree with the `known` classes.

    Classes join by name. Two names for one of LAS's own codes are one class too. But each page
    numbers its new classes from 23, so there another name is another class, and gets a free code.
    """
    owners = {code: name for name, codes in known.items() for code in codes}
    used = set(owners).union(*classes.values())
    free = (code for code in itertools.count(LAS_FIRST_FREE_CODE) if code not in used)
    recoded = {}
    for name, codes in classes.items():
        owner, number = owners.get(codes[0]), f"class_{codes[0]}"
        is_taken = owner and codes[0] >= LAS_FIRST_FREE_CODE and number not in (name, owner)
        recoded[name] = known.get(name) or ([next(free)] if is_taken else codes)
    return recoded


def join_classes(schemes: Iterable[Classes]) -> Classes:
    """Each class once, under the name and the codes that it had first."""

    def join(known: Classes, more: Classes) -> Classes:
        used, firsts = set[int]().union(*known.values()), {own[0] for own in known.values()}
        return known | {
            name: [code for code in codes if code not in firsts]
            for name, codes in recode_classes(more, known).items()
            if codes[0] not in used
        }

    return functools.reduce(join, schemes, {})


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


def edits_fit(edits: Edits, clouds: Iterable[Cloud]) -> bool:
    """Whether they take any point of a file, which is given as its chunks."""
    if edits.format_version == 1:
        return fingerprint_of(clouds).of(edits.field) == edits.fingerprint
    return any(len(rows) for cloud in clouds for rows in edits.rows_taken(cloud))


def read_edits(path: Path) -> Edits:
    try:
        edits = Edits.model_validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format_version",) and first["type"] != "missing":
            raise DataError(f"{path} has a later format version. Upgrade kpconv.") from None
        raise DataError(f"{path} is damaged, or is not a file of edits from kpconv view.") from None
    ClassScheme(classes=edits.all_classes)
    named: set[str | None] = {stroke.target for stroke in edits.strokes}
    named |= {name for s in edits.strokes if s.outline for name in s.outline.sources}
    if unknown := named - {None, *edits.all_classes}:
        raise DataError(f"{path} is damaged: it does not list the class {unknown.pop()!r}.")
    return edits
