"""Scores for a trained network."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from kpconv._progress import progress
from kpconv.config import Config
from kpconv.data._clouds import report_unlisted
from kpconv.data._loader import Loader
from kpconv.inference._labelling import Labeller
from kpconv.inference._test_files import write_test_files
from kpconv.io._formats import PathLike
from kpconv.metrics import Scores
from kpconv.model._loading import choose_device, load_checkpoint, load_weights


class ModelTester:
    """Scores any network that maps a `Batch` to logits, on every original point of a split."""

    def __init__(
        self,
        net: nn.Module,
        config: Config,
        chkp_path: PathLike | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._weights = "the network's own weights"
        if chkp_path is not None:
            checkpoint = load_checkpoint(chkp_path)
            load_weights(net, checkpoint)
            self._weights = checkpoint.describe()
        self._labeller = Labeller(net, config, choose_device(device))

    def test(
        self, loader: Loader, votes: int = 1, *, out: PathLike | None = None, ply: bool = True
    ) -> Scores:
        """Label the loader's clouds as `Predictor` does, and pool them in one confusion matrix.

        With `out`, also write there a benchmark's submission files and, unless `ply` is False,
        `predictions/` and `probs/`.
        """
        task, unlisted = self._labeller.task, Counter[int]()
        tally = task.tally_type(task.config)
        with progress("Testing") as report:
            for done, source in enumerate(loader.sources, 1):
                labelling = self._labeller.label(source, votes, source.labelled)
                unlisted.update(dict(labelling.census.unlisted))
                labelling.add_to(tally)
                if out is not None:
                    write_test_files(Path(out), source, labelling, ply)
                report(done / len(loader.sources), "")
        report_unlisted(unlisted, "test data")
        passes = "1 vote" if votes == 1 else f"{votes} votes"
        return replace(tally.scores(), protocol=f"{self._weights}, {passes}")
