"""A code in several classes means "one of these", and unlike surveys train together."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS

from kpconv import Batch, Cloud, Config, write_cloud
from kpconv.data.cache import CloudSet
from kpconv.data.labels import allowed_classes, classes_of
from kpconv.data.sampling import make_sampler
from kpconv.data.source import Source
from kpconv.datasets.simulator import rebuild, rescan, simulate_landscape, simulate_survey
from kpconv.datasets.simulator.landforms import add_lake, add_playing_field
from kpconv.datasets.simulator.scene import Scene
from kpconv.errors import SettingsError
from kpconv.tasks import task_for
from kpconv.tasks.task import Tally

CONFIG = Config(classes={"ground": [2], "tree": [5, 70], "roof": [6, 70]}, class_weights="none")


def test_a_shared_code_is_a_label_of_its_own_and_never_comes_first():
    assert classes_of(np.array([2, 5, 6, 70, 9]), CONFIG).tolist() == [0, 1, 2, 3, -1]
    assert allowed_classes(CONFIG)[3].tolist() == [False, True, True]
    with pytest.raises(SettingsError, match="cannot come first in 'tree'"):
        Config(classes={"tree": [70, 5], "roof": [6, 70]})


def test_the_loss_is_of_all_the_allowed_classes_together():
    batch = Batch(torch.zeros(4, 1), [], [], [], [], [], labels=torch.tensor([3, 3, 0, -1]))
    logits = torch.tensor(
        [[0.1, 0.6, 0.3], [0.5, 0.1, 0.4], [0.7, 0.2, 0.1], [0.2, 0.2, 0.6]]
    ).log()
    loss = task_for(CONFIG).loss(np.ones(4), torch.device("cpu"))
    np.testing.assert_allclose(loss.sums(logits, batch), [-np.log(0.9 * 0.5 * 0.7), 2], rtol=1e-6)
    assert loss.totals(batch).tolist() == [3, 3]


def test_partial_points_are_shared_among_their_classes_to_weigh_them():
    task = task_for(CONFIG.replace(class_weights="inverse_sqrt"))
    weights = task.loss(np.array([500, 40, 10, 450]), torch.device("cpu")).weights
    expected = np.sqrt(1000 / np.array([500, 400, 100]))
    np.testing.assert_allclose(weights, [*expected, expected[1:] @ [0.8, 0.2]], rtol=1e-3)


def test_a_partial_label_counts_only_against_what_it_rules_out():
    tally = Tally(CONFIG)
    tally.add(np.array([0, 1, 2, 3, 3, 3]), np.array([0, 1, 2, 1, 2, 0]))
    assert tally.scores().iou == {"ground": 0.5, "tree": 1, "roof": 1}
    assert tally.scores().accuracy == pytest.approx(5 / 6)


@pytest.mark.slow
def test_tiles_with_only_their_ground_classified_train_and_score(cli, tmp_path):
    for seed in range(2):
        tile = simulate_survey(seed, size=50, density=4)
        codes = tile.fields["classification"]
        codes[(codes != 2) & (seed == 1 or tile.xyz[:, 0] > tile.xyz[:, 0].mean())] = 70
        write_cloud(tmp_path / f"{seed}.laz", tile)
    classes = ["--class", "ground=2", "--class", "tree=5,70", "--class", "built=6,1,70"]
    length = ["--epochs", 1, "--set", "steps_per_epoch=60", "--set", "checkpoint_every=1"]
    data = [tmp_path / "0.laz", "--val", tmp_path / "1.laz", "--out", tmp_path / "run"]
    assert "tree or built" in cli("train", *data, *classes, *TINY_OPTIONS, *length).err
    scores = cli("test", tmp_path / "run", "--json").json
    assert scores["accuracy"] > 0.9 and scores["iou"]["tree"] is None
    assert scores["ground_error"] == pytest.approx(1 - scores["accuracy"])


def test_a_small_sparse_file_is_not_drowned_and_gets_wider_crops(tmp_path):
    rng, config = np.random.default_rng(0), CONFIG.replace(sampling="tempered", cell_size=0.5)
    for name, points in (("dense", 40_000), ("sparse", 400)):
        xyz = rng.uniform(0, [60, 60, 0.2], (points, 3))
        write_cloud(tmp_path / f"{name}.ply", Cloud(xyz, {"label": np.full(points, 2)}))
    clouds = CloudSet(list(map(Source.of_file, sorted(tmp_path.iterdir()))), config)
    crops = [make_sampler(clouds, config).draw(rng) for _ in range(300)]
    assert 0.1 < np.mean([crop.cloud for crop in crops]) < 0.2  # It has 3% of the cells.
    dense, sparse = (np.mean([len(c) for c in crops if c.cloud == cloud]) for cloud in (0, 1))
    assert dense == pytest.approx(np.pi * (config.crop_radius / config.cell_size) ** 2, rel=0.2)
    assert sparse > 0.6 * dense


def test_the_simulator_makes_every_class_in_its_place():
    tiles = [simulate_landscape(seed, size=120, density=0.7) for seed in range(14)]
    found = {int(code) for tile in tiles for code in np.unique(tile.fields["classification"])}
    assert found == {0, 1, 2, 5, 6, 7, 9, 14, 15, 17, 18}
    for tile in tiles:
        z, codes = tile.xyz[:, 2], tile.fields["classification"]
        assert np.isfinite(tile.xyz).all()
        assert (z[codes == 18] > z[codes == 2].min() + 40).all()
        assert (z[codes == 7] < z[codes == 2].max()).all()
    np.testing.assert_array_equal(simulate_landscape(3, 120, 0.7).xyz, tiles[3].xyz)


def test_a_playing_field_is_sunk_like_a_lake_but_stays_ground():
    suburb = simulate_survey(0, size=80, density=2)
    for add, code in (add_lake, 9), (add_playing_field, 2):
        scene = Scene(suburb, np.random.default_rng(1))
        add(scene)
        before = Scene(suburb, scene.rng).terrain(scene.xy)
        floor = np.argsort(scene.xyz[:, 2])[:20]
        assert (scene.xyz[floor, 2] < before[floor] - 0.1).all()
        assert set(scene.codes[floor]) == {code}


def test_a_real_tile_is_thinned_and_rebuilt_without_being_changed(tile):
    copy = replace(tile, xyz=tile.xyz.copy(), fields={n: v.copy() for n, v in tile.fields.items()})
    assert len(rescan(tile, 0, density=0.5)) < 0.15 * len(tile)
    assert len(rebuild(tile, 1))
    np.testing.assert_array_equal(tile.xyz, copy.xyz)
    np.testing.assert_array_equal(tile.fields["classification"], copy.fields["classification"])
