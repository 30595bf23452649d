"""What a LAS file's codes, flags, times and waveforms mean is the same in every output."""

import struct

import laspy
import numpy as np
import pytest
from test_las_bytes import las_bytes, random_rows, record
from viewing import write_strokes

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.errors import DataError
from kpconv.io.additions import Additions
from kpconv.io.formats import write_with_additions
from kpconv.io.ownership import write_output
from kpconv.progress import warn_once

CODES = [12, 8, 2, 12, 1]


def save(path, point_format, **fields):
    las = laspy.create(point_format=point_format)
    las.x, las.y, las.z = np.arange(15.0).reshape(3, 5)
    for name, values in {"classification": CODES, **fields}.items():
        las[name] = values
    las.write(path)
    return path


def reclassified(source, codes, **options):
    out = source.with_name("out.laz")
    additions = Additions(
        lambda rows: {}, {}, "classification", lambda old, rows: np.uint8(codes)[rows], **options
    )
    write_with_additions(source, [], out, additions, write_output)
    return laspy.read(out)


@pytest.mark.parametrize("point_format", [1, 6, None])
def test_chosen_points_are_withheld_beside_those_that_were(tmp_path, point_format):
    before, chosen = np.uint8([1, 0, 0, 0, 1]), np.array([False, True, False, False, True])
    if point_format is None:
        write_cloud(source := tmp_path / "a.ply", Cloud(np.eye(5, 3), {"Withheld": before}))
    else:
        source = save(tmp_path / "a.las", point_format, withheld=before)
    out = reclassified(source, [2] * 5, withheld=chosen.__getitem__, as_las_1_4=True)
    assert list(out.withheld) == [1, 1, 0, 0, 1]
    assert not list(out.point_format.extra_dimensions)


@pytest.mark.parametrize(
    ("point_format", "overlap", "key_point"),
    [(1, [1, 0, 0, 1, 0], [0, 1, 0, 0, 0]), (6, [1, 0, 0, 0, 0], [0] * 5)],
)
def test_overlap_and_key_points_become_flags(tmp_path, point_format, overlap, key_point):
    out = reclassified(save(tmp_path / "a.las", point_format), [2, 2, 2, 12, 6], as_las_1_4=True)
    assert list(out.classification) == [2, 2, 2, 12, 6]
    assert (list(out.overlap), list(out.key_point)) == (overlap, key_point)


@pytest.mark.parametrize("is_standard", [False, True])
def test_a_new_file_keeps_the_kind_of_time_and_the_scan_angle(tmp_path, is_standard):
    las = laspy.read(save(tmp_path / "a.las", 1, scan_angle_rank=[-30, -1, 0, 9, 90]))
    las.header.global_encoding.gps_time_type = laspy.header.GpsTimeType(is_standard)
    las.write(tmp_path / "a.las")
    write_cloud(tmp_path / "b.las", read_cloud(tmp_path / "a.las")[:])
    out = laspy.read(tmp_path / "b.las")
    assert out.header.global_encoding.gps_time_type == is_standard
    np.testing.assert_allclose(out.scan_angle * 0.006, [-30, -1, 0, 9, 90], atol=0.003)
    assert (list(out.overlap), list(out.key_point)) == ([1, 0, 0, 1, 0], [0, 1, 0, 0, 0])


@pytest.mark.parametrize(("minor", "as_las_1_4"), [(3, False), (3, True), (4, False)])
def test_waveforms_inside_a_file_are_carried_over(tmp_path, minor, as_las_1_4):
    packets = record(b"LASF_Spec", 65535, b"the shapes of pulses", extended=True)
    other = [record(b"another", 1, b"record", extended=True)] * (minor == 4)
    content = bytearray(las_bytes(random_rows(5, 4), minor, 4, evlrs=[*other, packets]))
    struct.pack_into("<H", content, 6, 0b10)
    struct.pack_into("<Q", content, 227, len(content) - len(packets))
    (tmp_path / "a.las").write_bytes(content)
    reclassified(tmp_path / "a.las", [2] * 5, as_las_1_4=as_las_1_4)
    out = (tmp_path / "out.laz").read_bytes()
    assert out[6] & 0b10 and out[struct.unpack_from("<Q", out, 227)[0] :] == packets


def test_a_file_of_waveforms_is_copied_beside_the_output(tmp_path):
    content = bytearray(las_bytes(random_rows(5, 4), 3, 4))
    struct.pack_into("<H", content, 6, 0b100)
    (tmp_path / "a.las").write_bytes(content)
    (tmp_path / "a.wdp").write_bytes(b"the shapes of pulses")
    out = reclassified(tmp_path / "a.las", [2] * 5)
    assert out.header.global_encoding.waveform_data_packets_external
    assert (tmp_path / "out.wdp").read_bytes() == b"the shapes of pulses"


def test_a_newer_compression_is_not_called_damage(tmp_path):
    content = bytearray(las_bytes(random_rows(5, 6), laz=True))
    struct.pack_into("<H", content, content.index(b"laszip encoded") + 52 + 38, 4)
    (tmp_path / "a.laz").write_bytes(content)
    with pytest.raises(DataError, match="compressed with version 4 of LAZ"):
        read_cloud(tmp_path / "a.laz")


def test_apply_on_las_1_2_gives_advice_that_works(cli, tile, tmp_path):
    old = laspy.create(point_format=1, file_version="1.2")
    old.header.offsets, old.header.scales = tile.xyz.min(axis=0).round(), [0.01] * 3
    old.x, old.y, old.z = tile.xyz.T
    old.write(raw := tmp_path / "raw.las")
    cli("predict", "aerial", raw, "--out", viewed := tmp_path / "a.las")
    edits = write_strokes(tmp_path / "e.json", read_cloud(viewed), [("building", np.arange(9))])
    warn_once.cache_clear()
    said = cli("apply", edits, viewed, "--out", tmp_path / "b.las").err
    assert "predict with --into classification, and apply the edits to that file" in said
    cli("predict", "aerial", raw, "--out", viewed, "--into", "classification")
    cli("apply", edits, viewed, "--out", tmp_path / "c.las")
    assert (read_cloud(tmp_path / "c.las").fields["classification"][:9] == 6).all()
