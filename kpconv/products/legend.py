"""One code for each class that LAS has no name for, across a whole delivery."""

import contextlib
import itertools
import re

import numpy as np

from kpconv.data.edits import Edits
from kpconv.data.labels import LAS_FIRST_FREE_CODE
from kpconv.errors import DataError, KPConvError
from kpconv.io.formats import read_chunks
from kpconv.products.codes import Scheme, is_standard, names_in
from kpconv.products.folder import DeliveryFolder

_NAMELESS = re.compile(r"class_\d+")  # as the viewer shows a code that it has no name for


class Legend:
    """Each page and each model numbers its own classes from 23, so they are joined by name."""

    def __init__(self, folder: DeliveryFolder) -> None:
        self._codes, self._used = dict[str, int](), set[int]()
        noted = folder.tiles()
        for tile in folder.names():
            names = dict[int, str]()
            if facts := noted.get(tile):
                names = facts.names
                self._used.update(facts.counts)
            else:
                with contextlib.suppress(KPConvError, OSError):  # It is reported in its own turn.
                    for cloud in read_chunks(folder.laz(tile), needed=["classification"]):
                        names = names_in(cloud.predicted_classes)
                        self._used.update(np.unique(cloud.fields["classification"]).tolist())
            self._used.update(names)
            for code, name in names.items():
                if not _NAMELESS.fullmatch(name):
                    self._codes.setdefault(name, code)

    def recode_edits(self, edits: Edits) -> Edits:
        edits = _renamed(edits, {f"class_{code}": name for name, code in self._codes.items()})
        listed = {name: codes[0] for name, codes in edits.all_classes.items()}
        # A page sees only its own tiles, so the code of its new class may be a supplier's.
        codes = self._enter(listed, is_new=set(edits.added))

        def recoded(classes: dict[str, list[int]]) -> dict[str, list[int]]:
            return {n: own if own[0] == codes[n] else [codes[n]] for n, own in classes.items()}

        changes = {"classes": recoded(edits.classes), "added": recoded(edits.added)}
        return edits.model_copy(update=changes)

    def recode_scheme(self, scheme: Scheme) -> Scheme:
        codes = self._enter({name: code for code, name in scheme.names.items()}, is_new=set())
        table = np.arange(256, dtype=np.uint8)
        table[list(scheme.names)] = [codes[name] for name in scheme.names.values()]
        names = {code: name for name, code in codes.items()}
        return scheme._replace(codes=table[scheme.codes], names=names)

    def _enter(self, classes: dict[str, int], is_new: set[str]) -> dict[str, int]:
        """The delivery's code for each, which is its own if no other class has that."""
        taken = self._used | set(classes.values())
        numbers = itertools.count(LAS_FIRST_FREE_CODE)
        free = (code for code in numbers if code not in taken and not is_standard(code))
        codes = dict(classes)
        for name, code in classes.items():
            if is_standard(code) or _NAMELESS.fullmatch(name):
                continue
            if name not in self._codes:
                is_taken = code in (self._used if name in is_new else self._codes.values())
                self._codes[name] = next(free) if is_taken else code
                if is_taken and self._codes[name] > 255:
                    raise DataError(f"The delivery has no code left for the class {name!r}.")
                self._used.add(self._codes[name])
            codes[name] = self._codes[name]
        return codes


def _renamed(edits: Edits, names: dict[str, str]) -> Edits:
    """A class that the page had no name for joins any that the user added under its name."""
    strokes = []
    for stroke in edits.strokes:
        if outline := stroke.outline:
            sources = [name and names.get(name, name) for name in outline.sources]
            outline = outline.model_copy(update={"sources": sources})
        target = names.get(stroke.target, stroke.target)
        strokes.append(stroke.model_copy(update={"target": target, "outline": outline}))
    classes = {names.get(name, name): codes for name, codes in edits.classes.items()}
    added = {names.get(name, name): codes for name, codes in edits.added.items()}
    added = {name: codes for name, codes in added.items() if name not in classes}
    return edits.model_copy(update={"strokes": strokes, "classes": classes, "added": added})
