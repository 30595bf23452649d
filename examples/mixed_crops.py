"""Elastic distortion and mixed crops, followed by a tracker.

python examples/mixed_crops.py TILES RUN [MINUTES]
"""

import sys

import numpy as np
from scipy import ndimage

import kpconv
from kpconv.nn import KPFCNN


def elastic(crop: kpconv.Cloud, rng: np.random.Generator) -> kpconv.Cloud:
    """Moves the points by smooth noise, of about 15 cm on a grid of 4 m."""
    places = (crop.xyz - crop.xyz.min(axis=0)).T / 4
    noise = rng.normal(scale=0.15, size=(3, *places.max(axis=1).astype(int) + 2))
    shifts = [ndimage.map_coordinates(grid, places, order=1) for grid in noise]
    return kpconv.Cloud(crop.xyz + np.column_stack(shifts), crop.fields)


def mix_and_distort(crop: kpconv.Cloud, rng: np.random.Generator) -> kpconv.Cloud:
    """At times, two places lie in each other, so that neither can be told by its surroundings."""
    if rng.random() < 0.3:
        other = crop.another(rng)
        fields = {name: np.concatenate([v, other.fields[name]]) for name, v in crop.fields.items()}
        crop = kpconv.Cloud(np.concatenate([crop.xyz, other.xyz]), fields)
    return elastic(crop, rng)


class Tracker:
    """For Weights & Biases, each method would be `wandb.log(logs, step=trainer.step)`."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_step(self, trainer: kpconv.ModelTrainer, logs: dict[str, float]) -> None:
        self.losses.append(logs["loss"])

    def on_epoch(self, trainer: kpconv.ModelTrainer, logs: dict[str, float]) -> None:
        loss, miou = np.mean(self.losses), logs["validation/miou"]
        print(f"step {trainer.step}: loss {loss:.3f}, mIoU {miou:.3f}")
        self.losses.clear()


tiles, run, minutes = (*sys.argv[1:], 2)[:3]
config = kpconv.Config(train_data=tiles, minutes=minutes, average_weights=0.99, tag="mixed")
config, training, validation = kpconv.prepare(config, transform=mix_and_distort)
trainer = kpconv.ModelTrainer(KPFCNN(config), config, out=run, callbacks=[Tracker()])
trainer.train(training, validation)
