"""A stroke means the points that it took, in any round and any file of them."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
from helpers import ROOT, TINY, edits_for
from test_correcting import save_edits
from viewing import write_strokes

from kpconv import Cloud, Config, prepare, read_cloud, write_cloud
from kpconv.data.edits import join_classes, read_edits
from kpconv.datasets.registry import dataset_for
from kpconv.report.viewer_points import read_view

CLASSES = {"ground": [2], "vegetation": [5, 3], "building": [6]}
XY = np.random.default_rng(0).uniform(0, 59.99, (4000, 2)).round(2)
XYZ = np.c_[XY, np.zeros(len(XY))] + np.r_[650_000, 5_400_000, 0]
# The rows of ten squares of 6 m, which lie 6 m apart.
PLOTS = [
    np.flatnonzero((np.array([2 * (n % 5), 4 * (n // 5)]) == XY // 6).all(axis=1))
    for n in range(10)
]


def predicted(codes, classes=CLASSES):
    fields = {"preds": np.uint8(np.broadcast_to(codes, len(XYZ)))}
    return Cloud(XYZ, fields, predicted_fields=("preds",), predicted_classes=classes)


def labels_of(data, edits, split="train", **settings):
    """The name of the class of each point that training is given, by its row in XYZ."""
    config = Config(**TINY | settings, train_data=data, edits=edits)
    config = dataset_for(config).propose(config)
    names = {code: name for name, codes in config.classes.items() for code in codes}
    rows = {tuple(place): row for row, place in enumerate(XYZ[:, :2].round(2).tolist())}
    return {
        rows[tuple(place)]: names.get(code)
        for source in dataset_for(config).sources(config, split)
        for cloud in source.read()
        for place, code in zip(cloud.xyz[:, :2].round(2).tolist(), cloud.find("label"), strict=True)
    }


def rows_named(labels, name):
    return sorted(row for row, label in labels.items() if label == name)


@pytest.mark.parametrize("name", ["b.laz", "b.ply", "b.csv"])
def test_a_stroke_finds_its_points_in_another_file_and_order(cli, tmp_path, name):
    edits = write_strokes(tmp_path / "e.json", predicted(5), [("building", PLOTS[3])])
    order = np.random.default_rng(1).permutation(len(XYZ))[:3000]
    write_cloud(tmp_path / name, Cloud(XYZ[order], {"classification": np.full(3000, 2)}))
    cli("apply", edits, tmp_path / name, "--out", tmp_path / f"new_{name}")
    codes = read_cloud(tmp_path / f"new_{name}").fields["classification"]
    assert np.array_equal(codes, np.where(np.isin(order, PLOTS[3]), 6, 2))


def test_rounds_add_up_whichever_prediction_is_trained_on_and_classes_join_by_name(tmp_path):
    first, second = predicted(5), predicted(2)
    strokes = [("building", PLOTS[0]), ("shed", PLOTS[1]), ("shed", PLOTS[2])]
    edits = [
        write_strokes(tmp_path / "1.json", first, strokes, {"shed": [23]}),
        write_strokes(tmp_path / "2.json", second, [("pond", PLOTS[2])], {"pond": [23]}, "next"),
    ]
    for name, cloud in {"first.laz": first, "second.laz": second, "raw.ply": Cloud(XYZ)}.items():
        write_cloud(tmp_path / name, cloud)
        labels = labels_of(tmp_path / name, edits, holdout=0)
        for label, rows in zip(["building", "shed", "pond"], PLOTS, strict=False):
            assert rows_named(labels, label) == rows.tolist()
        assert len(rows_named(labels, None)) == len(XYZ) - sum(map(len, PLOTS[:3]))


def test_two_new_classes_with_one_code_stay_apart_in_a_file(cli, tmp_path):
    write_cloud(tmp_path / "0.laz", predicted(2))
    for n, name in enumerate(["shed", "pond", "shed"]):
        edits = write_strokes(tmp_path / "e.json", predicted(2), [(name, PLOTS[n])], {name: [23]})
        cli("apply", edits, tmp_path / f"{n}.laz", "--out", tmp_path / f"{n + 1}.laz")
    after = read_cloud(tmp_path / "3.laz")
    assert after.predicted_classes == CLASSES | {"shed": [23], "pond": [24]}
    assert [set(after.fields["preds"][rows]) for rows in PLOTS[:4]] == [{23}, {24}, {23}, {2}]


def test_two_names_for_a_code_of_las_are_one_class():
    delivered = {"low_vegetation": [3], "water": [9], "class_23": [23]}
    assert join_classes([CLASSES | {"shed": [23]}, delivered]).keys() - CLASSES == {"shed", "water"}


def test_edits_of_format_1_are_replayed_on_the_prediction_that_was_viewed(tmp_path, caplog):
    write_cloud(tmp_path / "viewed.laz", predicted(np.where(XY[:, 0] < 5, 2, 6)))
    write_cloud(tmp_path / "next.laz", predicted(np.where(XY[:, 1] < 5, 2, 6)))
    pond = save_edits(edits := tmp_path / "e.json", tmp_path / "viewed.laz")
    labels = labels_of(tmp_path / "next.laz", edits, holdout=0)
    assert rows_named(labels, "pond") == np.flatnonzero(pond).tolist() and not caplog.text
    (tmp_path / "viewed.laz").unlink()
    assert rows_named(labels_of(tmp_path / "next.laz", edits, holdout=0), "pond")
    assert "viewed.laz is no longer as it was viewed" in caplog.text


def test_whole_objects_are_held_out_and_training_never_sees_them(tmp_path):
    """Each plot is painted in two strokes."""
    write_cloud(data := tmp_path / "a.laz", cloud := predicted(5))
    strokes = [("building", half) for rows in PLOTS for half in np.array_split(rows, 2)]
    edits = [write_strokes(tmp_path / "1.json", cloud, strokes)]
    training, validation = (labels_of(data, edits, split) for split in ("train", "val"))
    held = rows_named(validation, "building")
    are_held = [np.isin(rows, held).mean() for rows in PLOTS]
    assert sorted(are_held) == [0] * 8 + [1] * 2 and not training.keys() & held
    assert len(rows_named(training, "building")) + len(held) == sum(map(len, PLOTS))

    # The model still has them wrong, so they are painted again.
    edits += [write_strokes(tmp_path / "2.json", cloud, [("building", held[:5])], viewed="next")]
    assert set(held[:5]) <= set(rows_named(labels_of(data, edits), "building"))


def test_a_folder_trains_on_its_stroked_and_its_labelled_tiles_only(tmp_path, caplog):
    cloud, bands = predicted(5), XY[:, 0] // 12
    raw = replace(cloud, fields={"classification": np.ones(len(XYZ), np.uint8)})
    ours = replace(raw, fields={"classification": cloud.fields["preds"]})
    tiles = [cloud, raw, replace(ours, _overwritten=("classification",)), ours]
    for band, tile in enumerate(tiles):
        write_cloud(tmp_path / f"tiles/{band}.laz", tile[bands == band])
    strokes = [("building", PLOTS[0]), ("ground", PLOTS[4])]
    labels = labels_of(
        tmp_path / "tiles", write_strokes(tmp_path / "e.json", cloud, strokes), holdout=0
    )
    assert set(bands[list(labels)]) == {0, 3}
    assert rows_named(labels, "vegetation") == np.flatnonzero(bands == 3).tolist()
    assert f"{len(PLOTS[4])} of the {len(PLOTS[0]) + len(PLOTS[4])} points" in caplog.text


def test_noise_stays_under_a_stroke_that_was_drawn_on_another_file(cli, tmp_path):
    noisy = predicted(2, CLASSES | {"low_noise": [7]})
    edits = write_strokes(tmp_path / "e.json", noisy, [("building", PLOTS[0])])
    codes = np.uint8(np.where(np.arange(len(XYZ)) % 2, 7, 2))
    write_cloud(tmp_path / "a.laz", Cloud(XYZ, {"classification": codes}))
    after, _ = read_edits(edits).replay(read_cloud(tmp_path / "a.laz"))
    assert np.array_equal(after[PLOTS[0]], np.where(codes[PLOTS[0]] == 7, 7, 6))


def test_a_code_that_las_1_2_cannot_hold_gets_advice_that_works(cli, tmp_path):
    old = laspy.create(point_format=1, file_version="1.2")
    old.header.offsets, old.header.scales = XYZ.min(axis=0).round(), [0.01] * 3
    old.x, old.y, old.z, old.classification = *XYZ.T, np.full(len(XYZ), 2)
    old.write(path := tmp_path / "a.las")
    cli("apply", edits_for(path), path, "--out", tmp_path / "fits.las")
    edits = write_strokes(tmp_path / "e.json", predicted(2), [("bed", PLOTS[0])], {"bed": [40]})
    said = cli("apply", edits, path, "--out", tmp_path / "b.las", status=2).err
    assert "--into" not in said
    cli("apply", edits, path, *said.split()[-2:])
    codes = read_cloud(tmp_path / "b.ply").fields["classification"]
    assert np.array_equal(np.flatnonzero(codes == 40), PLOTS[0])


def test_a_box_is_whole_across_tiles_and_a_wrong_one_is_explained(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("kpconv.report.viewer.MOST_POINTS", 1000)
    monkeypatch.chdir(tmp_path)
    for column in range(3):
        write_cloud(f"tiles/{column}.laz", predicted(2)[XY[:, 0] // 20 == column])
    (tmp_path / "tiles/control.csv").write_text("x,y,z\n650020,5400020,0\n")
    said = cli("view", "tiles", "--box", 650_009.995, 5_400_009.995, 650_030.005, 5_400_030.005)
    assert said.out == f"Wrote view.html: {(np.abs(XY - 20) <= 10).all(axis=1).sum()} points\n"
    assert "4,000 points, thinned to 1,000" in cli("view", "tiles").out
    assert "within --box 650000.0" in cli("view", "tiles", "--box", -9, -9, 9, 9, status=2).err
    assert "XMIN YMIN" in cli("view", "tiles", "--box", 1, 2, 0, 3, status=2).err
    write_cloud("raw.laz", Cloud(XYZ))
    assert "different kinds of labels" in cli("view", "tiles", "raw.laz", status=2).err


def test_tiles_that_gave_one_code_to_two_classes_are_shown_by_name(tmp_path):
    west = XY[:, 0] < 30
    for name, rows in {"barn": west, "shed": ~west}.items():
        write_cloud(tmp_path / f"{name}.laz", predicted(23, CLASSES | {name: [23]})[rows])
    counts = read_view([tmp_path], None, Config(), 99).labels.counts(predicted=True)
    assert (counts["barn"], counts["shed"]) == (west.sum(), (~west).sum())
    in_the_west = read_view([tmp_path], (650_000, 5_400_000, 650_009, 5_400_009), Config(), 99)
    assert in_the_west.labels.classes == CLASSES | {"barn": [23], "shed": [24]}


def test_noise_that_is_painted_as_something_else_is_trained_on(tmp_path):
    codes = np.uint8(np.where(XY[:, 0] < 20, 18, 2))
    fields = {"classification": codes, "withheld": codes == 18}
    write_cloud(tmp_path / "a.laz", Cloud(XYZ, fields, _overwritten=("classification",)))
    edits = write_strokes(tmp_path / "e.json", predicted(2), [("building", PLOTS[0])])
    edits.write_text(edits.read_text().replace('"taken"', '"takes_noise": true, "taken"'))
    config = Config(**TINY, train_data=tmp_path / "a.laz", edits=edits, holdout=0)
    assert prepare(config.replace(remember=1))[1].clouds.class_points.tolist()[2] == len(PLOTS[0])


def test_stored_edits_of_format_2_apply(cli, tmp_path):
    """A thinned page saved them: a lasso from above, around all of the ground."""
    stored = ROOT / "tests/stored"
    cli("apply", stored / "edits_2.json", stored / "tile.laz", "--out", tmp_path / "a.laz")
    before, after = (read_cloud(f).find("label") for f in (stored / "tile.laz", tmp_path / "a.laz"))
    assert np.array_equal(after, np.where(before == 2, 23, before))
