"""What a surveyor hands on: their own file, with nothing lost."""

import dataclasses
import shutil

import laspy
import numpy as np
import plyfile
import pyproj
import pytest
from helpers import TINY

from kpconv import Config, Predictor, read_cloud, write_cloud
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network

US_FOOT = 1200 / 3937


@pytest.fixture(scope="module")
def blind_model(tmp_path_factory):
    """Untrained and coarse: it needs no field, and one of its codes needs six bits."""
    config = Config(
        **TINY | {"cell_size": 30, "crop_radius": 50_000, "classes": {"a b": 2, "a-b": 40}}
    )
    path = tmp_path_factory.mktemp("model") / "blind.tar"
    Checkpoint(config, build_network(config).state_dict()).save(path)
    return path


@pytest.fixture
def predict(cli, trained, tmp_path):
    def run(cloud, *options, suffix=".laz"):
        write_cloud(tmp_path / f"in{suffix}", cloud)
        said = cli(
            "predict",
            trained,
            tmp_path / f"in{suffix}",
            "--out",
            tmp_path / f"out{suffix}",
            *options,
        )
        return read_cloud(tmp_path / f"out{suffix}"), said

    return run


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv", ".xyz"])
def test_the_users_field_is_kept_and_our_earlier_ones_are_replaced(
    cli, trained, predict, tile, tmp_path, suffix
):
    own = np.arange(len(tile), dtype=np.uint16)
    first, said = predict(
        dataclasses.replace(tile, fields=tile.fields | {"Confidence": own}), suffix=suffix
    )
    assert "ours is 'kp_confidence'" in said.err
    assert list(first.fields)[-3:] == ["Confidence", "preds", "kp_confidence"]
    np.testing.assert_array_equal(first.fields["Confidence"], own)
    np.testing.assert_array_equal(first.fields["preds"], Predictor(trained).predict(tile).labels)

    cli("predict", trained, tmp_path / f"out{suffix}", "--out", tmp_path / f"again{suffix}")
    assert (tmp_path / f"again{suffix}").read_bytes() == (tmp_path / f"out{suffix}").read_bytes()


def test_text_keeps_every_digit_and_a_mesh_its_faces(cli, blind_model, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Plot 3\nid;x;y;z;t\nÉ1;1,50;2;3;1700000000123456789\n", "utf-8"
    )
    cli("predict", blind_model, tmp_path / "a.csv", "--out", tmp_path / "b.csv")
    title, header, row = (tmp_path / "b.csv").read_text("utf-8").splitlines()
    assert (title, header) == ("Plot 3", "id;x;y;z;t;preds;confidence")
    assert row.startswith("É1;1,50;2;3;1700000000123456789;")
    assert "." not in row

    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\ncomment mine\nelement vertex 3\n{properties}element face 1\n"
    (tmp_path / "a.ply").write_text(
        f"{header}property list uchar int v\nend_header\n0 0 0\n1 0 0\n0 1 0\n3 2 1 0\n"
    )
    cli("predict", blind_model, tmp_path / "a.ply", "--out", tmp_path / "b.ply")
    mesh = plyfile.PlyData.read(tmp_path / "b.ply")
    assert (mesh["face"]["v"][0].tolist(), mesh.comments[0]) == ([2, 1, 0], "mine")


@pytest.mark.parametrize(
    ("crs", "units", "options"),
    [
        ("EPSG:2263", [US_FOOT] * 3, []),
        ("EPSG:32631+6360", [1, 1, US_FOOT], []),
        (None, [0.3048] * 3, ["--set", "unit=foot"]),
    ],
)
def test_feet_give_the_labels_of_metres(predict, tile, crs, units, options):
    tile.xyz[:] += 1e-4  # off the cells' edges, where the file's rounding would decide
    in_feet = dataclasses.replace(tile, xyz=tile.xyz / units, crs=crs and pyproj.CRS(crs).to_wkt())
    out, _ = predict(in_feet, *options)
    np.testing.assert_allclose(out.xyz, in_feet.xyz, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        out.fields["confidence"], predict(tile)[0].fields["confidence"], atol=1e-3
    )


def test_degrees_are_refused(cli, trained, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", dataclasses.replace(tile, xyz=tile.xyz / 1e5, crs="EPSG:4326"))
    assert (
        "degrees"
        in cli("predict", trained, tmp_path / "a.laz", "--out", tmp_path / "b.laz", status=2).err
    )


def test_noise_and_withheld_points_are_kept_but_change_nothing(
    cli, trained, predict, tile, tmp_path
):
    clean, _ = predict(tile)
    scores = cli("test", trained, tmp_path / "in.laz", "--json").json
    noisy = clean[np.r_[0:300, 0 : len(tile)]]
    noisy.xyz[:300, 2] -= 400
    noisy.fields["classification"][:200] = [7, 18] * 100
    noisy.fields["withheld"][200:300] = 1

    out, _ = predict(noisy, "--into", "classification")

    np.testing.assert_allclose(
        out.fields["confidence"][300:], clean.fields["confidence"], atol=1e-3
    )
    assert not out.fields["confidence"][:300].any()
    np.testing.assert_array_equal(
        out.fields["classification"][:300], noisy.fields["classification"][:300]
    )
    assert (
        cli("test", trained, tmp_path / "in.laz", "--json").json["confusion"] == scores["confusion"]
    )


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
@pytest.mark.parametrize(
    ("options", "kept"), [([], [9, 17]), (["--keep", "6"], [6]), (["--keep", "none"], [])]
)
def test_into_leaves_alone_what_the_model_does_not_cover(predict, tile, suffix, options, kept):
    old = tile.fields["classification"]
    old[:] = np.resize([0, 1, 6, 9, 17], len(tile))
    out, said = predict(tile, "--into", "classification", *options, suffix=suffix)
    expected = np.where(np.isin(old, kept), old, out.fields["preds"])
    np.testing.assert_array_equal(out.fields["classification"], expected)
    header, *rows = (line.replace(",", "").split() for line in said.out.splitlines()[:6])
    assert int(rows[0][header.index("2") - 2]) == np.count_nonzero((old == 0) & (expected == 2))


def test_extra_chooses_the_added_fields(predict, tile):
    bare, _ = predict(tile, "--into", "classification", "--extra", "none")
    full, _ = predict(tile, "--into", "guess", "--extra", "probabilities")
    added = [name for name in full.fields if name not in bare.fields]
    assert added == ["guess", "prob_ground", "prob_vegetation", "prob_building", "prob_car"]
    np.testing.assert_array_equal(full.fields["guess"], bare.fields["classification"])
    np.testing.assert_allclose(sum(full.fields[name] for name in added[1:]), 1, atol=1e-5)


def test_an_old_point_format_refuses_a_large_code_and_keeps_its_flags(
    cli, blind_model, trained, tmp_path
):
    las = laspy.create(point_format=1, file_version="1.2")
    las.xyz, las.synthetic = np.eye(3), np.array([1, 0, 1])
    las.write(tmp_path / "old.las")
    arguments = [tmp_path / "old.las", "--out", tmp_path / "new.las", "--into", "classification"]
    assert "holds 0 to 31" in cli("predict", blind_model, *arguments, status=2).err
    cli("predict", trained, *arguments)
    out = laspy.read(tmp_path / "new.las")
    assert (list(out.synthetic), list(out.classification)) == ([1, 0, 1], list(out.preds))


def test_a_format_that_is_only_read_comes_back_as_ply(cli, blind_model, tmp_path):
    (tmp_path / "in").mkdir()
    np.arange(8, dtype="<f4").tofile(tmp_path / "in/scan.bin")
    cli(
        "predict",
        blind_model,
        tmp_path / "in",
        "--out",
        tmp_path / "out",
        "--extra",
        "probabilities",
    )
    out = read_cloud(tmp_path / "out/scan.ply")
    assert (list(out.fields), out.fields["remission"].tolist()) == (
        ["remission", "prob_2", "prob_40"],
        [3, 7],
    )


def test_a_model_is_not_changed_after_training(cli, trained):
    assert "cannot change now" in cli("test", trained, "--set", "cell_size=1", status=2).err


def foreign_records(header):
    own = [("LASF_Spec", 4), ("laszip encoded", 22204), ("kpconv", 1)]
    return [
        [
            (r.user_id, r.record_id, r.record_data_bytes())
            for r in records or []
            if (r.user_id, r.record_id) not in own and r.user_id != "copc"
        ]
        for records in (header.vlrs, header.evlrs)
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("1_4_w_evlr.laz", "autzen_trim.laz", "extrabytes.las", "several_extra_bytes.laz"),
        *("file_with_both_wkt_and_geotiff_vlrs.las", "simple.copc.laz", "simple.las"),
        *("simple1_1.las", "simple1_3.las"),
    ],
)
def test_each_sample_las_comes_back_intact(cli, real_data, blind_model, tmp_path, name):
    source, out = tmp_path / name, tmp_path / "out.laz"
    shutil.copyfile(real_data / "data/formats" / name, source)
    cli("predict", blind_model, source, "--out", out)

    before, after = laspy.read(source), laspy.read(out)
    size, count = before.point_format.size, len(before)
    records = [las.points.array.view(np.uint8).reshape(count, -1) for las in (before, after)]
    np.testing.assert_array_equal(records[1][:, :size], records[0])
    assert foreign_records(after.header) == foreign_records(before.header)
    assert (after.header.version, after.point_format.id) == (
        before.header.version,
        before.point_format.id,
    )
    assert not after.header.vlrs.get_by_id("copc")
    waveforms = [
        file.read_bytes()[start:]
        if (start := las.header.start_of_waveform_data_packet_record)
        else b""
        for file, las in ((source, before), (out, after))
    ]
    assert waveforms[1] == waveforms[0] and bool(waveforms[0]) == (name == "simple1_3.las")
    old, new = read_cloud(source), read_cloud(out)
    np.testing.assert_array_equal(new.xyz, old.xyz)
    assert list(new.fields) == [*old.fields, *new.predicted_fields]
    assert list(after.point_format.extra_dimension_names)[-2:] == list(new.predicted_fields)
