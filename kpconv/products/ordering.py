"""`kpconv deliver` from top to bottom: label what needs it, take the edits, remake what follows.

Nothing here loads torch, so a run that has nothing to label starts quickly.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kpconv.config import Config
from kpconv.data.edits import read_edits
from kpconv.errors import DataError, SettingsError
from kpconv.inference.outcome import Outcome
from kpconv.io.files import stamp_of, write_text
from kpconv.io.finding import files_below
from kpconv.io.formats import SUFFIXES
from kpconv.io.ownership import PRIVATE
from kpconv.model.catalogue import BUILT_IN
from kpconv.products.choices import Asked, Choices, standing_choices
from kpconv.products.drafts import draft_edits
from kpconv.products.folder import DeliveryFolder
from kpconv.products.layout import Grid, Layout, choose_grid
from kpconv.products.remaking import Remaking
from kpconv.products.saved_copies import SavedCopies
from kpconv.settings import Reading

if TYPE_CHECKING:
    from kpconv.inference.engine import Engine

_log = logging.getLogger(__name__)

_NOTE_VERSION = 1

LoadEngine = Callable[[str, dict[str, Any]], "Engine"]  # from a model and its settings


@dataclass(frozen=True)
class Order:
    paths: Sequence[Path]
    out: Path
    given: dict[str, Any]  # by name: model, set, and the options among the `Choices`
    shard: tuple[int, int]
    control: Path | None
    edits: Sequence[Path]

    @property
    def reading(self) -> Reading:
        """Of this call alone: the columns of earlier control points say nothing of its own."""
        return Choices().after(self.given).reading


@dataclass
class Result:
    outcome: Outcome
    names: list[str]  # of the tiles that were asked for
    to_follow: list[str]  # those whose products this process keeps up to date
    grids: dict[str, Grid] = field(default_factory=dict)  # for those whose pixels were asked for
    changes: Counter[tuple[int, int]] = field(default_factory=Counter)
    failures: dict[Path, str] = field(default_factory=dict)
    is_all_labelled: bool = False  # whether this run found so, or made it so


def carry_out(order: Order, load_engine: LoadEngine) -> Result:
    inputs, delivered = _files_named(order)
    folder = DeliveryFolder(order.out)
    choices = standing_choices(folder, {file.stem for file in inputs}).after(order.given)
    note = _Note(order, choices, inputs)
    if order.edits and order.shard[1] > 1:
        raise SettingsError("--edits corrects the whole folder at once. Add --shard 0/1.")
    edits = {path: read_edits(path) for path in order.edits}

    if delivered and not inputs:
        result = _without_inputs(order, choices, folder, note)
    elif (names := note.labelled_tiles()) is not None:
        result = Result(Outcome(order.out, done=set(map(folder.laz, names))), names, folder.names())
    else:
        note.forget()
        result = _label(order, choices, folder, load_engine)

    with tempfile.TemporaryDirectory(prefix="kpconv-") as scratch:
        copies = SavedCopies(folder, result.to_follow)
        drafts, changes = draft_edits(edits, folder, Path(scratch), copies.drafts)
        remaking = Remaking(folder, choices.reading, drafts)
        remaking.run(result.to_follow, result.grids)
    copies.note_taken(remaking.remade)
    result.changes = changes or result.changes
    result.outcome.remade = set(map(folder.laz, remaking.remade))
    result.failures |= copies.failures | remaking.failures
    if result.is_all_labelled and not remaking.failures:
        note.write(result.names)
    return result


def _files_named(order: Order) -> tuple[list[Path], list[Path]]:
    """Those that may be inputs, and those that are the delivery's own tiles."""
    inputs, delivered, own = list[Path](), list[Path](), (order.out / "laz").resolve()
    for path in order.paths:
        below = (file for file in files_below(path) if file.suffix.lower() in SUFFIXES)
        for file in below if path.is_dir() else [path]:
            if not (order.control and file.resolve() == order.control.resolve()):
                is_delivered = file.exists() and file.resolve().is_relative_to(own)
                (delivered if is_delivered else inputs).append(file)
    return inputs, delivered


def _without_inputs(
    order: Order, choices: Choices, folder: DeliveryFolder, note: "_Note"
) -> Result:
    if not (names := folder.names()):
        raise DataError(
            f"{order.out} is no delivery, but holds the inputs in laz. Choose another --out."
        )
    given = Choices().after(order.given)
    if isinstance(given.keep, list) or given.ground == "supplied" or given.model != "asprs":
        raise SettingsError(
            f"{order.paths[0]} is the delivery's own, whose classes stay as they are. Leave out "
            "--model, --keep and --ground; or name the inputs, to label them again."
        )
    own = names[order.shard[0] :: order.shard[1]]
    result = Result(Outcome(order.out, done=set(map(folder.laz, own))), names, own)
    if given.resolution is not None:
        layout = Layout(list(map(folder.laz, names)), choices.reading)
        result.grids = dict.fromkeys(names, choose_grid(given.resolution, layout))
        note.forget()
    return result


def _label(
    order: Order, choices: Choices, folder: DeliveryFolder, load_engine: LoadEngine
) -> Result:
    from kpconv.products.delivery import Delivery, deliver

    keeps_all = choices.keep == "all"
    if options := _remembered(choices, order.given):
        _log.info("As %s was delivered: %s.", order.out, options)
    # Without the folder's model, its tiles keep their classes and no other is labelled.
    model = "asprs" if "model" in choices.unrecorded else choices.model
    run, names = deliver(
        Config(**choices.set) if keeps_all else load_engine(model, choices.set),
        order.paths,
        order.out,
        Asked(order.given, choices, bool(order.edits)),
        order.shard,
        # The surveyed points may lie in the folder of tiles.
        not_tiles=[order.control] if order.control else [],
    )
    assert isinstance(run.product, Delivery)
    result = Result(run.outcome, names, folder.names(), failures=run.failures)
    if not keeps_all:
        result.changes = run.changes
    settled = run.outcome.done | run.outcome.written
    if "resolution" not in order.given:
        settled -= run.held
    result.grids = dict.fromkeys(map(folder.name_of, settled), run.product.grid)
    if order.shard[1] == 1:
        result.is_all_labelled = not (run.failures or run.outcome.left_alone or run.held)
    else:
        # While other shards have tiles to label, the folder lacks what lies around ours.
        waiting = set(names) - folder.failures().keys()
        is_whole = all(run.has_labelled(folder.laz(name)) for name in waiting)
        result.to_follow = [folder.name_of(run.outputs[path]) for path in run.inputs if is_whole]
    return result


def _remembered(choices: Choices, given: dict[str, Any]) -> str:
    """The options that a call takes from the folder, as they would be typed."""
    words = []
    for name, value in choices.model_dump(exclude_defaults=True).items():
        if name == "set":
            words += [f"--set {k}={v}" for k, v in value.items() if k not in given.get(name, ())]
        elif name not in (*given, "unrecorded", *choices.unrecorded):
            text = ",".join(f"{n:g}" for n in value) if isinstance(value, list) else value
            words.append(f"--{name} {text or 'none'}")
    return " ".join(words)


class _Note:
    """Says that this very order has been labelled, which otherwise only its model could tell."""

    def __init__(self, order: Order, choices: Choices, inputs: list[Path]) -> None:
        self._order, self._choices, self._folder = order, choices, DeliveryFolder(order.out)
        self._path = order.out / PRIVATE / ".labelled"
        self._signature = self._sign(inputs)  # now, since an input may change while it is labelled

    def labelled_tiles(self) -> list[str] | None:
        """None unless nothing is left to label, and no file needs a word of warning."""
        try:
            stored = json.loads(self._path.read_bytes())
            if (stored["format_version"], stored["order"]) != (_NOTE_VERSION, self._signature):
                return None
            if stored["delivered"] != self._folder.names():  # A neighbour may have been withdrawn.
                return None
            names: list[str] = stored["tiles"]
        except (OSError, ValueError, KeyError, TypeError):
            return None
        are_there = all(file.exists() for name in names for file in self._folder.files(name))
        return names if are_there and not any(map(self._folder.users_rasters, names)) else None

    def write(self, names: list[str]) -> None:
        content = {"format_version": _NOTE_VERSION, "order": self._signature, "tiles": names}
        write_text(self._path, json.dumps(content | {"delivered": self._folder.names()}))

    def forget(self) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._path.unlink()

    def _sign(self, inputs: list[Path]) -> str:
        order, model, files = self._order, self._choices.model, list(inputs)
        if self._choices.keep != "all":
            files += [BUILT_IN[model].weights] if model in BUILT_IN else []
            files += [Path(model), *Path(model).glob("checkpoints/*")]
        stamps = sorted(stamp_of(file) for file in files if file.is_file())
        asked = (order.paths, order.out, order.shard, self._choices.model_dump_json())
        text = repr([importlib.metadata.version("kpconv"), asked, stamps])
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
