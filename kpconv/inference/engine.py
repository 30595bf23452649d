"""Runs a network over the pieces of a cloud, and adds up a result for each of its cells."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.batches import prefetch
from kpconv.data.cells import CellCounts, Cells
from kpconv.data.shapes import Shape, ShapeSubsampler, takes_whole_shapes
from kpconv.data.source import Source
from kpconv.data.subsampler import Margins, Part, Subsampler, subsample_source
from kpconv.data.workers import map_groups
from kpconv.errors import DataError, ModelError
from kpconv.geometry.arguments import to_numpy
from kpconv.inference.airborne import check_airborne
from kpconv.inference.cell_outputs import CellOutputs, Shapes
from kpconv.inference.cutting import Cutting, with_surroundings
from kpconv.inference.feet import check_unit
from kpconv.inference.fused_tiles import FusedTiles
from kpconv.inference.instances import find_instances
from kpconv.inference.labelling import (
    KEPT_CODES,
    CellResults,
    Instances,
    Labelling,
    Mosaic,
    best_classes,
    share_of_code,
)
from kpconv.inference.mosaics import plan_mosaics
from kpconv.inference.objects import judge_objects
from kpconv.inference.shapes import label_shapes
from kpconv.inference.tiles import Tiles
from kpconv.inference.voting import plan_voting
from kpconv.inference.windows import Windows
from kpconv.io.disk import release, zeros
from kpconv.model.onnx import OnnxNetwork
from kpconv.nn import KPCNN, KPFCNN
from kpconv.nn.networks import with_outputs_of
from kpconv.nn.outputs import by_name, logits_of
from kpconv.nn.plan import Plan, can_fuse, plan_for
from kpconv.progress import first_few, progress
from kpconv.runtime import autocast, evaluating
from kpconv.settings.network import LOGITS
from kpconv.specs import NETWORKS, TO_CENTRE
from kpconv.tasks import task_for

_log = logging.getLogger(__name__)

_FAR_DENSITY = 3  # times the densest, or the sparsest, training cloud
_LONG_RUN = 200  # rows

# "best" is the likeliest class, its probability, and any way to the centre of an instance.
Result = Literal["probabilities", "best", "outputs", "embedding"]
Averaged = Literal["outputs", "embedding"]
# For each piece: the rows of its cells, their weighted results, and the share that is done.
Pieces = Iterator[tuple[np.ndarray, np.ndarray, float]]


class Engine:
    def __init__(self, net: nn.Module, config: Config, device: torch.device) -> None:
        self.net, self.config, self.device = net.to(device), config, device
        self.task = task_for(config)

    def for_classes(self) -> "Engine":
        """One that spends nothing on instances."""
        return Engine(self.net, self.config.replace(instance_sizes={}), self.device)

    def cutting(self, votes: int | None) -> Cutting:
        """A user's network or block may look at its whole crop, so it gets what it trained on."""
        voting = plan_voting(votes, self.config)
        is_ours = type(self.net) in (KPFCNN, OnnxNetwork) and not self.config.imports
        if is_ours and Tiles.suit(voting):
            return (FusedTiles if can_fuse(self.net) else Tiles)(voting, self.device)
        return Windows(voting, self.device)

    def label(self, source: Source, votes: int, labelled: bool = False) -> Labelling:
        ((_, labelling),) = self.label_all([source], votes, labelled)
        return labelling

    def label_all(
        self, sources: Sequence[Source], votes: int | None, labelled: bool = False
    ) -> Iterator[tuple[Source, Labelling]]:
        """Sources with footprints that adjoin come together, whatever their order."""
        if takes_whole_shapes(self.config):
            groups = map_groups(ShapeSubsampler(self.config, labelled).subsample_all, sources)
            # The workers are forked here, before any thread is building a batch.
            groups = itertools.chain(list(itertools.islice(groups, 1)), groups)
            shapes = (pair for group in groups for pair in zip(*group, strict=True))
            yield from self.label_shapes(shapes, votes)
            return
        for group in plan_mosaics(sources):
            subsampler = Subsampler(self.config, labelled and all(s.labelled for s in group))
            parts = [subsampler.add(source).checked() for source in group]
            margins = subsampler.borrow(parts)
            cells, counts = subsampler.finish(parts)
            yield from self.label_cells(cells, parts, counts, self.cutting(votes), margins).parts

    def label_shapes(
        self, shapes: Iterable[tuple[Source, Shape]], votes: int | None
    ) -> Iterator[tuple[Source, Labelling]]:
        self._check_gives_classes()
        net = plan_for(self.net)

        def probabilities(batch: Batch) -> np.ndarray:
            with evaluating(self.net):
                return to_numpy(self._logits(net, batch).float().softmax(dim=1))

        voting = plan_voting(votes, self.config)
        return label_shapes(shapes, probabilities, self.task, voting, self.device)

    def _check_gives_classes(self) -> None:
        if self.config.outputs or not self.config.classes:
            raise ModelError(
                "The model gives no class scores, so it cannot label points. In Python, "
                "Predictor.outputs gives its values."
            )

    def label_cells(
        self,
        cells: Cells,
        parts: list[Part],
        counts: list[CellCounts],
        cutting: Cutting,
        margins: Margins,
        with_probabilities: bool = True,
    ) -> Mosaic:
        """The cells are those of all the `parts`, and `counts` has an entry for each of these."""
        self._check_gives_classes()
        name = first_few([part.source.name for part in parts])
        if self.config.check_airborne:
            check_airborne(name, cells, self.config)
        for part, own in zip(parts, counts, strict=True):
            self._check_density(part.source.name, own.density)

        wanted = with_surroundings(cells, self.config)
        results = self._decide(name, wanted, cutting, with_probabilities)
        if self.config.judge_objects:
            judge_objects(cells, results, self.config)
        if self.config.check_airborne and all(part.lacks_unit for part in parts):
            check_unit(name, cells, results, self.config, self._mean_confidence)
        if self.config.instance_sizes:
            results = results._replace(instances=self._instances(name, cells, wanted, results))

        def labelling(part: Part, own: CellCounts) -> tuple[Source, Labelling]:
            return part.source, Labelling(self.task, cells.for_points(part.points), own, results)

        around = [labelling(part, counts[0]) for part in margins.parts]
        return Mosaic(list(map(labelling, parts, counts)), around, margins.unread)

    def _decide(
        self, name: str, cells: Cells, cutting: Cutting, with_probabilities: bool
    ) -> CellResults:
        if with_probabilities or not isinstance(cutting, FusedTiles) or cutting.voting.passes > 1:
            votes = self._add_up(name, cells, cutting, "probabilities")
            return CellResults.of_votes(self.task, cells, votes)
        # One tile decides a cell, so the votes need not wait on disk for others.
        best = self._add_up(name, cells, cutting, "best")
        return CellResults(best[:, 0], best[:, 1], None, to_centres=best[:, 4:], kept=best[:, 2:4])

    def _instances(self, name: str, cells: Cells, wanted: Cells, results: CellResults) -> Instances:
        """Those of the cells that are owned, from the votes of all that are `wanted`."""
        if (ways := results.to_centres) is None:
            ways = self.cell_outputs(name, wanted, "outputs").of_cells(TO_CENTRE)
        return find_instances(cells, results, ways, self.config)

    def _mean_confidence(self, xyz: np.ndarray) -> float:
        upright = self.config.replace(up="z", swap_up=False)
        cells, _ = subsample_source(Source.of_cloud(Cloud(xyz)), upright, labelled=False)
        return float(self._decide("A sample", cells, self.cutting(1), False).confidence.mean())

    def average(self, source: Source, result: Averaged) -> dict[str, np.ndarray]:
        """Each point's values, by name. A lone tensor has the name ""."""
        cells, _ = subsample_source(source, self.config, labelled=False)
        if len(cells) == 0:
            raise DataError(f"{source.name} has no point that the network could run on.")
        return self.cell_outputs(source.name, cells, result).at(cells, slice(None))

    def cell_outputs(self, name: str, cells: Cells, result: Averaged) -> CellOutputs:
        """From one plain pass, whatever the votes: a vector would turn with each of them."""
        sums = self._add_up(name, cells, cutting := self.cutting(1), result)
        if result == "embedding":
            return CellOutputs(sums, {"": (sums.shape[1] - 1,)})
        if (shapes := self.known_outputs()) is None:
            with evaluating(self.net):
                values = self._values(self.net, next(cutting.jobs(name, cells))().batch, result)
            shapes = {key: tuple(part.shape[1:]) for key, part in values.items()}
        return CellOutputs(sums, shapes)

    def known_outputs(self) -> Shapes | None:
        """What one of our networks gives. A user's must be run to find that out."""
        config = self.config
        if type(self.net) not in (KPFCNN, KPCNN, OnnxNetwork) or config.network not in NETWORKS:
            return None
        config = with_outputs_of(self.net, config)
        widths = {
            LOGITS if config.heads else "": config.outputs or len(config.classes)
        } | config.heads
        return {name: (width,) for name, width in widths.items()}

    def _add_up(self, name: str, cells: Cells, cutting: Cutting, result: Result) -> np.ndarray:
        """(cells, C): the weighted sum of each cell's results, over the pieces that hold it.

        Outputs and embeddings have the sum of the weights as one more column.
        """
        sums = np.zeros((0, 4 if result == "best" else len(self.config.classes)), np.float32)
        with progress(name) as report, evaluating(self.net):
            if isinstance(cutting, FusedTiles):
                pieces = self._from_tiles(name, cells, cutting, result)
            else:
                pieces = self._from_batches(name, cells, cutting, result)
            for rows, values, done in pieces:
                if result in ("probabilities", "best") and not np.isfinite(values.max(initial=0)):
                    raise ModelError(f"The model's output on {name} is not finite.")
                if len(sums) == 0:
                    sums = zeros((len(cells), values.shape[1]), np.float32)
                _add_rows(sums, rows, values)
                release(sums)
                report(done, "")
        return sums

    def _from_tiles(self, name: str, cells: Cells, tiles: FusedTiles, result: Result) -> Pieces:
        assert isinstance(self.net, KPFCNN)
        plan = Plan(self.net, with_head=result != "embedding")

        def finish(outputs: np.ndarray) -> np.ndarray:
            if result == "probabilities":
                return plan.probabilities(outputs)
            if result == "best":
                probabilities = plan.probabilities(outputs)
                kept = (share_of_code(probabilities, code, self.config) for code in KEPT_CODES)
                columns = *best_classes(probabilities), *kept
                ways = plan.head_values(outputs, TO_CENTRE).T if self.config.instance_sizes else ()
                return np.stack([*columns, *ways], axis=1, dtype=np.float32)
            values = plan.logits(outputs) if result == "outputs" else outputs
            return np.pad(values, [(0, 0), (0, 1)], constant_values=1)

        return tiles.results(name, cells, plan, finish)

    def _from_batches(self, name: str, cells: Cells, cutting: Cutting, result: Result) -> Pieces:
        net: Any = plan_for(self.net)
        jobs = cutting.jobs(name, cells)
        for batch, weights, done in prefetch(jobs, self.device, cutting.are_large):
            if result == "probabilities":
                values = self.probabilities(net, batch)
            else:
                parts = self._values(net, batch, result).values()
                values = torch.cat([part.reshape(len(weights), -1) for part in parts], dim=1)
                values = nn.functional.pad(values, (0, 1), value=1)
            assert batch.cells is not None
            yield to_numpy(batch.cells), to_numpy(values) * weights[:, None], done
            del batch, values  # Or they would outlive the building of the next.

    def _values(self, net: Any, batch: Batch, result: Result) -> dict[str, Tensor]:
        with autocast(self.config.precision, self.device):
            outputs = net(batch) if result == "outputs" else net.embed(batch)
        named = by_name(outputs, self.task.count_rows(batch))
        return {name: self.task.for_each_point(part, batch).float() for name, part in named.items()}

    def probabilities(self, net: nn.Module, batch: Batch) -> Tensor:
        """(N, classes). `net` is this engine's or its plan, and the batch is on the device."""
        return self.task.point_probabilities(self._logits(net, batch), batch)

    def _logits(self, net: nn.Module, batch: Batch) -> Tensor:
        with autocast(self.config.precision, self.device):
            logits = logits_of(net(batch))
        if logits.shape[1:] != (len(self.config.classes),):
            raise ModelError(
                f"The network gave {tuple(logits.shape)}, and not a logit for each class."
            )
        return logits

    def _check_density(self, name: str, density: float) -> None:
        low, high = self.config.trained_density or (0, np.inf)
        if density and not low / _FAR_DENSITY <= density <= high * _FAR_DENSITY:
            _log.warning(
                "%s has %s points a square metre, but the model was trained on %g to %g. Expect "
                "worse labels, and check the file's unit of length.",
                *(name, f"{float(f'{density:.2g}'):g}", low, high),
            )


def _add_rows(sums: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """A tile's rows lie in a few long runs. Those of windows are scattered, and may repeat."""
    edges = np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1)
    if len(edges) * _LONG_RUN > len(rows):
        torch.from_numpy(sums).index_add_(0, torch.from_numpy(rows), torch.from_numpy(values))
        return
    for start, end in itertools.pairwise(edges):
        sums[rows[start] : rows[start] + end - start] += values[start:end]
