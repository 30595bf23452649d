"""Learns a number for each point: python examples/regression.py TILES RUN [MINUTES].

The number is the point's height above the nearest ground point, which needs code 2 in the tiles.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import kpconv
from kpconv.geometry import nearest_neighbors
from kpconv.nn import KPFCNN


def with_heights(path: Path) -> kpconv.Cloud:
    cloud = kpconv.read_cloud(path)
    ground = cloud.xyz[cloud.fields["classification"] == 2]
    below = nearest_neighbors(cloud.xyz * [1, 1, 0], ground * [1, 1, 0])[:, 0]
    return kpconv.Cloud(cloud.xyz, {"target": cloud.xyz[:, 2] - ground[below, 2]})


def loss(outputs: torch.Tensor, batch: kpconv.Batch) -> torch.Tensor:
    return torch.nn.functional.smooth_l1_loss(outputs[:, 0], batch.fields["target"])


tiles, run, minutes = (*sys.argv[1:], 2)[:3]
*train, val = map(with_heights, sorted(Path(tiles).rglob("*.la[sz]")))
# Fields are not augmented, so the crops must keep their size.
config = kpconv.Config(batch_fields="target", augment_scale=(1, 1), minutes=minutes)
config, training, validation = kpconv.prepare(config, train=train, val=[val])
net = KPFCNN(config, outputs=1)
kpconv.ModelTrainer(net, config, out=run, loss=loss).train(training, validation)

heights, truth = kpconv.Predictor(run).outputs(val)[:, 0], val.fields["target"]
print(f"mean error {np.abs(heights - truth).mean():.3f} m, of heights of {truth.mean():.3f} m")
