"""Trains with a loss of your own: python examples/own_loss.py TILES RUN [MINUTES]."""

import sys

import torch

import kpconv
from kpconv.nn import KPFCNN


def dice_loss(logits: torch.Tensor, batch: kpconv.Batch) -> torch.Tensor:
    """One minus the mean overlap of each class's probabilities with its labels."""
    labelled = batch.labels >= 0
    probabilities = logits[labelled].softmax(dim=1)
    truth = torch.nn.functional.one_hot(batch.labels[labelled], logits.shape[1])
    overlaps = 2 * (probabilities * truth).sum(dim=0) + 1
    return 1 - (overlaps / (probabilities.sum(dim=0) + truth.sum(dim=0) + 1)).mean()


tiles, run, minutes = (*sys.argv[1:], 2)[:3]
config, training, validation = kpconv.prepare(kpconv.Config(train_data=tiles, minutes=minutes))
net = KPFCNN(config)
kpconv.ModelTrainer(net, config, out=run, loss=dice_loss).train(training, validation)
print(f"mIoU {kpconv.ModelTester(net, config).test(validation).miou:.3f}")
