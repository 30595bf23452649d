"""A block of your own, in which each cell attends to its neighbours.

python examples/attention.py TILES RUN [MINUTES]
kpconv --import examples/attention.py predict RUN tile.laz --out labelled.laz
"""

import sys

import torch
from torch import nn

import kpconv
from kpconv.nn import KPFCNN, Block, register_block, register_network


class Attention(Block):
    def build(self, in_channels: int, width: int, settings: kpconv.Config) -> None:
        self.out_channels, self.cell = in_channels, settings.cell_at(self.level)
        self.norm = nn.LayerNorm(in_channels)
        self.project = nn.Linear(in_channels, 3 * in_channels)
        self.place = nn.Linear(3, in_channels)

    def forward(self, x: torch.Tensor, batch: kpconv.Batch) -> torch.Tensor:
        points, table = batch.points[self.level], batch.neighbors[self.level].long()
        is_real = table < x.shape[0]  # The rest is padding.
        table = table * is_real
        queries, keys, values = self.project(self.norm(x)).chunk(3, dim=1)
        places = self.place((points[table] - points[:, None]) / self.cell)
        scores = (queries[:, None] * (keys[table] + places)).sum(dim=2) / x.shape[1] ** 0.5
        weights = scores.masked_fill(~is_real, -1e4).softmax(dim=1)
        return x + (weights[:, :, None] * (values[table] + places)).sum(dim=1)


register_block("attention", Attention)
ENCODER = ["stem", *["cell_pool", "kpconvd_slim"] * 2, *["cell_pool", "attention", "unary"] * 2]
BLOCKS = ENCODER + ["nearest_upsample", "unary"] * 4
register_network("attentive", KPFCNN, like="kpconvd", architecture=BLOCKS)

if __name__ == "__main__":  # --import runs all that is outside this.
    tiles, run, minutes = (*sys.argv[1:], 2)[:3]
    config = kpconv.Config(train_data=tiles, network="attentive", minutes=minutes)
    config, training, validation = kpconv.prepare(config)
    kpconv.ModelTrainer(KPFCNN(config), config, out=run).train(training, validation)
    print(f"mIoU {kpconv.ModelTester(*kpconv.load_model(run)).test(validation).miou:.3f}")
