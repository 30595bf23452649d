"""Trains on clouds in a database, in a loop of your own.

python examples/own_data_set.py TILES MODEL.tar [STEPS]
"""

import sqlite3
import sys
from pathlib import Path

import numpy as np
import torch

import kpconv
from kpconv.nn import KPFCNN


class Scans:
    """Anything with a length and an index will do. kpconv asks for one cloud at a time."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def __len__(self) -> int:
        return self.database.execute("SELECT count(*) FROM scans").fetchone()[0]

    def __getitem__(self, number: int) -> kpconv.Cloud:
        query = "SELECT xyz, labels FROM scans WHERE rowid = ?"
        xyz, labels = self.database.execute(query, [number + 1]).fetchone()
        fields = {"label": np.frombuffer(labels, np.uint8)}
        return kpconv.Cloud(np.frombuffer(xyz).reshape(-1, 3), fields)


tiles, model, steps = (*sys.argv[1:], 500)[:3]
database = sqlite3.connect(":memory:", check_same_thread=False)
database.execute("CREATE TABLE scans (xyz, labels)")
for cloud in map(kpconv.read_cloud, sorted(Path(tiles).rglob("*.la[sz]"))):
    row = cloud.xyz.tobytes(), cloud.fields["classification"].tobytes()
    database.execute("INSERT INTO scans VALUES (?, ?)", row)

config = kpconv.Config(steps_per_epoch=steps)
config, training, validation = kpconv.prepare(config, train=Scans(database))
net = KPFCNN(config)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.005)
for batch in training:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(batch), batch.labels, ignore_index=-1).backward()
    optimizer.step()

kpconv.save_model(net, config, model)
print(f"accuracy {kpconv.ModelTester(net, config).test(validation).accuracy:.3f}")
print("features", kpconv.Predictor(model).embed(Scans(database)[0]).shape)
