"""Instances, from training through labelling to their scores."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL, as_options, edits_for

import kpconv
from kpconv import Cloud, Config, Predictor, read_cloud, write_cloud
from kpconv.data.instances import INSTANCE_ID, subsample_with_centres
from kpconv.data.source import Source
from kpconv.errors import DataError, SettingsError
from kpconv.inference import instances, mosaics
from kpconv.inference.labelling import CellResults
from kpconv.report.colors import layers_of
from kpconv.report.viewer_points import read_view
from kpconv.specs import TO_CENTRE

CLASSES = {"ground": [2], "bush": [5]}
SETTINGS = SMALL | {"instances": "bush_id", "cell_size": 0.4, "crop_radius": 6, "features": "one"}


def orchard(seed, rows=6, corner=(500_000, 4_000_000, 80)):
    """Round bushes that almost touch, over level ground."""
    rng = np.random.default_rng(seed)
    centres = 4.0 * np.array([(x, y, 0.6) for x, y in np.ndindex(rows, rows)])
    centres += rng.uniform(-0.4, 0.4, centres.shape)
    ids = np.arange(1, len(centres) + 1).repeat(200)
    ways = rng.normal(size=(len(ids), 3))
    bushes = centres[ids - 1] + 1.5 * ways / np.linalg.norm(ways, axis=1, keepdims=True)
    ground = rng.uniform(-2, 4 * rows - 2, (len(ids) // 2, 3)) * [1, 1, 0]
    ids = np.append(ids, np.zeros(len(ground), int))
    fields = {"classification": np.where(ids, 5, 2).astype(np.uint8), "bush_id": ids.astype("u2")}
    return Cloud(np.vstack([bushes, ground]) + corner, fields)


def assert_same_partition(first, second):
    pairs = np.unique(np.c_[first, second], axis=0)
    assert len(pairs) == len(np.unique(first)) == len(np.unique(second)) > 2
    np.testing.assert_array_equal(first == 0, second == 0)


def prepared(cloud, **changes):
    config = Config(classes=CLASSES, holdout=0, **SETTINGS | changes)
    return kpconv.prepare(config, [cloud], [orchard(9, 2)])


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orchard")
    write_cloud(folder / "train.laz", orchard(0))
    write_cloud(folder / "val.laz", orchard(1))
    options = as_options(SETTINGS | {"steps_per_epoch": 70, "epochs": 1})
    cli("train", folder / "train.laz", "--val", folder / "val.laz", "--out", folder / "r", *options)
    return folder / "r"


def test_a_model_learns_instances_and_is_scored_on_them(cli, run):
    scores = json.loads(cli("test", run, "--json").out)
    assert scores["pq_things"] == scores["panoptic"]["high_vegetation"]["pq"] > 0.8
    assert scores["ap50"] > 0.8
    assert scores["pq"] == pytest.approx(np.mean([c["pq"] for c in scores["panoptic"].values()]))
    assert f"{scores['ap50']:.3f}" in cli("test", run).out


@pytest.mark.parametrize("name", ["a.laz", "a.csv"])
def test_a_prediction_is_no_truth(cli, run, tmp_path, name):
    write_cloud(tmp_path / "raw.laz", orchard(2, 2))
    cli("predict", run, tmp_path / "raw.laz", "--out", tmp_path / name)
    ours = "--set", "instances=instance"
    said = cli("test", run, tmp_path / name, *ours, "--json")
    assert "pq" not in json.loads(said.out)
    assert "is a prediction" in said.err
    assert "is a prediction" in cli("inspect", tmp_path / name, *ours).out
    refused = cli("train", tmp_path / name, *ours, "--out", tmp_path / "r", status=2)
    assert "is a prediction" in refused.err


def test_the_ground_alone_gives_no_panoptic_score(cli, run, tmp_path):
    cloud = orchard(2, 2)
    cloud.fields["bush_id"][:] = 0
    write_cloud(tmp_path / "a.laz", cloud)
    said = cli("test", run, tmp_path / "a.laz", "--json")
    assert "pq" not in json.loads(said.out)
    assert "has an id" in said.err


def test_a_folder_that_has_lost_its_numbering_is_labelled_again(cli, run, tmp_path):
    for number in range(2):
        write_cloud(tmp_path / f"tiles/{number}.laz", orchard(4, 2, corner=(900 * number, 0, 0)))
    command = "predict", run, tmp_path / "tiles", "--out", tmp_path / "out"
    cli(*command)
    assert "2 already done" in cli(*command).out
    for name in (".kpconv-instances.sqlite", "1.laz"):
        (tmp_path / "out" / name).unlink()
    cli(*command)
    a, b = (read_cloud(tmp_path / f"out/{n}.laz").fields["instance"] for n in range(2))
    assert set(a) & set(b) == {0}


def test_corrections_leave_the_instances_of_the_other_points(cli, run, tmp_path):
    cli("predict", run, run.parent / "val.laz", "--out", tmp_path / "a.laz")
    before = read_cloud(tmp_path / "a.laz")
    edits = json.loads(edits_for(tmp_path / "a.laz").read_text())
    edits |= {"classes": before.predicted_classes, "added": {}, "is_prediction": True}
    bush = {"sources": ["high_vegetation"], "path": [[500_008, 4_000_008]], "radius": 2}
    edits["strokes"][0] |= bush | {"target": "ground"}
    (tmp_path / "e.json").write_text(json.dumps(edits))
    cli("apply", tmp_path / "e.json", tmp_path / "a.laz", "--out", tmp_path / "b.laz")
    after = read_cloud(tmp_path / "b.laz").fields
    changed = after["preds"] != before.fields["preds"]
    assert 50 < changed.sum() < 1000
    np.testing.assert_array_equal(after["instance"], before.fields["instance"] * ~changed)

    options = as_options({"steps_per_epoch": 10, "epochs": 1})
    start = "--finetune", run, "--edits", tmp_path / "e.json"
    cli("train", tmp_path / "a.laz", *start, "--out", tmp_path / "r", *options)
    tuned = Predictor(tmp_path / "r").config
    assert tuned.remember and tuned.instance_sizes == Predictor(run).config.instance_sizes
    scored = cli(
        "test", tmp_path / "r", run.parent / "val.laz", "--set", "instances=bush_id", "--json"
    )
    assert json.loads(scored.out)["pq_things"] > 0.7


def test_a_users_own_field_of_that_name_is_kept(cli, run, tmp_path):
    cloud = orchard(2, 3)
    write_cloud(tmp_path / "a.ply", replace(cloud, fields={"instance": cloud.fields["bush_id"]}))
    cli("predict", run, tmp_path / "a.ply", "--out", tmp_path / "b.ply")
    fields = read_cloud(tmp_path / "b.ply").fields
    np.testing.assert_array_equal(fields["instance"], cloud.fields["bush_id"])
    np.testing.assert_array_equal(fields["kp_instance"], Predictor(run).predict(cloud).instances)


@pytest.mark.parametrize("way", ["together", "in shards", "mosaic by mosaic"])
def test_instances_are_whole_across_files(cli, run, tmp_path, monkeypatch, way):
    write_cloud(tmp_path / "whole.laz", orchard(3, 8))
    cloud = read_cloud(tmp_path / "whole.laz")
    quarters = (cloud.xyz[:, :2] > [500_012, 4_000_016]) @ [1, 2]  # through two rows of bushes
    for quarter in range(4):
        write_cloud(tmp_path / f"tiles/{quarter}.laz", cloud[quarters == quarter])
    if way == "mosaic by mosaic":
        monkeypatch.setattr(mosaics, "MOST_POINTS_IN_A_MOSAIC", 1)
    for shard in ("1/2", "0/2") if way == "in shards" else ("0/1",):
        cli("predict", run, tmp_path / "tiles", "--out", tmp_path / "out", "--shard", shard)

    found = np.zeros(len(cloud), int)
    for quarter in range(4):
        found[quarters == quarter] = read_cloud(tmp_path / f"out/{quarter}.laz").fields["instance"]
    assert_same_partition(found, Predictor(run).predict(cloud).instances)
    assert found.max() == len(np.unique(found)) - 1


def test_scenes_in_the_same_local_coordinates_share_no_number(cli, run, tmp_path):
    write_cloud(tmp_path / "plots/a.ply", orchard(4, 3, corner=0))
    shutil.copy(tmp_path / "plots/a.ply", tmp_path / "plots/b.ply")
    cli("predict", run, tmp_path / "plots", "--out", tmp_path / "out")
    a, b = (read_cloud(tmp_path / f"out/{name}.ply").fields["instance"] for name in "ab")
    assert_same_partition(a, b)
    assert set(a) & set(b) == {0}


def test_any_tiles_give_the_same_instances_from_wild_votes(monkeypatch):
    config = Config(classes=CLASSES, instance_sizes={"bush": (0.4, 0.4, 20)}, **SETTINGS)
    cells, _ = subsample_with_centres(Source.of_cloud(orchard(5, 14)), config)
    ways = cells.fields[TO_CENTRE] + np.random.default_rng(0).standard_cauchy((len(cells), 3)) / 4
    results, found = CellResults(cells.labels, np.ones(len(cells)), None), []
    for most in (10**6, 2000):
        monkeypatch.setattr(instances, "_CELLS_AT_ONCE", most)
        found.append(instances.find_instances(cells, results, ways / config.bucket_size, config))
    assert_same_partition(found[0].of_cells, found[1].of_cells)
    assert set(found[0].peaks) == set(found[1].peaks)


def test_the_ways_to_the_centres_turn_with_the_points():
    config, training, _ = prepared(orchard(0), augment_noise=0, crops_per_batch=1, batch_points=1)
    batch = next(iter(training))
    votes, ids = batch.points[0] + batch.fields[TO_CENTRE], batch.fields[INSTANCE_ID]
    assert len(bushes := ids[batch.labels == 1].unique()) > 2
    assert max(votes[ids == bush].std(dim=0, correction=0).max() for bush in bushes) < 1e-3
    across, upright, _ = config.instance_sizes.pop("bush")
    assert (across, upright) == pytest.approx(1.5 * np.sqrt([2 / 3, 1 / 3]), rel=0.05)
    assert not config.instance_sizes


@pytest.mark.parametrize(
    ("saved", "none"),
    [
        (lambda ids: ids.astype(int) - 1, -1),
        (lambda ids: np.where(ids, ids, np.nan), -1),
        (lambda ids: ids.astype(np.float32), 0),
        (lambda ids: np.where(ids, ids, np.finfo(float).max), -1),
        (lambda ids: np.where(ids, ids + np.uint64(2**63), 0).astype(np.uint64), 0),
        (lambda ids: ids + 1, 0),  # The ground is one instance, which makes it none.
    ],
)
def test_ids_are_understood_as_programs_save_them(saved, none):
    cloud = orchard(0, 3)
    config, *_ = prepared(
        replace(cloud, fields=cloud.fields | {"bush_id": saved(cloud.fields["bush_id"])})
    )
    assert config.no_instance == none
    assert config.instance_sizes == prepared(cloud)[0].instance_sizes


@pytest.mark.parametrize(
    ("ids", "message"),
    [({}, "lacks the field 'bush_id'"), ({"bush_id": 0}, "No class"), ({"bush_id": 0.5}, "whole")],
)
def test_data_without_instances_is_refused(ids, message):
    cloud = orchard(0, 2)
    fields = {name: np.full(len(cloud), value) for name, value in ids.items()}
    with pytest.raises(DataError, match=message):
        prepared(Cloud(cloud.xyz, fields | {"classification": cloud.fields["classification"]}))


def test_shapes_have_no_instances():
    with pytest.raises(SettingsError, match="for scenes"):
        Config(task="classification", instances="id")


def test_a_run_is_resumed_and_fine_tuned_with_its_instances(cli, run, tmp_path):
    shutil.copytree(run, tmp_path / "again")
    cli("train", "--resume", tmp_path / "again", "--epochs", 1)
    options = as_options({"steps_per_epoch": 2, "epochs": 1})
    cli("train", run.parent / "val.laz", "--finetune", run, "--out", tmp_path / "tuned", *options)
    assert json.loads(cli("test", tmp_path / "tuned", "--json").out)["pq_things"] > 0.5


def test_votes_and_probabilities_leave_the_instances_as_they_are(run, tmp_path):
    write_cloud(tmp_path / "a.laz", orchard(6, 3))
    predictor = Predictor(run)
    predictor.predict_file(tmp_path / "a.laz", tmp_path / "b.laz")
    plain = read_cloud(tmp_path / "b.laz")
    np.testing.assert_array_equal(predictor.predict(plain).instances, plain.fields["instance"])
    assert (predictor.predict(plain, votes=3).instances == plain.fields["instance"]).mean() > 0.98


@pytest.mark.parametrize(
    ("name", "thing", "stuff"), [("S3DIS", "wall", "floor"), ("SemanticKitti", "car", "road")]
)
def test_benchmarks_give_their_instances(real_data, name, thing, stuff):
    where = {"dataset": name, "train_data": real_data / "data" / name}
    sizes = {"cell_size": 0.2, "batch_points": 2000, "crop_radius": 2}
    config, *_ = kpconv.prepare(Config(instances="instance", **where, **sizes))
    assert thing in config.instance_sizes
    assert stuff not in config.instance_sizes


def test_a_picture_colours_the_found_instances_and_the_files_own(cli, run, tmp_path):
    cli("predict", run, run.parent / "val.laz", "--out", tmp_path / "a.laz")
    config = Config(instances="bush_id")
    viewed = read_view([tmp_path / "a.laz"], None, config, 10**6)
    layers = {layer.name: layer.paint() @ [1, 256, 65536] for layer in layers_of(viewed, config)}
    for name, field in (("Instance", "instance"), ("Own instance", "bush_id")):
        ids = viewed.sample.fields[field]
        assert_same_partition(layers[name] - layers[name][ids == 0][0], ids)
    cli("view", tmp_path / "a.laz", "--out", tmp_path / "a.png", "--color", "instance")


def test_a_delivery_takes_only_the_classes_of_such_a_model(cli, run, tmp_path):
    cli("deliver", run.parent / "val.laz", "--model", run, "--out", tmp_path)
    assert set(read_cloud(tmp_path / "laz/val.laz").fields["classification"]) >= {2, 5}
    assert not list(tmp_path.glob("*.sqlite"))
