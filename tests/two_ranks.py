"""Run by torchrun: one step on each rank's own batch, and the same step on both batches alone."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
from helpers import optimizer_for, prepare_tiny

from kpconv.model.loading import build_network


def squares(logits, batch):
    return logits.square().mean()


def weights_after_a_step(net, batches):
    optimizer_for(net, config, own=squares if "own" in sys.argv else None).step(
        batches, learning_rate=0.1
    )
    return torch.cat([weights.flatten()[:5] for weights in net.parameters()]).tolist()


config, loader, _ = prepare_tiny(Path(sys.argv[1]), optimizer="sgd")
batches, rank = [next(loader.epoch(0, rank=rank)) for rank in range(2)], int(os.environ["RANK"])
batches[0].labels[::2] = -1
net = build_network(config)
alone = copy.deepcopy(net)
os.environ["WORLD_SIZE"] = "1"
result = {"weights_alone": weights_after_a_step(alone, batches)}
os.environ["WORLD_SIZE"] = "2"
result["weights"] = weights_after_a_step(net, [batches[rank]])
sys.stdout.write(json.dumps(result | {"points": len(batches[rank].features)}) + "\n")
