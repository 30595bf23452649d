import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from kpconv import Batch, Config, prepare, read_cloud
from kpconv.cli import main
from kpconv.data.edits import fingerprint_of
from kpconv.datasets.simulator import CLASSES
from kpconv.geometry.pyramid import pyramid_for
from kpconv.nn.losses import OwnLoss
from kpconv.specs import overlay
from kpconv.tasks import task_for
from kpconv.training.optimizer import Optimizer

ROOT = Path(__file__).parent.parent
ENCODER = "simple,resnetb_strided,resnetb_strided"
SMALL = {"width": 16, "cell_size": 0.5, "crop_radius": 8, "crops_per_batch": 3}
SMALL |= {"steps_per_epoch": 4, "val_steps": 2}
# The network of 2019, cut down until it is quick to train.
TINY = SMALL | {"architecture": f"{ENCODER},nearest_upsample,unary,nearest_upsample,unary"}


def as_options(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


TINY_OPTIONS = as_options(TINY)
CLASS_OPTIONS = [
    word for name, (code,) in CLASSES.items() for word in ("--class", f"{name}={code}")
]


def prepare_tiny(survey, **changes):
    data = {"train_data": survey / "train", "val_data": survey / "val", "classes": CLASSES}
    return prepare(Config(**overlay({**TINY, **data, "epochs": 1}, changes)))


def assert_matches(actual, expected, tolerance=1e-4):
    """To within a share of the largest expected value."""
    actual, expected = (torch.as_tensor(array).detach() for array in (actual, expected))
    assert actual.shape == expected.shape
    assert not actual.numel() or (actual - expected).abs().max() <= tolerance * expected.abs().max()


def batch_of(clouds, config):
    """A batch whose one feature is the height."""
    points, lengths = np.concatenate(clouds, dtype=np.float32), np.array(list(map(len, clouds)))
    pyramid = pyramid_for(
        points, lengths, config.replace(neighbor_limits=[20] * config.levels).pyramid
    )
    levels = {part: list(map(torch.from_numpy, arrays)) for part, arrays in vars(pyramid).items()}
    far = config.pyramid.context_level
    context = levels["points"][far][:, 2:] if far else None
    return Batch(features=levels["points"][0][:, 2:], context=context, **levels)


def optimizer_for(net, config, counts=None, own=None):
    cpu = torch.device("cpu")
    loss = task_for(config).loss(np.array(counts or [1] * len(config.classes)), cpu)
    return Optimizer(net, config, OwnLoss(own, loss) if own else loss, cpu)


def python(*arguments, timeout=280, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_any(*arguments, program=main):
    """Runs a command in this process, whatever its exit status."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        program([str(argument) for argument in arguments])
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def edits_for(viewed, folder=None):
    """A file of edits whose one stroke turns all the ground into a new class, with the code 23."""
    cloud = read_cloud(viewed)
    field = "preds" if "preds" in cloud.fields else "classification"
    stroke = {"sources": ["ground"], "target": "pond", "eye": [0, 0, 0], "perspective": False}
    stroke |= {"axes": np.eye(3).tolist(), "path": [[0, 0]], "radius": 1e9}
    stroke |= {"depths": [-1e9, 1e9], "heights": [-1e9, 1e9]}
    edits = {"format_version": 1, "file": viewed.name, "field": field, "strokes": [stroke]}
    edits |= {"fingerprint": fingerprint_of([cloud]).of(field), "added": {"pond": [23]}}
    edits |= {"origin": [0, 0, 0], "units": [1, 1, 1], "classes": {"ground": [2], "rest": [1]}}
    path = (folder or viewed.parent) / "edits.json"
    path.write_text(json.dumps(edits))
    return path
