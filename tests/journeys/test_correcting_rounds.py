"""Three rounds of correcting in a browser and training, with the commands of the manual."""

import re
import shlex

import numpy as np
import pytest
from helpers import ROOT
from viewing import chromium, lasso, load, open_edits, save, watched_page

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.model.loading import load_checkpoint

pytestmark = pytest.mark.slow

SHORT = ["--epochs", 1, "--set", "batch_points=1500", "--set", "val_steps=1"]


def manual_commands():
    page = (ROOT / "docs/correcting.md").read_text()
    return re.findall(r"^    kpconv (.*)$", page, re.MULTILINE)


def yard():
    """Level ground with a house, a stack of containers and a round tank. Each has its mask."""
    xy = np.random.default_rng(0).uniform(0, 48, (9000, 2)).round(2)
    house = (np.abs(xy - [12, 36]) < [7, 5]).all(axis=1)
    stack = (np.abs(xy - [36, 12]) < [6, 2]).all(axis=1)
    from_tank = np.linalg.norm(xy - [36, 36], axis=1)
    tank, lawn = from_tank < 3.5, (np.abs(xy - 12) < 3).all(axis=1)
    z = house * (9 - 0.7 * np.abs(xy[:, 1] - 36)) + 2.6 * stack + tank * (15 - from_tank**2 / 4)
    cloud = Cloud(np.c_[xy, z] + np.r_[650_000, 5_400_000, 50])
    return cloud, house, {"container": stack, "tank": tank, "ground": lawn}


def test_three_rounds_add_up(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cloud, house, things = yard()
    write_cloud("tile.laz", cloud)
    commands, edits, taken = manual_commands(), [], {}
    first, again, (apply,) = commands[:3], commands[3:6], commands[6:]

    def run(command):
        """A third round goes on as the second does, with one more file and another folder."""
        command = command.replace(
            "--edits $MORE_EDITS", " ".join(f"--edits {e}" for e in edits[1:])
        )
        if len(taken) == 2 and command.startswith("predict"):
            command = command.replace("results/mine", "results/better")
        if len(taken) == 3:
            command = command.replace("results/better", "results/best")
        words = shlex.split(command.replace("$EDITS", edits[0] if edits else ""), comments=True)
        if "--minutes" in words:  # Steps give the same result on any machine.
            at, steps = words.index("--minutes"), 120 if len(taken) == 3 else 10
            words[at : at + 2] = [*SHORT, "--set", f"steps_per_epoch={steps}"]
        return cli(*words)

    with chromium() as browser:
        for (predict, view, train), name in zip([first, again, again], things, strict=True):
            run(predict), run(view)
            with watched_page(browser) as page:
                load(page, tmp_path / "labelled.html")
                if len(edits) == 2:  # This time the earlier edits are carried on with.
                    for earlier in edits:
                        open_edits(page, tmp_path / earlier)
                if name != "ground":  # So that the lasso takes only what stands on it.
                    page.get_by_label("ground", exact=False).first.uncheck()
                taken[name] = lasso(page, cloud.xyz[things[name]], name)
                edits.append(save(page, tmp_path / f"{name}.json").name)
            assert f"Training on {sum(taken.values()):,} points" in run(train).err

    # The edits of all rounds are in the last file, and mean the same on the last prediction.
    edits[0] = edits[-1]
    run(apply)
    corrected, classes = read_cloud("corrected.laz"), load_checkpoint("results/best").config.classes
    assert list(classes)[-2:] == ["container", "tank"]
    cli("predict", "results/best", "tile.laz", "--out", "final.laz")
    final = read_cloud("final.laz").fields["preds"]
    for name, mask in things.items():
        assert (corrected.fields["preds"][mask] == classes[name][0]).mean() > 0.95
        assert (final[mask] == classes[name][0]).mean() > 0.8, name
    assert (final[house] == 6).mean() > 0.9
