"""Pretrains without labels, fine-tunes on 1% of them, and compares that with a random start.

python examples/pretraining.py TILES RUNS [STEPS [SEED]], where TILES has folders train and val.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import kpconv
from kpconv.nn import KPFCNN


def two_views(crop: kpconv.Cloud, rng: np.random.Generator) -> list[kpconv.Cloud]:
    """Each keeps the anchors and most other cells. kpconv then turns and scales them apart."""
    is_anchor = rng.permutation(len(crop)) < 128
    crop = kpconv.Cloud(crop.xyz, crop.fields | {"anchor": is_anchor})
    return [crop[is_anchor | (rng.random(len(crop)) < 0.7)] for _ in range(2)]


def pretext(outputs: torch.Tensor, batch: kpconv.Batch) -> dict[str, torch.Tensor]:
    """An anchor must find itself in the other view, and each cell must guess its intensity."""
    view = torch.repeat_interleave(batch.lengths[0]) % 2
    codes, is_anchor = torch.nn.functional.normalize(outputs[:, 1:]), batch.fields["anchor"]
    likeness = codes[is_anchor & (view == 0)] @ codes[is_anchor & (view == 1)].T / 0.2
    errors = outputs[:, 0] - (batch.fields["intensity"] / 1000).log1p()
    return {"match": -likeness.log_softmax(1).diagonal().mean(), "intensity": errors.abs().mean()}


def with_labels(path: Path, share: float) -> kpconv.Cloud:
    cloud = kpconv.read_cloud(path)
    is_kept = np.random.default_rng(int(seed)).random(len(cloud)) < share
    codes = cloud.fields["classification"] * is_kept  # In LAS, 0 is no label.
    return replace(cloud, fields=cloud.fields | {"classification": codes})


tiles, runs, steps, seed = sys.argv[1:] + ["400", "0"][len(sys.argv) - 3 :]
files = sorted(Path(tiles, "train").glob("*.la[sz]"))
common = kpconv.Config(epochs=1, steps_per_epoch=steps, val_steps=2, crops_per_batch=3, seed=seed)

config = common.replace(batch_fields="intensity")  # With a field to learn, no label is needed.
unlabelled = [with_labels(file, 0) for file in files]
config, *loaders = kpconv.prepare(config, unlabelled, transform=two_views, val_transform=two_views)
torch.manual_seed(config.seed)
net = KPFCNN(config, outputs=33)
kpconv.ModelTrainer(net, config, out=f"{runs}/pretext", loss=pretext).train(*loaders)

classes = {"ground": 2, "vegetation": [5, 3, 4], "building": 6, "other": [1, 64]}
config = common.replace(classes=classes, val_data=Path(tiles, "val"))
config, training, validation = kpconv.prepare(config, [with_labels(file, 0.01) for file in files])
for name, start in [("scratch", None), ("pretrained", f"{runs}/pretext")]:
    torch.manual_seed(config.seed)
    trainer = kpconv.ModelTrainer(KPFCNN(config), config, start, True, out=f"{runs}/{name}")
    trainer.train(training, validation)
    print(f"{name}: mIoU {kpconv.ModelTester(trainer.net, config).test(validation).miou:.3f}")
