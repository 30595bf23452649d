"""A LAS file comes back byte for byte, and its header is never believed over its data."""

import io
import struct

import laspy
import lazrs
import numpy as np
import pyproj
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kpconv import Cloud, Predictor, read_cloud, write_cloud
from kpconv.errors import DataError

FORMATS = {0: range(2), 1: range(2), 2: range(4), 3: range(6), 4: range(11)}  # by minor version
EXTRA_SIZES = {1: 1, 4: 2, 5: 4, 9: 4, 10: 8, 23: 6}  # by data type
FEET = (1024, 0, 1, 1, 3072, 0, 1, 32140, 3076, 0, 1, 9003)
OWN_PROJECTION = (1024, 0, 1, 1, 2048, 0, 1, 4269, 3072, 0, 1, 32767, 3074, 0, 1, 32767)
OWN_PROJECTION += (3075, 0, 1, 1, 3076, 0, 1, 9002, 3080, 34736, 1, 0, 3092, 34736, 1, 1)


def record(user, number, content, description=b"", extended=False):
    layout = "<H16sHQ32s" if extended else "<H16sHH32s"
    return struct.pack(layout, 0xAABB, user, number, len(content), description) + content


def geo_keys(keys):
    table = np.array([1, 1, 0, len(keys) // 4, *keys, 0, 0, 0, 0], "<u2")
    return record(b"LASF_Projection", 34735, table.tobytes())


def describe(name, data_type, options=0, no_data=b""):
    return struct.pack("<2xBB32s4x24s128x", data_type, options, name, no_data)


def random_rows(count, point_format, extra=0, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 256, (count, laspy.PointFormat(point_format).size + extra), np.uint8)
    rows[:, :12] = rng.integers(0, 2000, (count, 3), "<i4").view(np.uint8)
    rows[:, 14:16] = (0x11, 0) if point_format >= 6 else (9, 1)  # a lone return, with no flag
    return rows


def las_bytes(rows, minor=4, point_format=6, vlrs=(), evlrs=(), text=b"", gap=b"", laz=False):
    """Written from the specification, with no code of kpconv's."""
    (count, size), header_size = rows.shape, {3: 235, 4: 375}.get(minor, 227)
    layout = lazrs.LazVlr.new_for_compression(
        point_format, size - laspy.PointFormat(point_format).size
    )
    vlrs = [*vlrs, *[record(b"laszip encoded", 22204, layout.record_data())] * laz]
    start, stream = header_size + len(b"".join(vlrs) + gap), io.BytesIO()
    stream.write(bytes(header_size) + b"".join(vlrs) + gap)
    if laz:
        compressor = lazrs.LasZipCompressor(stream, layout)
        compressor.compress_many(rows.tobytes())
        compressor.done()
    else:
        stream.write(rows.tobytes())
    evlrs_start = stream.seek(0, io.SEEK_END) * bool(evlrs)
    stream.writelines(evlrs)
    xyz, legacy = rows[:, :12].view("<i4") / 100, count * (point_format < 6)
    header = struct.pack("<4sHH16sBB32s32sHH", b"LASF", 7, 1, text, 1, minor, text, text, 400, 0)
    header += struct.pack("<HIIBH", header_size, start, len(vlrs), point_format | laz << 7, size)
    header += struct.pack("<2I16x3d24x", legacy, legacy, *[0.01] * 3)
    header += np.c_[xyz.max(axis=0), xyz.min(axis=0)].tobytes()
    header += struct.pack("<8xQIQQ112x", evlrs_start, len(evlrs), count, count)
    stream.seek(0)
    stream.write(header[:header_size])
    return stream.getvalue()


TEXT = st.one_of(
    st.binary(max_size=16),
    st.builds(str.encode, st.just("Süd é"), st.sampled_from(["utf-8", "cp1252", "utf-16"])),
)
RECORDS = st.lists(st.tuples(TEXT, st.integers(5, 65535), st.binary(max_size=99), TEXT), max_size=3)


@pytest.fixture(scope="module")
def predictor():
    return Predictor("asprs")


@given(st.data(), st.sampled_from(list(FORMATS)), RECORDS, RECORDS, TEXT, TEXT, st.booleans())
def test_predict_returns_every_byte_that_it_does_not_own(
    predictor, tmp_path, data, minor, vlrs, evlrs, text, gap, laz
):
    point_format = data.draw(st.sampled_from(FORMATS[minor]))
    types = data.draw(st.lists(st.sampled_from(list(EXTRA_SIZES)), max_size=3))
    extra = sum(map(EXTRA_SIZES.get, types)) + data.draw(st.integers(0, 3))  # some undescribed
    described = b"".join(describe(text, data_type) for data_type in types)
    rows = random_rows(data.draw(st.integers(1, 300)), point_format, extra)
    vlrs = [geo_keys(FEET), *(record(*fields) for fields in vlrs)]
    evlrs = [record(*fields, extended=True) for fields in evlrs if minor == 4]
    own = [record(b"LASF_Spec", 4, described)] * bool(types)
    before = las_bytes(rows, minor, point_format, vlrs + own, evlrs, text, gap, laz)
    source, out = (tmp_path / f"{name}.{'laz' if laz else 'las'}" for name in ("in", "out"))
    source.write_bytes(before)
    out.unlink(missing_ok=True)

    predictor.predict_file(source, out)

    after = out.read_bytes()
    header_size, start, _, _, size = struct.unpack_from("<HIIBH", after, 94)
    for first, end in ((0, 96), (104, 105), (107, 235), (243, 375)):  # all but sizes and places
        assert after[:header_size][first:end] == before[:header_size][first:end]
    assert after[header_size:].startswith(b"".join(vlrs)) and after[:start].endswith(gap)
    assert after.endswith(b"".join(evlrs)) and described in after[:start]
    points = bytearray(after[start : start + len(rows) * size].ljust(len(rows) * size))
    if laz:
        (stream := io.BytesIO(after)).seek(start)
        lazrs.LasZipDecompressor(
            stream, after[after.rindex(b"laszip encoded") + 52 :]
        ).decompress_many(points)
    np.testing.assert_array_equal(np.reshape(points, (-1, size))[:, :-2], rows)


def with_count(content, count, legacy=None):
    content = bytearray(content)
    struct.pack_into("<I", content, 107, count if legacy is None else legacy)
    if content[25] == 4:
        struct.pack_into("<Q", content, 247, count)
    return content


@pytest.mark.parametrize("count", [0, 1, 30_000, 50_000, 50_100])
@pytest.mark.parametrize(("minor", "point_format"), [(2, 1), (4, 6)])
@pytest.mark.parametrize("laz", [False, True])
def test_a_low_count_loses_no_point(tmp_path, caplog, count, minor, point_format, laz):
    whole = las_bytes(random_rows(50_200, point_format), minor, point_format, laz=laz)
    (tmp_path / "a.las").write_bytes(with_count(whole, count))
    if laz and point_format < 6:  # Its chunks have no counts.
        with pytest.raises(DataError, match="holds more points than"):
            read_cloud(tmp_path / "a.las")
    else:
        assert len(read_cloud(tmp_path / "a.las")) == 50_200
        assert "all 50,200 are read" in caplog.text


def test_the_legacy_count_serves_and_padding_is_no_points(tmp_path, caplog):
    whole = las_bytes(random_rows(40, 1), 4, 1)
    for content in (with_count(whole, 0, legacy=40), whole + bytes(512)):
        (tmp_path / "a.las").write_bytes(content)
        assert len(read_cloud(tmp_path / "a.las")) == 40
    assert not caplog.text
    (tmp_path / "a.las").write_bytes(whole + b"an index of another program's. " * 9)
    assert len(read_cloud(tmp_path / "a.las")) == 40 and "are no points" in caplog.text


def test_odd_extra_bytes_are_read_with_a_warning_and_no_data_is_missing(tmp_path, caplog):
    rows = random_rows(5, 6, 2)
    rows[:, -2:] = np.c_[[1, 2, 255, 4, 5], [6, 7, 8, 9, 255]]
    fields = [describe(b"a", 1, 1, struct.pack("<Q", 255)), describe(b"a", 1), describe(b"b", 10)]
    (tmp_path / "a.las").write_bytes(
        las_bytes(rows, vlrs=[record(b"LASF_Spec", 4, b"".join(fields))])
    )
    cloud = read_cloud(tmp_path / "a.las")
    np.testing.assert_array_equal(cloud.fields["a"], [1, 2, np.nan, 4, 5])
    assert cloud.fields["a_"].tolist() == [6, 7, 8, 9, 255]
    assert "two fields named 'a'" in caplog.text and "do not hold" in caplog.text


@pytest.mark.parametrize(
    ("vlrs", "unit"),
    [
        ([geo_keys(FEET)], 1200 / 3937),
        (
            [
                geo_keys(OWN_PROJECTION),
                record(b"LASF_Projection", 34736, struct.pack("<2d", -99, 1)),
            ],
            0.3048,
        ),
        ([record(b"liblas", 2112, pyproj.CRS(2263).to_wkt().encode())], 1200 / 3937),
        ([record(b"LASF_Projection", 4224, pyproj.CRS(2263).to_wkt().encode())], 1200 / 3937),
    ],
)
def test_a_unit_is_found_wherever_it_is_stated_and_survives_a_new_file(tmp_path, vlrs, unit):
    (tmp_path / "a.las").write_bytes(las_bytes(random_rows(9, 1), 2, 1, vlrs))
    write_cloud(tmp_path / "b.las", first := read_cloud(tmp_path / "a.las"))
    for cloud in (first, read_cloud(tmp_path / "b.las")):
        assert cloud.units == pytest.approx((unit,) * 3, rel=1e-9)
        assert pyproj.CRS(cloud.crs).is_projected
        assert pyproj.CRS(cloud.crs).axis_info[0].unit_conversion_factor == pytest.approx(unit)


def test_a_new_file_follows_the_specification(tmp_path):
    colors = dict.fromkeys(["red", "green", "blue"], np.uint8([0, 255]))
    write_cloud(tmp_path / "a.las", Cloud(np.eye(3)[:2], colors, crs="EPSG:32631"))
    las = laspy.read(tmp_path / "a.las")
    assert list(las.red) == [0, 255 * 256] and las.header.global_encoding.wkt
    assert las.header.vlrs[0].string.startswith("PROJCS[")
    assert las.header.number_of_points_by_return[0] == 2 and list(las.header.maxs) == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("awkward/padded_keys.laz", "awkward/feet_by_unit_key.laz", "awkward/web_mercator.laz"),
        *("formats/autzen_trim.laz", "formats/simple.copc.laz", "formats/1_4_w_evlr.laz"),
        "formats/file_with_both_wkt_and_geotiff_vlrs.las",
    ],
)
def test_pdal_reads_the_same_crs_from_the_output(predictor, tool, real_data, tmp_path, name):
    predictor.predict_file(real_data / "data" / name, tmp_path / "out.laz")
    before, after = (
        tool("pdal", "info", "--metadata", path)["metadata"]["srs"]["compoundwkt"]
        for path in (real_data / "data" / name, tmp_path / "out.laz")
    )
    assert after == before != ""
