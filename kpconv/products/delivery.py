"""The first half of `kpconv deliver`: from each input, a classified LAZ and its products.

`remaking.py` is the second half, which makes the products follow later changes to the classes.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.config import Config
from kpconv.data.labels import LAS_GROUND
from kpconv.data.source import Source
from kpconv.errors import KPConvError, SettingsError
from kpconv.inference.driver import Writer, decoding_mosaic_once, label_files, mosaics_to_do
from kpconv.inference.engine import Engine
from kpconv.inference.folders import FolderRun, pair_outputs
from kpconv.inference.labelling import Mosaic
from kpconv.inference.mosaics import MOST_POINTS_IN_A_MOSAIC
from kpconv.inference.output import check_las_codes
from kpconv.io.decoded import decoding_once
from kpconv.io.formats import read_extent
from kpconv.products.choices import Asked
from kpconv.products.codes import Scheme, las_scheme
from kpconv.products.delivery_run import DeliveryRun
from kpconv.products.earlier_inputs import earlier_inputs
from kpconv.products.folder import DeliveryFolder
from kpconv.products.layout import Grid, Layout, choose_grid, map_scales
from kpconv.products.legend import Legend
from kpconv.products.making import Classifier, MosaicProducts
from kpconv.products.surfaces import REACH
from kpconv.settings import CellSettings

_log = logging.getLogger(__name__)


def deliver(
    engine: Engine | Config,
    paths: Sequence[Path],
    out: Path,
    asked: Asked,
    shard: tuple[int, int],
    not_tiles: Sequence[Path],
) -> tuple[DeliveryRun, list[str]]:
    """Returns what was done, and the name of every tile among the `paths`.

    With settings in place of an engine, the files keep all their own classes.
    """
    choices = asked.choices
    keep = None if choices.keep == "all" else choices.keep
    bands, is_ground_supplied = (
        [float(band) for band in choices.bands],
        choices.ground == "supplied",
    )
    if len(bands) != 2 or not 0 <= bands[0] <= bands[1]:
        raise SettingsError("--bands needs two heights in metres, the lower first, such as 0.5,2.")
    check_las_codes(keep)
    if LAS_GROUND in (keep or ()) and not is_ground_supplied:
        _log.info("With --keep 2 the model adds to the files' ground. --ground supplied adds none.")
    folder, classifier = DeliveryFolder(out), None
    if isinstance(engine, Engine):
        scheme = las_scheme(engine.config)
        if scheme.names:
            scheme = Legend(folder).recode_scheme(scheme)
        engine = _with_codes_of_las(engine, scheme)
        classifier = Classifier(scheme, keep, is_ground_supplied, tuple(bands))
    config = engine.config if isinstance(engine, Engine) else engine
    outputs = pair_outputs(paths, out, lambda name: "laz" / name.with_suffix(".laz"))
    outputs = {path: laz for path, laz in outputs.items() if not any(map(path.samefile, not_tiles))}
    names = {path: folder.name_of(laz) for path, laz in outputs.items()}
    earlier = earlier_inputs(folder, outputs, config)
    every_name = names | {path: folder.name_of(laz) for path, laz in earlier.items()}

    layout = Layout(list(every_name), config)
    # Measuring the density reads files too. Those of one mosaic can wait on disk to be labelled.
    is_one_mosaic = layout.points <= MOST_POINTS_IN_A_MOSAIC and shard[1] == 1
    with decoding_once(every_name.keys() if is_one_mosaic else set(), layout.points):
        standing = _standing_resolutions(folder, set(names.values()), layout)
        grid = choose_grid(choices.resolution, layout, standing)
        delivery = Delivery(grid, classifier, folder, layout, every_name, config)
        run = DeliveryRun(engine, outputs, earlier, delivery, folder, shard, asked)
        if classifier is None:
            _deliver_as_classified(run, delivery)
        else:
            label_files(run)
    for path in run.inputs:
        folder.note_outcome(names[path], path, run.failures.get(path))
        if path not in run.failures:
            folder.note_input(names[path], path)
    return run, list(names.values())


def _with_codes_of_las(engine: Engine, scheme: Scheme) -> Engine:
    """Says how the classes are renumbered, and keeps a model's own 7 from claiming LAS's noise."""
    classes = engine.config.classes
    codes = dict(zip(classes, scheme.codes.tolist(), strict=True))
    if any(code != classes[name][0] for name, code in codes.items()):
        _log.info("LAS codes: %s.", ", ".join(f"{name} {code}" for name, code in codes.items()))
    if scheme.is_las:
        return engine
    unused = {name: [-2 - place] for place, name in enumerate(classes)}
    return Engine(engine.net, engine.config.replace(classes=unused), engine.device)


def _standing_resolutions(folder: DeliveryFolder, names: set[str], layout: Layout) -> list[float]:
    """A folder keeps its pixels, so that adding tiles neither redoes the rest nor mixes grids.

    Those that were proposed for an input in another unit than it has now do not count.
    """
    return [
        facts.resolution
        for name, facts in folder.tiles().items()
        if name not in names or (facts.is_proposed and facts.scales[0] in layout.units)
    ]


@dataclass(frozen=True)
class Delivery:
    grid: Grid
    classifier: Classifier | None  # None if the files keep all their classes
    folder: DeliveryFolder
    layout: Layout
    names: dict[Path, str]  # of each input's tile
    config: CellSettings
    margin = REACH
    needs_probabilities = False
    joins_overlaps = True  # Suppliers part one place by flight line, or by class.
    follows_edits = True

    def __str__(self) -> str:
        """It is part of what marks an output as up to date."""
        return f"{self.grid.resolution} {self.grid.is_exact} {self.classifier}"

    def files(self, out: Path) -> list[Path]:
        return self.folder.files(self.folder.name_of(out))

    def takes_up(self, path: Path, out: Path, config: CellSettings) -> bool:
        """If it has as many points as this input, and the pixels that are asked for."""
        if (facts := self.folder.facts(self.folder.name_of(out))) is None:
            return False
        points = read_extent(path, config.columns, trust_header=True)[2]
        has_the_pixels = math.isclose(facts.resolution, self.grid.resolution)
        return (has_the_pixels or self.grid.is_proposed) and facts.points == points

    def check(self, path: Path, out: Path, config: CellSettings) -> None:
        """Refuses a file that is on no map."""
        map_scales(read_extent(path, config.columns, trust_header=True)[0], config)

    def products(self) -> MosaicProducts:
        return MosaicProducts(
            self.folder, self.names, self.grid, self.layout, self.classifier, self.config
        )

    def writer(self, mosaic: Mosaic) -> Writer:
        products = self.products()
        for source, labelling in mosaic.parts:
            products.add(source, labelling)
        for source, labelling in mosaic.margins:
            products.add_margin(source, labelling)
        write = products.finish()
        return lambda _, path, out, opener: write(path, opener)


def _deliver_as_classified(run: FolderRun, delivery: Delivery) -> None:
    """As `label_files`, with no labelling."""
    for group in mosaics_to_do(run, halo=0):
        with decoding_mosaic_once(group):
            products, parts = delivery.products(), list[Source]()
            for source in group:
                with run.attempting(source):
                    products.add(source)
                    parts.append(source)
            if not parts:
                continue
            with run.attempting(*parts):
                unread = _borrow_margins(parts, products)
                write = products.finish()
                for source in parts:
                    with run.attempting(source), run.writing(source, unread) as opener:
                        write(source.files[0], opener)


def _borrow_margins(parts: list[Source], products: MosaicProducts) -> set[Path]:
    """Returns the adjoining files that could not be read."""
    footprints, unread = [part.footprint for part in parts if part.footprint], set[Path]()
    neighbors = {other.files[0]: other for each in footprints for other in each.neighbors}
    for path in sorted(neighbors.keys() - {part.files[0] for part in parts}):
        corners = np.vstack([each.box for each in footprints if neighbors[path] in each.neighbors])
        try:
            products.add_margin(neighbors[path], box=np.array([corners.min(0), corners.max(0)]))
        except (KPConvError, OSError) as error:
            _log.warning("A neighbouring file gives no terrain: %s", error)
            unread.add(path)
    return unread
