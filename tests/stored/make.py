"""Stores tiny files with whichever kpconv is installed: python make.py FOLDER, from this folder.

Run it once for each new format version. What it stored is never made again.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import kpconv

SETTINGS = {"width": 4, "cell_size": 0.5, "crop_radius": 6, "steps_per_epoch": 30, "val_steps": 1}


def run(*arguments):
    subprocess.run([sys.executable, "-m", "kpconv", *map(str, arguments)], check=True)


def without_this_folder(run_folder):
    """A run names its data by absolute paths."""
    for file in run_folder.glob("checkpoints/*.tar"):
        content = torch.load(file, weights_only=True)
        if content["config"]["train_data"]:
            content["config"]["train_data"] = ["tile.laz"]
        torch.save(content, file)
    settings = run_folder / "settings.yaml"
    settings.write_text(settings.read_text().replace(f"{Path.cwd()}/", ""))
    (run_folder / ".lock").unlink(missing_ok=True)


def main(folder):
    options = [word for pair in SETTINGS.items() for word in ("--set", "{}={}".format(*pair))]
    run("train", "tile.laz", "--out", folder / "run", "--epochs", 1, *options)
    without_this_folder(folder / "run")
    prediction = kpconv.Predictor(folder / "run").predict(kpconv.read_cloud("tile.laz"))
    np.save(folder / "probabilities.npy", prediction.probabilities.astype(np.float16))
    if "deliver" in subprocess.getoutput(f"{sys.executable} -m kpconv --help"):
        run("deliver", "tile.laz", "--out", folder / "delivery")
        (folder / "delivery/report.html").unlink()  # It is large, and is always made anew.
    shutil.rmtree(folder / "run/val_preds_1", ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
