"""What a LAS file's codes, flags, times and waveforms mean is the same in every output."""

import laspy
import numpy as np
import pytest

from kpconv import Cloud, write_cloud
from kpconv.io.additions import Additions
from kpconv.io.formats import write_with_additions
from kpconv.io.ownership import write_output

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
