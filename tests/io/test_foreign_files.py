"""Files as other programs write them get the labels of clean ones, or a message with the cause."""

from dataclasses import replace

import numpy as np
import pytest

from kpconv import (
    Cloud,
    Predictor,
    read_cloud,
    write_cloud,
)
from kpconv.model.loading import load_checkpoint


@pytest.fixture
def label(cli, tmp_path):
    def run(path, *options, status=0):
        out = tmp_path / f"labelled_{path.name}"
        said = cli("predict", "asprs", path, "--out", out, *options, status=status)
        return None if status else read_cloud(out), said.err

    return run


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("count_zero.las", [], "all 18,977 are read"),
        ("count_half.las", [], "all 18,977 are read"),
        ("evlr_offset_zero.laz", [], "gives no place"),
        ("field_twice.laz", [], "two fields named"),
        ("no_last_returns.laz", [], "set aside"),
        ("geocentric.laz", [], "geocentric"),
        ("padded_keys.laz", [], "use_eb_vlr"),
        ("false_degrees.laz", ["--set", "unit=metre"], ""),
        ("degrees_no_crs.laz", ["--set", "unit=degree"], ""),
        ("y_up.laz", ["--set", "up=y"], ""),
        *((f"{name}.laz", [], "") for name in ("feet_by_unit_key", "feet_in_record_4224")),
        *((f"{name}.laz", [], "") for name in ("web_mercator", "class_names", "umlaut")),
    ],
)
def test_an_awkward_file_gets_the_labels_of_the_clean_one(label, real_data, name, options, warning):
    clean, _ = label(real_data / "data/awkward/clean.laz")
    out, said = label(real_data / "data/awkward" / name, *options)
    assert (out.fields["preds"] == clean.fields["preds"]).mean() > 0.95
    assert warning in said and "vertical" not in said


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("false_degrees.laz", 2, "--set unit=metre"),
        ("degrees_no_crs.laz", 2, "--set unit=degree"),
        ("y_up.laz", 2, "--set up=y"),
    ],
)
def test_a_doubtful_frame_gets_its_remedy(label, real_data, name, status, message):
    assert message in label(real_data / "data/awkward" / name, status=status)[1]


def test_a_models_own_unit_is_only_a_fallback(trained, tile, tmp_path):
    stored = load_checkpoint(trained)
    replace(stored, config=stored.config.replace(unit="foot", force_unit="foot")).save(
        tmp_path / "m"
    )
    in_feet, expected = Predictor(tmp_path / "m"), Predictor(trained).predict(tile).labels
    assert (in_feet.predict(tile).labels == expected).all()
    bare = replace(tile, xyz=tile.xyz / 0.3048, crs=None)
    assert (in_feet.predict(bare).labels == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("text", "names", "unit"),
    [
        (
            "Point,X,Y,Z\n#1,1.5,2,3\n7,4,5,6\nCP900,7,8,9\n#8,1,1,1\n",
            ["#1", "7", "CP900", "#8"],
            None,
        ),
        (
            'id,x,y,z\n,ft,ft,ft\n"two\nlines",1,2,3\n#4.5,1,2,3\n5",1,2,3\n',
            ["two\nlines", '5"'],
            0.3048,
        ),
        ("id;Easting (ft);Northing (ft);Elevation (ft)\na;1;2;3\n", ["a"], 0.3048),
    ],
)
def test_names_and_units_in_a_table_are_read_and_kept(label, tmp_path, text, names, unit):
    (tmp_path / "a.csv").write_text(text)
    for cloud in (read_cloud(tmp_path / "a.csv"), label(tmp_path / "a.csv")[0]):
        assert next(iter(cloud.fields.values())).tolist() == names
        assert cloud.units == (unit and (unit,) * 3)


def test_points_at_nan_are_kept_and_left_unlabelled(label, tile, tmp_path):
    xyz = tile.xyz - tile.xyz[0]
    write_cloud(tmp_path / "a.ply", Cloud(np.vstack([np.full((5, 3), np.nan), xyz])))
    fields = label(tmp_path / "a.ply")[0].fields
    assert not fields["preds"][:5].any() and not fields["confidence"][:5].any()
    np.testing.assert_array_equal(
        fields["preds"][5:], Predictor("asprs").predict(Cloud(xyz)).labels
    )


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_a_field_that_kpconv_wrote_is_never_truth(cli, label, tile, tmp_path, suffix):
    write_cloud(tmp_path / f"a{suffix}", tile)
    label(tmp_path / f"a{suffix}", "--into", "classification")
    out = tmp_path / f"labelled_a{suffix}"
    assert "mIoU" not in cli("view", out, "--out", tmp_path / "a.html").out
    assert "kpconv wrote" in cli("test", "asprs", out, status=2).err
    assert (
        cli("test", "asprs", out, "--set", "label_field=classification", "--json").json["miou"] == 1
    )


def test_an_earlier_field_of_ours_is_replaced_by_into(cli, label, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", tile)
    first, _ = label(tmp_path / "a.laz", "--into", "mine")
    second, _ = label(tmp_path / "labelled_a.laz", "--into", "mine")
    assert list(second.fields) == list(first.fields)


def test_unclassified_points_are_not_scored_as_other(cli, label, tile, tmp_path):
    tile.fields["classification"][tile.fields["classification"] != 2] = 1
    write_cloud(tmp_path / "a.laz", tile)
    label(tmp_path / "a.laz")
    said = cli("view", tmp_path / "labelled_a.laz", "--out", tmp_path / "a.html")
    assert float(said.out.split()[-1]) > 0.9
    assert cli("test", "asprs", tmp_path / "a.laz", "--json").json["miou"] > 0.9


def test_names_in_other_alphabets_survive(cli, tile, tmp_path):
    write_cloud(tmp_path / "a.ply", Cloud(tile.xyz, {"высота": tile.fields["classification"]}))
    assert list(read_cloud(tmp_path / "a.ply").fields) == ["высота"]
    options = ["--label-field", "высота", "--class", "地面=2", "--class", "建筑=6"]
    said = cli("view", tmp_path / "a.ply", "--out", tmp_path / "a.png", *options)
    assert said.err.count("Warning") == said.err.count("lacks some letters") == 1
