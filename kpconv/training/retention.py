"""Keeps a model that is being fine-tuned from forgetting, and says what changed all the same."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kpconv.batch import IGNORED, Batch
from kpconv.config import Config
from kpconv.data.labels import LAS_BUILDING, LAS_GROUND
from kpconv.data.source import Source
from kpconv.inference.engine import Engine
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network, load_weights
from kpconv.nn.plan import plan_for
from kpconv.settings import Reading
from kpconv.tasks.task import Tally
from kpconv.training.finetuning import match_classes
from kpconv.training.rehearsal import BARE_TOWN

_log = logging.getLogger(__name__)

# The unlabelled points of the user's own data are where corrections must be free to spread.
_ON_REHEARSAL, _ON_OWN_DATA = 3, 0.05
_MOST_SECONDS = 20  # after which no further cloud is compared


class Retention:
    """A term of the loss: where there is no label, the old model's answer stands in for one."""

    def __init__(self, old: Checkpoint, config: Config, device: torch.device) -> None:
        self.old, self._weight = old.config, config.remember
        self.net = load_weights(build_network(old.config), old).to(device).eval()
        self._plan = plan_for(self.net)
        matches = match_classes(old.config, config)
        # (old classes, new classes). A dropped class has a row of zeros, and a new one a column.
        self.becomes = np.array(
            [[matches.get(n) == o for n in config.classes] for o in self.old.classes]
        )
        self._becomes = torch.tensor(self.becomes, dtype=torch.float32, device=device)
        surfaces = [codes[0] in (LAS_GROUND, LAS_BUILDING) for codes in self.old.classes.values()]
        self._is_surface = torch.tensor(self.becomes[surfaces].any(axis=0), device=device)

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        assert batch.labels is not None and batch.clouds is not None
        with torch.no_grad():
            answers = self._becomes.T @ self._plan(batch).float().T.contiguous().softmax(dim=0)
        clouds = batch.clouds.repeat_interleave(batch.lengths[0])
        is_rehearsed = clouds < 0
        now = logits.float().T.contiguous().softmax(dim=0)
        # A new class may take the user's points, and what stands in a garden: it could be a class
        # of shrubs. It may not take the rest, or a class of water would flood the streets.
        is_held = (clouds == BARE_TOWN) | is_rehearsed & self._is_surface[:, None]
        of_new = (self._becomes.sum(dim=0) == 0).float() @ now
        losses = -(answers * (now + of_new * ~is_held + 1e-12).log()).sum(dim=0)
        is_own = (batch.labels == IGNORED) & ~is_rehearsed
        means = [(losses * part).sum() / part.sum().clamp(min=1) for part in (is_rehearsed, is_own)]
        return self._weight * (_ON_REHEARSAL * means[0] + _ON_OWN_DATA * means[1])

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
        first, last = (tally.scores().miou or 0 for tally in tallies)
        lines = [f"On the validation labels, the mIoU was {first:.3f} and is now {last:.3f}."]
        for name, counts, stays in zip(self.old.classes, moves, self.becomes, strict=True):
            left = counts * ~stays
            to = f", mostly to {list(config.classes)[left.argmax()]}" if left.any() else ""
            share = f"{left.sum() / counts.sum():.1%} moved{to}" if counts.any() else "none here"
            lines.append(f"  {name}: {share}")
        _log.info("%s", "\n".join(lines))
