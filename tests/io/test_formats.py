"""Reading and writing, clean and damaged."""

import logging
import struct

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.errors import DataError
from kpconv.io.finding import find_clouds

BINARY = [".las", ".laz", ".ply"]
TEXT = [".csv", ".xyz", ".txt", ".pts"]


def random_cloud(seed, count):
    rng = np.random.default_rng(seed)
    xyz = (rng.uniform(0, 900, (count, 3)) + np.array([650_000, 5_400_000, -20])).round(3)
    fields = {
        "classification": rng.integers(0, 256, count).astype(np.uint8),
        "gps_time": rng.uniform(3e8, 4e8, count),
        "tree_id": rng.integers(-(2**31) + 1, 2**31, count),
    }
    return Cloud(xyz, fields)


def assert_same(cloud, expected):
    np.testing.assert_allclose(cloud.xyz, expected.xyz, rtol=0, atol=1e-6)
    for name, values in expected.fields.items():
        np.testing.assert_array_equal(cloud.find(name), values)


def save_any(path, cloud):
    columns = dict(zip("xyz", cloud.xyz.T, strict=True)) | cloud.fields
    if path.suffix == ".npz":
        np.savez_compressed(path, points=cloud.xyz, **cloud.fields)
    elif path.suffix == ".npy":
        np.save(path, np.rec.fromarrays(list(columns.values()), names=list(columns)))
    elif path.suffix == ".pcd":
        types = [values.dtype.type for values in columns.values()]
        pypcd4.PointCloud.from_points(list(columns.values()), list(columns), types).save(
            path, pypcd4.Encoding.BINARY
        )
    else:
        write_cloud(path, cloud)


@pytest.mark.parametrize("suffix", [*BINARY, *TEXT, ".npy", ".npz", ".pcd"])
@given(seed=st.integers(0, 999), count=st.sampled_from([0, 1, 2, 57]))
def test_a_cloud_survives_a_round_trip(tmp_path, suffix, seed, count):
    path, cloud = tmp_path / f"relevé 1{suffix}", random_cloud(seed, count)
    save_any(path, cloud)
    assert_same(read_cloud(path), cloud)


@pytest.mark.parametrize("suffix", [*BINARY, ".pts", ".npy", ".npz", ".pcd"])
@given(share=st.floats(0, 0.95))
def test_a_file_cut_short_is_refused(tmp_path, suffix, share):
    path = tmp_path / f"cut{suffix}"
    save_any(path, random_cloud(0, 300))
    content = path.read_bytes()
    # A bare header is a whole file with no points; the count comes after it.
    path.write_bytes(content[: max(int(share * len(content)), 45 * (suffix == ".pts"))])
    with pytest.raises(DataError, match=r"cut\.\w+"):
        read_cloud(path)


@pytest.mark.parametrize("suffix", [*BINARY, ".pcd", ".npy"])
def test_a_header_that_promises_billions_is_refused(tmp_path, suffix):
    path = tmp_path / f"liar{suffix}"
    save_any(path, random_cloud(0, 300))
    content = bytearray(path.read_bytes())
    if suffix in (".las", ".laz"):
        struct.pack_into("<Q", content, 247, 10**12)
    else:
        content = content.replace(b"300", b"300000000000", 1 + (suffix == ".pcd"))
    path.write_bytes(content)
    with pytest.raises(DataError, match="cut short"):
        read_cloud(path)


@pytest.mark.parametrize("suffix", [*BINARY, ".csv", ".npy", ".npz", ".pcd"])
def test_flipped_bytes_give_a_cloud_or_a_message_and_never_a_crash(tmp_path, suffix):
    path, rng, refused = tmp_path / f"damaged{suffix}", np.random.default_rng(0), 0
    save_any(path, random_cloud(0, 20))
    content = np.fromfile(path, np.uint8)
    for _ in range(150):
        damaged = content.copy()
        damaged[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        damaged.tofile(path)
        try:
            read_cloud(path)
        except DataError as error:
            refused += path.name in str(error)
    assert refused > 0


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z,label\n1.5,2,3,4\n5,6,7.25,8\n",
        "\ufeffX;Y;Z;Class\r\n1,5;2;3;4\r\n\r\n;;;\r\n5;6;7,25;8\r\n",
        "//X,Y,Z,scalar_Classification\n2\n1.5 2 3 4.000000\n5 6 7.25 8.000000",
        "Statistics of 12 May 2020, plot 3\n"
        "Easting\tNorthing\tElevation (m)\tLabels\n1.5\t2\t3\t4\n5\t6\t7.25\t8\n",
        '"label","note","z","y","x"\n"4","oak, old","3","2","1,5"\n"8","elm","7,25","6","5"\n',
        "# x y z class\n  1,5   2 3 4\n# a remark\n  5 6 7,25 8\n",
        "sep=;\nx;y;z;label;\n1.5;2;3;4;\n5;6;7.25;8;\n",
        "x, y, z, label\r1.5e0, 2, 3, 4\r+5, 6, 7.25, 8\r",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "A.CSV").write_bytes(
        text.encode(encoding) if encoding == "utf-8" else text.lstrip("\ufeff").encode(encoding)
    )
    assert_same(
        read_cloud(tmp_path / "A.CSV"), Cloud([[1.5, 2, 3], [5, 6, 7.25]], {"label": [4, 8]})
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1,2,3\n4,5\n", "line 3: there are 2 values, not 3"),
        ("x,y,z\n1,2,3\n4,5,six\n7,8,9", "line 3: 'six' is not a number"),
        ("x,y,z\n1,2,?\n4,5,6\n7,8,9", "line 2: '.' is not a number"),
        ("x,y,z\n1,2,3\n#N/A,5,6\n7,8,9", "line 3: '#N/A' is not a number"),
        ("x,y,z\n#DIV/0!,2,3\n4,5,6\n7,8,9", "line 2: '#DIV/0!' is not a number"),
        ("x;y;z\n1\u202f234,5;2;3\n", "x must hold plain numbers"),
        ("x;y;z\n1.234;2,5;3\n", "may group thousands"),
        (
            "id,x,y,z\n" + "7,500.5,20,3\n" * 4 + "Total,2002,80,12\n",
            "line 6: this row holds the sums",
        ),
        ("x;y;z\n1.234,5;2,5;3\n", "line 2: '1.234,5'"),
        ("x,y,z,z\n1,2,3,4\n", "two columns named 'z'"),
        ("1,10.5,20,3\n2,11.5,20,3\n3,12.5,21,3\n", "number the points.*--set columns="),
        ("north,up,across,class\n1,2,3,4\n", "does not name x, y and z.*--set columns="),
        ("Some notes\nabout the survey", "holds no points"),
    ],
)
def test_doubtful_text_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_cloud(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", [".xyz", ".npy"])
def test_unnamed_columns_are_named_by_a_setting(cli, tmp_path, caplog, suffix):
    path, table = tmp_path / f"bare{suffix}", np.array([[1.5, 2, 3, 9], [4, 5, 6, 8]])
    (np.save if suffix == ".npy" else np.savetxt)(path, table)
    with caplog.at_level(logging.WARNING):
        assert_same(read_cloud(path), Cloud(table[:, :3], {"column_4": table[:, 3]}))
    assert "--set columns=" in caplog.text
    assert_same(
        read_cloud(path, ["label", "x", "y", "z"]), Cloud(table[:, 1:], {"label": table[:, 0]})
    )
    assert "--set columns=" in cli("train", path, status=2).err


def test_pts_columns_and_scan_counts_are_known(tmp_path):
    (tmp_path / "a.pts").write_text("1\n1 2 3 -900 10 20 30\n1\n4 5 6 50 11 21 31\n")
    expected = Cloud([[1, 2, 3], [4, 5, 6]], {"intensity": [-900, 50], "blue": [30, 31]})
    assert_same(read_cloud(tmp_path / "a.pts"), expected)


@pytest.mark.parametrize(("text", "order"), [(True, "="), (False, "<"), (False, ">")])
def test_an_untidy_ply_is_read(tmp_path, text, order):
    vertices = np.array(
        [(1, 2, 3, 6)] * 3, [(name, "f4") for name in ("X", "Y", "Z", "scalar_Label")]
    )
    faces = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = [
        plyfile.PlyElement.describe(*pair) for pair in [(vertices, "vertex"), (faces, "face")]
    ]
    path = tmp_path / "mesh.PLY"
    plyfile.PlyData(elements, text, order).write(path)
    path.write_bytes(
        path.read_bytes().replace(b"ply\n", "\ufeffply \r\ncomment relevé\n".encode(), 1)
    )
    assert_same(read_cloud(path), Cloud([[1, 2, 3]] * 3, {"label": [6] * 3}))


def test_a_code_too_large_for_las_never_wraps(tmp_path, caplog):
    write_cloud(tmp_path / "a.las", Cloud(np.zeros((1, 3)), {"classification": [300]}))
    assert laspy.read(tmp_path / "a.las")["classification_"].tolist() == [300]
    assert "do not fit" in caplog.text


def test_pickles_are_not_opened(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(DataError, match="Python objects"):
        read_cloud(tmp_path / "a.npy")


def test_a_folders_clutter_is_skipped(tmp_path):
    for name in ("a.LAZ", "deep/b.xyz"):
        write_cloud(tmp_path / name, random_cloud(0, 3))
    for name in (".DS_Store", "._a.laz", "Thumbs.db", "README.md", "notes.txt"):
        (tmp_path / name).write_text("Flown in 2020 at 900 m with 2 scanners.")
    (tmp_path / "ReadMe.txt").write_text("Codes\n1 2 6\n")
    assert find_clouds([tmp_path, tmp_path / "a.LAZ"]) == [
        tmp_path / "a.LAZ",
        tmp_path / "deep/b.xyz",
    ]


def test_every_sample_file_is_read(real_data):
    folder = real_data / "data/formats"
    clouds = {file.name: read_cloud(file) for file in folder.iterdir()}
    assert len(clouds) == 19
    assert all(len(cloud) and np.isfinite(cloud.xyz).all() for cloud in clouds.values())
    for name in ("binary.pcd", "binary_compressed.pcd"):
        assert_same(clouds[name], clouds["ascii.pcd"])
    assert list(clouds["ascii.pcd"].fields) == ["red", "green", "blue"]
    for name in ("platonic_shelf_ascii.ply", "platonic_shelf_big_endian.ply"):
        assert_same(clouds[name], clouds["platonic_shelf.ply"])
    assert clouds["autzen_trim.laz"].units == (0.3048,) * 3
    assert clouds["simple.copc.laz"].units == pytest.approx((1, 1, 1200 / 3937))
    assert list(clouds["several_extra_bytes.laz"].fields)[-2:] == ["Deviation", "confidence"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "latin-1"]
)
def test_a_columns_name_survives_any_usual_encoding(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("x,y,z,qualité\n1,2,3,4\n", encoding)
    assert read_cloud(tmp_path / "a.csv").fields["qualité"].tolist() == [4]


def test_a_column_never_takes_the_name_of_another_field(tmp_path):
    cloud = Cloud(np.zeros((2, 3)), {"a": np.ones((2, 2)), "a_0": np.zeros(2)})
    with pytest.raises(DataError, match="'a_0', which is the name of another field"):
        write_cloud(tmp_path / "a.ply", cloud)
