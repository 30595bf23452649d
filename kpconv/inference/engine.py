"""Runs a network over a whole source, and gives a result for each of its cells."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import Batch
from kpconv.config import Config
from kpconv.data.batches import prefetch
from kpconv.data.cells import Subsampler, subsample_source
from kpconv.data.crops import NOWHERE, Cells
from kpconv.data.disk import filled, release
from kpconv.data.source import Source
from kpconv.errors import DataError, KPConvError, ModelError
from kpconv.geometry.arguments import to_numpy
from kpconv.inference import tiles
from kpconv.inference.labelling import Labelling
from kpconv.inference.mosaics import plan_mosaics
from kpconv.inference.voting import Voting, plan_voting
from kpconv.inference.windows import Piece, window_jobs
from kpconv.model.onnx import OnnxNetwork
from kpconv.nn import KPFCNN
from kpconv.ops.chain import is_worth_chaining, rounding_products
from kpconv.progress import progress
from kpconv.runtime import autocast, evaluating
from kpconv.tasks import task_for

_log = logging.getLogger(__name__)

_FAR_DENSITY = 3  # times the densest, or the sparsest, training cloud


OnError = Callable[[Source, Exception], None]


@contextlib.contextmanager
def passing_failure(on_error: OnError | None, *sources: Source) -> Iterator[None]:
    try:
        yield
    except (KPConvError, OSError) as error:
        if on_error is None:
            raise
        for source in sources:
            on_error(source, error)


class Mosaic(NamedTuple):
    """Sources that were labelled as one cloud."""

    parts: list[tuple[Source, Labelling]]
    # The files around them. Only the points within the margin have a confidence above zero.
    margins: list[tuple[Source, Labelling]]
    unread: set[Path]  # files around them that could not be read


class Engine:
    def __init__(self, net: nn.Module, config: Config, device: torch.device) -> None:
        self.net, self.config, self.device = net.to(device), config, device
        self.task = task_for(config)
        # A user's own network may look at its whole crop, so it gets what it was trained on.
        self.uses_tiles = type(net) in (KPFCNN, OnnxNetwork) and tiles.suits_tiles(config)

    def label(self, source: Source, votes: int, labelled: bool = False) -> Labelling:
        ((_, labelling),) = self.label_all([source], votes, labelled)
        return labelling

    def label_all(
        self, sources: Sequence[Source], votes: int | None, labelled: bool = False
    ) -> Iterator[tuple[Source, Labelling]]:
        for mosaic in self.label_mosaics(sources, votes, labelled):
            yield from mosaic.parts

    def label_mosaics(
        self,
        sources: Sequence[Source],
        votes: int | None,
        labelled: bool = False,
        on_error: OnError | None = None,
        margin: float = 0,
    ) -> Iterator[Mosaic]:
        """Adjoining files come together, whatever their order. `on_error` takes any failure."""
        voting = plan_voting(votes, self.config)
        if self.config.outputs or not self.config.classes:
            raise ModelError(
                "The model gives no class scores, so it cannot label points. In Python, "
                "Predictor.outputs gives its values."
            )
        for group in plan_mosaics(sources):
            subsampler = Subsampler(self.config, labelled and all(s.labelled for s in group))
            added, parts, mosaic = [], [], Mosaic([], [], subsampler.unread)
            for source in group:
                with passing_failure(on_error, source):
                    added.append((source, subsampler.add(source)))
            if not added:
                continue
            with passing_failure(on_error, *(source for source, _ in added)):
                around = subsampler.borrow(self.task.halo_width if margin else None)
                parts = self._label_together(subsampler, added, around, voting)
            mosaic.margins.extend(parts[len(added) :])
            for source, labelling in parts[: len(added)]:
                with passing_failure(on_error, source):
                    if len(labelling) and not labelling.counts.density:
                        raise DataError(
                            f"{source.name}: every point is withheld, noise or without a position; "
                            "none can be labelled."
                        )
                    mosaic.parts.append((source, labelling))
            if mosaic.parts:
                yield mosaic

    def _label_together(
        self,
        subsampler: Subsampler,
        added: list[tuple[Source, slice]],
        around: list[tuple[Source, slice]],
        voting: Voting,
    ) -> list[tuple[Source, Labelling]]:
        cells, all_counts = subsampler.finish()
        sums, parts = filled((len(cells), len(self.config.classes)), 0, np.float32), []
        for (source, _), counts in zip(added, all_counts, strict=True):
            _check_density(source.name, counts.density, self.config)
        all_counts += all_counts[:1] * len(around)
        for (source, points), counts in zip(added + around, all_counts, strict=True):
            own = replace(cells, inverse=cells.inverse[points], truth=cells.truth[points])
            parts.append((source, Labelling(self.task, own, counts, sums)))
        name = added[0][0].name + (f" and {len(added) - 1:,} more" if len(added) > 1 else "")
        with progress(name) as report, evaluating(self.net):
            for batch, weights, done in self._pieces(name, cells, voting):
                weighted = self.probabilities(batch) * weights[:, None]
                if not np.isfinite(weighted).all():
                    raise ModelError(f"The model's output on {name} is not finite.")
                assert batch.cells is not None
                torch.from_numpy(sums).index_add_(0, batch.cells.cpu(), torch.from_numpy(weighted))
                release(sums)
                report(done, "")
                del batch, weighted  # Or they would outlive the building of the next.
        return parts

    def average(self, source: Source, compute: Callable[[Batch], Tensor]) -> np.ndarray:
        """(points, C): any result of the network's, in one pass. A point at NaN has NaN."""
        cells, _ = subsample_source(source, self.config, labelled=False)
        if len(cells) == 0:
            raise DataError(f"{source.name} has no point that the network could run on.")
        sums, totals = None, np.zeros((len(cells), 1), np.float32)
        with evaluating(self.net):
            for batch, weights, _ in self._pieces(source.name, cells, plan_voting(1, self.config)):
                with self._precision():
                    values = self.task.for_each_point(compute(batch), batch).float().cpu()
                values, rows = values.reshape(len(weights), -1), to_numpy(batch.cells)
                sums = torch.zeros(len(cells), values.shape[1]) if sums is None else sums
                sums.index_add_(0, torch.from_numpy(rows), values * torch.tensor(weights[:, None]))
                np.add.at(totals[:, 0], rows, weights)
        result = (to_numpy(sums) / totals)[cells.point_rows(slice(None))]
        result[cells.inverse == NOWHERE] = np.nan
        return result

    def _pieces(self, name: str, cells: Cells, voting: Voting) -> Iterator[Piece]:
        if not self.uses_tiles or voting.protocol != "single":
            return prefetch(window_jobs(name, cells, voting, self.device), self.device)
        arguments = name, cells, voting.passes, self.config, self.device
        is_fused = type(self.net) is KPFCNN and is_worth_chaining(
            torch.zeros(1, device=self.device)
        )
        most_cells = tiles.CELLS_IN_A_FUSED_TILE if is_fused else tiles.CELLS_IN_A_PLAIN_TILE
        return prefetch(tiles.tile_jobs(*arguments, most_cells), self.device, are_large=True)

    def _precision(self) -> contextlib.AbstractContextManager:
        if self.uses_tiles and (self.config.precision, self.device.type) == ("bfloat16", "cpu"):
            return rounding_products()
        return autocast(self.config.precision, self.device)

    def probabilities(self, batch: Batch) -> np.ndarray:
        """(N, classes), for a batch that is on the device."""
        with self._precision():
            logits = self.net(batch)
        if getattr(logits, "shape", ())[1:] != (len(self.config.classes),):
            given = tuple(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
            raise ModelError(f"The network gave {given}, and not a logit for each class.")
        return self.task.point_probabilities(logits, batch).cpu().numpy()


def _check_density(name: str, density: float, config: Config) -> None:
    low, high = config.trained_density or (0, np.inf)
    if density and not low / _FAR_DENSITY <= density <= high * _FAR_DENSITY:
        _log.warning(
            "%s has %s points a square metre, but the model was trained on %g to %g. Expect worse "
            "labels, and check the file's unit of length.",
            *(name, f"{float(f'{density:.2g}'):g}", low, high),
        )
