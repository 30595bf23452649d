"""From files to labelled files. `label_files` is the whole of it, for one file or for a survey."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from kpconv.config import Config
from kpconv.data.shapes import Shape, ShapeSubsampler, takes_whole_shapes
from kpconv.data.source import Source, sources_of_files
from kpconv.data.subsampler import Subsampler
from kpconv.inference.mosaics import plan_mosaics, with_footprints
from kpconv.io.decoded import decoding_once
from kpconv.io.ownership import Opener, write_output
from kpconv.settings import CellSettings

if TYPE_CHECKING:  # They load torch, which a run with no model does without.
    from kpconv.inference.cutting import Cutting
    from kpconv.inference.engine import Engine
    from kpconv.inference.labelling import Labelling, Mosaic

_log = logging.getLogger(__name__)

CodeChanges = Counter[tuple[int, int]]  # the points that went from each old code to each new one
Writer = Callable[["Labelling", Path, Path, Opener], CodeChanges]  # takes an input and its output
_SHAPES_AT_ONCE = 128


class Product(Protocol):
    """What is made of each file. Its text form must change with whatever changes the result."""

    @property
    def margin(self) -> float:
        """How many metres of the adjoining files it needs labelled too."""

    @property
    def joins_overlaps(self) -> bool:
        """Whether georeferenced files that cover the same land are one scene."""

    @property
    def needs_probabilities(self) -> bool:
        """Whether it reads more of a point than its class and its confidence."""

    @property
    def follows_edits(self) -> bool:
        """Whether it is remade from an output that a user has corrected, with no labelling."""

    def takes_up(self, path: Path, out: Path, config: CellSettings) -> bool:
        """Whether what another release made of an input can stand for what this run would."""

    def check(self, path: Path, out: Path, config: CellSettings) -> None:
        """Refuse, before any work, what could not be written."""

    def files(self, out: Path) -> list[Path]:
        """All that is written for one input, `out` last."""

    def writer(self, mosaic: Mosaic) -> Writer: ...


class Run:
    """Files to label, and what came of it. This one does them all, and stops at any failure.

    Files that are classified already need no engine, only the settings that they are read with.
    """

    def __init__(
        self, engine: Engine | Config, outputs: dict[Path, Path], product: Product, votes: int = 1
    ) -> None:
        self.engine = None if isinstance(engine, Config) else engine
        self.config = engine if isinstance(engine, Config) else engine.config
        self.outputs, self.product, self.votes = outputs, product, votes
        self.changes = CodeChanges()
        self.failures: dict[Path, str] = {}

    def still_to_do(self, sources: Sequence[Source]) -> Sequence[Source]:
        for path, out in self.outputs.items():
            self.product.check(path, out, self.config)
        return sources

    def numbered(self, mosaic: Mosaic) -> Mosaic:
        """With its instances under the numbers that they have in all the run's files."""
        return mosaic

    @contextlib.contextmanager
    def attempting(self, *sources: Source) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def writing(self, source: Source, unread: Collection[Path]) -> Iterator[Opener]:
        """`unread` are the adjoining files that could not be read."""
        yield write_output


def label_files(run: Run) -> None:
    """Label each input of a run, and write its product."""
    assert run.engine is not None
    cutting = run.engine.cutting(run.votes)  # into tiles or windows, which decides the halo
    if takes_whole_shapes(run.config):
        _label_shapes(run, run.engine)
        return
    for group in mosaics_to_do(run, cutting.halo):
        with decoding_mosaic_once(group):
            _label_mosaic(run, run.engine, group, cutting)


def mosaics_to_do(run: Run, halo: float) -> Iterator[list[Source]]:
    product, config = run.product, run.config

    # Each file learns which others lie near enough to change its labels.
    sources = [s.for_labelling(config) for s in sources_of_files(list(run.outputs), config.columns)]
    sources = with_footprints(sources, config, halo + product.margin, product.joins_overlaps)

    # Adjoining files are labelled as one cloud, of a bounded size.
    return plan_mosaics(run.still_to_do(sources))


def decoding_mosaic_once(group: list[Source]) -> contextlib.AbstractContextManager[None]:
    points = sum(source.footprint.points for source in group if source.footprint)
    return decoding_once({source.files[0] for source in group}, points)


def _label_shapes(run: Run, engine: Engine) -> None:
    from kpconv.inference.labelling import Mosaic

    subsampler = ShapeSubsampler(run.config, labelled=False)
    sources = [source for group in mosaics_to_do(run, halo=0) for source in group]
    for first in range(0, len(sources), _SHAPES_AT_ONCE):
        shapes: list[tuple[Source, Shape]] = []
        for source in sources[first : first + _SHAPES_AT_ONCE]:
            with run.attempting(source):
                shapes.append((source, subsampler.subsample(source)))
        with run.attempting(*(source for source, _ in shapes)):
            for part in list(engine.label_shapes(shapes, run.votes)):
                with run.attempting(part[0]):
                    _write(run, Mosaic([part], [], set()))
                    _say_class(*part)


def _say_class(source: Source, labelling: Labelling) -> None:
    """A classifier's answer is one word, which nobody should have to open a file for."""
    config, results = labelling.task.config, labelling.results
    if config.task == "classification" and len(results.classes):
        name = list(config.classes)[results.classes[0]]
        _log.info("%s: %s, with confidence %.2f", source.files[0], name, results.confidence[0])


def _label_mosaic(run: Run, engine: Engine, group: list[Source], cutting: Cutting) -> None:
    subsampler, parts = Subsampler(run.config, labelled=False), []
    for source in group:
        with run.attempting(source):
            parts.append(subsampler.add(source).checked())
    if not parts:
        return
    with run.attempting(*(part.source for part in parts)):
        margins = subsampler.borrow(parts, cutting.halo if run.product.margin else None)
        cells, counts = subsampler.finish(parts)
        mosaic = engine.label_cells(
            cells, parts, counts, cutting, margins, run.product.needs_probabilities
        )
        _write(run, run.numbered(mosaic))


def _write(run: Run, mosaic: Mosaic) -> None:
    """A point takes its cell's result as its file is written again."""
    write = run.product.writer(mosaic)
    for source, labelling in mosaic.parts:
        path = source.files[0]
        with run.attempting(source), run.writing(source, mosaic.unread) as opener:
            run.changes += write(labelling, path, run.outputs[path], opener)
