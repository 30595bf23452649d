"""Decides which of a delivery's tiles a call labels, and which keep their classes."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from kpconv.config import Config
from kpconv.data.frame import crs_for
from kpconv.data.source import Source
from kpconv.errors import DataError
from kpconv.inference.driver import Product
from kpconv.inference.engine import Engine
from kpconv.inference.folders import FolderRun
from kpconv.inference.jobs import Job, input_content_of
from kpconv.inference.mosaics import shard_of
from kpconv.io.formats import read_extent
from kpconv.io.ownership import State
from kpconv.products.choices import Asked, choices_of
from kpconv.products.folder import DeliveryFolder
from kpconv.progress import first_few

_log = logging.getLogger(__name__)


class DeliveryRun(FolderRun):
    """Labels no delivered tile again merely because an option was left out.

    The `earlier` inputs were not named, so they are labelled again only for a new neighbour.
    """

    def __init__(
        self,
        engine: Engine | Config,
        outputs: dict[Path, Path],
        earlier: dict[Path, Path],
        product: Product,
        folder: DeliveryFolder,
        shard: tuple[int, int],
        asked: Asked,
    ) -> None:
        super().__init__(engine, outputs | earlier, product, 1, folder.path, shard)
        self._delivered, self._asked, self._earlier = folder, asked, earlier
        self.held = set[Path]()  # the tiles that keep the classes of other options
        self.recorded = {"choices": asked.choices.as_recorded(folder)}
        self._systems = {facts.crs for facts in folder.tiles().values()}
        tiles = map(folder.laz, folder.names())
        self._delivered_inputs = set(map(input_content_of, tiles))

    def still_to_do(self, sources: Sequence[Source]) -> Sequence[Source]:
        named = super().still_to_do([s for s in sources if s.files[0] not in self._earlier])
        earlier = shard_of([s for s in sources if s.files[0] in self._earlier], *self._shard)
        return [*named, *self._with_new_neighbors(earlier)]

    def _with_new_neighbors(self, earlier: list[Source]) -> list[Source]:
        """Those that this run can label again as they were asked for. It warns of the rest."""
        wanted, left = [], []
        for source in earlier:
            path, name = source.files[0], self._delivered.name_of(self.outputs[source.files[0]])
            with self.attempting(source):
                job = self._job_of(source)
                if job.edited() or job.had_these_neighbors(self.config, self._lasting_inputs()):
                    continue
                if job.was_asked_before() and path not in self._stand_ins:
                    _log.info("%s is done again: its neighbours have changed.", path)
                    self._jobs[path] = job
                    wanted.append(source)
                elif (own := choices_of(self._delivered, name)) and own.keep != "all":
                    left.append(name)
        if left:
            _log.warning(
                "Labelled with other neighbours than there are now, so a roof at an edge may be "
                "ground: %s. The input was not found, or had other options. Deliver it again.",
                first_few(left),
            )
        return wanted

    def _asks_for_other_classes(self, out: Path, job: Job) -> bool:
        name = self._delivered.name_of(out)
        return job.has_other_options() and not self._asked.only_corrects(self._delivered, name)

    def _must_do(self, source: Source, job: Job) -> bool:
        must_do, choices = super()._must_do(source, job), self._asked.choices
        if must_do and (unknown := self._asked.unknown(choices)):
            remedies = {"model": "--model", "set": "--set, or --set default"}
            raise DataError(
                f"{source.files[0]} is to be labelled as {self.folder} was, but that folder's "
                f"--{unknown[0]} is not known, or is no longer there. Give {remedies[unknown[0]]}."
            )
        if must_do:
            self._check_remembered_unit(source.files[0])
        return must_do

    def _check_remembered_unit(self, path: Path) -> None:
        """It beats a file's own only where it has done so for a tile of the same system."""
        given = self._asked.given.get("set", {})
        remembered = {name: None for name in ("force_unit", "z_unit") if name not in given}
        cloud = read_extent(path, self.config.columns, trust_header=True)[0]
        crs = crs_for(cloud, self.config) if cloud.crs else None
        if crs is None or crs == crs_for(cloud, self.config.replace(**remembered)):
            return
        if crs not in self._systems:
            raise DataError(
                f"{path} states other units than those that {self.folder} was delivered with. If "
                "the file is right, add --set default. If not, give the unit again with --set."
            )

    def _lasting_inputs(self) -> Collection[str]:
        return self._delivered_inputs

    def _keeps_its_classes(self, path: Path, out: Path, job: Job) -> bool:
        if job.state_of(out) is State.EDITED and not job.had_this_input(out):
            job.check_same_input()
            raise DataError(
                f"{path} has changed since it was delivered, and {out} holds corrections. "
                "Restore the input; or move that LAZ away, and the new input is delivered "
                "without them."
            )
        if job.state_of(out) is not State.UNCHANGED or not job.has_other_options():
            return False
        folder, name = self._delivered, self._delivered.name_of(out)
        options = " and ".join(f"--{option}" for option in self._asked.left_out(folder, name))
        if not job.had_this_input(out):
            if options:
                job.check_same_input()
                raise DataError(
                    f"{path} has changed, and was delivered with other options. Give {options}."
                )
            return False
        only_corrects = self._asked.only_corrects(folder, name)
        if options and not only_corrects:
            _log.warning(
                "%s was delivered with other options, so it keeps its classes. "
                "To label it again, give %s.",
                *(out, options),
            )
        if options or only_corrects:
            self.held.add(out)
        return out in self.held
