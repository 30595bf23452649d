"""Keeps a model that is being fine-tuned from forgetting, and says what changed all the same."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import IGNORED, Batch
from kpconv.config import Config
from kpconv.data.labels import LAS_BUILDING, LAS_FIRST_FREE_CODE, LAS_GROUND
from kpconv.data.source import Source
from kpconv.inference.engine import Engine
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network, load_weights
from kpconv.nn.outputs import logits_of
from kpconv.nn.plan import plan_for
from kpconv.settings import Reading
from kpconv.specs import TO_CENTRE
from kpconv.tasks.task import Tally
from kpconv.training.finetuning import match_classes
from kpconv.training.rehearsal import BARE_TOWN, are_painted

_log = logging.getLogger(__name__)

# The unlabelled points of the user's own data are where corrections must be free to spread.
_ON_REHEARSAL, _ON_OWN_DATA = 3, 0.05
# While a new class is taught: on an old class's unlabelled points, each class alike. The second
# is a price, which things that are much like the labelled ones can still pay.
_ON_OLD_CLASSES, _ON_TAKING = 1, 0.5
_ON_VOTES = 3  # for the centres of instances, where the new data has none
_FEWEST_CELLS = 200  # A class with fewer in a batch counts for less.
_MOST_OF_A_CLASS, _FEWEST_TO_WARN = 0.5, 100  # a share; points
_MOST_SECONDS = 20  # after which no further cloud is compared


class Retention:
    """A term of the loss: where there is no label, the old model's answer stands in for one.

    `counts` are the training points of each label. Without them, all are taken to have as many.
    """

    def __init__(
        self,
        old: Checkpoint,
        config: Config,
        device: torch.device,
        counts: np.ndarray | None = None,
    ) -> None:
        self.old, self._weight = old.config, config.remember
        self.net = load_weights(build_network(old.config), old).to(device).eval()
        self._plan = plan_for(self.net)
        self._keeps_votes = (
            TO_CENTRE in config.heads.keys() & self.old.heads and not config.instances
        )
        matches = match_classes(old.config, config)
        # (old classes, new classes). A dropped class has a row of zeros, and a new one a column.
        self.becomes = np.array(
            [[matches.get(n) == o for n in config.classes] for o in self.old.classes]
        )
        self._becomes = torch.tensor(self.becomes, dtype=torch.float32, device=device)
        surfaces = [codes[0] in (LAS_GROUND, LAS_BUILDING) for codes in self.old.classes.values()]
        self._is_surface = torch.tensor(self.becomes[surfaces].any(axis=0), device=device)

        # A class that an earlier round added is as apt to spread as one that is new in this.
        is_added = [codes[0] >= LAS_FIRST_FREE_CODE for codes in config.classes.values()]
        is_new = ~self.becomes.any(axis=0) | (np.array(is_added) & bool(config.edits))
        counts = np.ones(len(is_new)) if counts is None else counts
        is_painted, counts = are_painted(config, counts), counts[: len(is_new)]
        has_labels = counts > 0
        self._is_teaching = is_painted and bool((is_new & has_labels).any())
        self._is_new, self._has_labels = torch.tensor(np.array([is_new, has_labels]), device=device)
        # An old class with as many labels as the new ones shows for itself where they end.
        unshown = (1 - counts / max(counts[is_new].sum(), 1)).clip(min=0)
        self._prices = torch.tensor(_ON_TAKING * unshown, dtype=torch.float32, device=device)

    def __call__(self, outputs: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None and batch.clouds is not None
        with torch.no_grad():
            before = self._plan(batch)
            answers = self._becomes.T @ logits_of(before).float().T.contiguous().softmax(dim=0)
        clouds = batch.clouds.repeat_interleave(batch.lengths[0])
        is_rehearsed = clouds < 0
        now = logits_of(outputs).float().T.contiguous().softmax(dim=0)
        # A new class may take the user's points, and what stands in a garden: it could be a class
        # of shrubs. It may not take the rest, or a class of water would flood the streets.
        is_held = (clouds == BARE_TOWN) | is_rehearsed & self._is_surface[:, None]
        of_new = (self._becomes.sum(dim=0) == 0).float() @ now
        losses = -(answers * (now + of_new * ~is_held + 1e-12).log()).sum(dim=0)
        is_own = (batch.labels == IGNORED) & ~is_rehearsed
        means = [(losses * part).sum() / part.sum().clamp(min=1) for part in (is_rehearsed, is_own)]
        loss = _ON_REHEARSAL * means[0] + _ON_OWN_DATA * means[1]
        if self._is_teaching:
            loss = loss + self._guard_old_classes(answers, now, is_own, batch.labels)
        if self._keeps_votes:
            moves = outputs[TO_CENTRE].float() - before[TO_CENTRE].float()
            loss = loss + _ON_VOTES * moves.abs().mean()
        return self._weight * loss

    def _guard_old_classes(
        self, answers: Tensor, now: Tensor, is_own: Tensor, labels: Tensor
    ) -> Tensor:
        """A few painted objects say nothing of where their class ends, so the old answers must.

        `answers` and `now` are (classes, cells). Each old class counts alike, however rare it is.
        """
        was = answers.argmax(dim=0)
        cells = (answers * is_own).sum(dim=1).clamp(min=_FEWEST_CELLS)
        weights = (is_own & ~self._is_new[was]) / cells[was]
        # A class with labels may gain points: that is how a correction spreads.
        may_gain = (self._has_labels | self._is_new).float()
        allowed = now * (1 - may_gain[:, None]) + may_gain @ now
        drift = -(answers * (allowed + 1e-12).log()).sum(dim=0)
        taking = -((~self._is_new).float() @ now + 1e-6).log()
        # Among many other labels a new class pulls less, so it must pay less too.
        new_labels = torch.isin(labels, self._is_new.nonzero()).sum()
        price = self._prices[was] * new_labels / (labels != IGNORED).sum().clamp(min=1)
        return weights @ (_ON_OLD_CLASSES * drift + price * taking)

    def report(self, net: nn.Module, config: Config, sources: Sequence[Source]) -> None:
        """Both models label the validation clouds whole, their unlabelled points included."""
        device, start = self._becomes.device, time.monotonic()
        reading = config.model_dump(include=set(Reading.model_fields) - {"crop_shape"})
        before, after = (
            Engine(self.net, self.old.replace(**reading, check_airborne=False), device),
            Engine(net, config, device),
        )
        tallies, moves = (Tally(config), Tally(config)), np.zeros(self.becomes.shape, np.int64)
        for source in sources:
            old, new = before.label(source, 1), after.label(source, 1, labelled=True)
            for rows in after.task.scored_together(len(new)):
                was, now = old.classes(rows), new.classes(rows)
                probabilities = old.probabilities(rows)
                tallies[0].add(new.cells.truth[rows], (probabilities @ self.becomes).argmax(axis=1))
                tallies[1].add(new.cells.truth[rows], now)
                pairs = was * len(config.classes) + now
                moves += np.bincount(pairs, minlength=moves.size).reshape(moves.shape)
            if time.monotonic() - start > _MOST_SECONDS:
                break
        first, last = (tally.scores() for tally in tallies)
        is_held_out = config.holdout or config.val_data or config.has_val_folders
        scored = [name for name, iou in last.iou.items() if iou is not None]
        _log.info(
            "On the %s labels%s, the mIoU was %.3f and is now %.3f.",
            "validation" if is_held_out else "training",
            f", which are only of {scored[0]}" if len(scored) == 1 else "",
            first.miou or 0,
            last.miou or 0,
        )
        self._report_moves(moves, list(config.classes))

    def _report_moves(self, moves: np.ndarray, names: list[str]) -> None:
        """`moves` counts points by their old class and their new one."""
        lines, warnings = [], []
        for name, counts, stays in zip(self.old.classes, moves, self.becomes, strict=True):
            left = counts * ~stays
            share, to = left.sum() / max(counts.sum(), 1), names[left.argmax()]
            moved = f"{share:.1%} moved{f', mostly to {to}' if left.any() else ''}"
            lines.append(f"  {name}: {moved if counts.any() else 'none here'}")
            if stays.any() and share > _MOST_OF_A_CLASS and left.sum() >= _FEWEST_TO_WARN:
                warnings.append(
                    f"Most of what was {name} ({share:.0%}) is now another class, mostly {to}. "
                    f"Unless you meant that, label or paint some that should stay {name} as "
                    f"{name}, and train again."
                )
        _log.info("%s", "\n".join(lines))
        for warning in warnings:
            _log.warning("%s", warning)
