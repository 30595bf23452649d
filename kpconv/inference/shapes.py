"""Labels whole shapes, many to a batch."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from kpconv.batch import Batch
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import prefetch, stack_crops, to_device
from kpconv.data.cells import CellCounts, Cells
from kpconv.data.crops import Crop
from kpconv.data.proposal import neighbor_limits
from kpconv.data.records import BLOCK_IN_BUCKETS
from kpconv.data.shapes import Shape
from kpconv.data.source import Source
from kpconv.errors import ModelError
from kpconv.inference.labelling import CellResults, Labelling
from kpconv.inference.voting import Voting
from kpconv.inference.windows import Window
from kpconv.specs import BUCKET_IN_CELLS
from kpconv.tasks.task import Task

_ORIGIN = np.zeros(3)


@dataclass
class _Ballot:
    """A shape, and the votes that it has had."""

    source: Source
    cells: Cells
    counts: CellCounts
    votes: np.ndarray  # for each cell; but one row for all, where the shape gets one label
    missing: int


_View = tuple[_Ballot, Crop, int]  # one vote on one shape


def label_shapes(
    shapes: Iterable[tuple[Source, Shape]],
    probabilities: Callable[[Batch], np.ndarray],
    task: Task,
    voting: Voting,
    device: torch.device,
) -> Iterator[tuple[Source, Labelling]]:
    """The shapes in order. None's result depends on those that share its batch."""
    waiting, no_votes = deque[_Ballot](), np.zeros((1, len(task.config.classes)), np.float32)

    def ballots() -> Iterator[_Ballot]:
        for source, (cells, counts) in shapes:
            ballot = _Ballot(source, cells, counts, no_votes, voting.passes if len(cells) else 0)
            waiting.append(ballot)
            yield ballot

    def finished() -> Iterator[tuple[Source, Labelling]]:
        while waiting and waiting[0].missing == 0:
            ballot = waiting.popleft()
            yield ballot.source, _labelling(task, ballot)

    for views, batch in prefetch(_jobs(ballots(), voting, device), device):
        rows, is_by_shape = probabilities(batch), task.config.task == "classification"
        ends = np.cumsum([1 if is_by_shape else len(crop) for _, crop, _ in views])
        for (ballot, _, _), votes in zip(views, np.split(rows, ends[:-1]), strict=True):
            if not np.isfinite(votes).all():
                raise ModelError(f"The model's output on {ballot.source.name} is not finite.")
            ballot.votes, ballot.missing = ballot.votes + votes, ballot.missing - 1
        yield from finished()
    yield from finished()


def _jobs(
    ballots: Iterable[_Ballot], voting: Voting, device: torch.device
) -> Iterator[Callable[[], tuple[list[_View], Batch]]]:
    settings = voting.settings

    def build(views: list[_View]) -> tuple[list[_View], Batch]:
        crops, own = [crop for _, crop, _ in views], settings
        if not settings.neighbor_limits:  # The original's checkpoints store none.
            own = settings.replace(neighbor_limits=neighbor_limits(crops[:1] * voting.passes, own))
        augmentations = [_augmentation(crop, vote, voting) for _, crop, vote in views]
        return views, to_device(stack_crops(crops, augmentations, own), device)

    views, points = list[_View](), 0
    for ballot in ballots:
        crop = ballot.cells.crop(0, _ORIGIN, settings)
        for vote in range(ballot.missing):
            needs_own_limits = vote == 0 and not settings.neighbor_limits
            if views and (points + len(crop) > settings.batch_points or needs_own_limits):
                yield functools.partial(build, views)
                views, points = [], 0
            views.append((ballot, crop, vote))
            points += len(crop)
    if views:
        yield functools.partial(build, views)


def _augmentation(crop: Crop, vote: int, voting: Voting) -> Augmentation:
    if vote == 0 and voting.protocol == "single" and not voting.settings.turn_grids:
        return Augmentation()
    drawn = Window(vote, (0, 0, 0), _ORIGIN).augmentation(len(crop), voting)
    if not isinstance(drawn.noise, np.ndarray):
        return drawn
    # Stored models' votes rest on dealing the noise in a scene's order: by block and bucket.
    buckets = np.floor(crop.points[:, :2] / voting.settings.cell_size) // BUCKET_IN_CELLS
    order = np.lexsort([*buckets.T[::-1], *(buckets // BLOCK_IN_BUCKETS).T[::-1]])
    return replace(drawn, noise=drawn.noise[np.argsort(order)])


def _labelling(task: Task, ballot: _Ballot) -> Labelling:
    cells, votes = ballot.cells, ballot.votes
    classes = task.decide(votes, cells.labels)
    confidence = votes[np.arange(len(votes)), classes] / np.maximum(votes.sum(axis=1), 1e-30)
    classes, confidence, votes = (
        np.broadcast_to(a, (len(cells), *a.shape[1:])) for a in (classes, confidence, votes)
    )
    return Labelling(task, cells, ballot.counts, CellResults(classes, confidence, votes))
