"""Files find their neighbours, whatever their headers say."""

from dataclasses import replace

import numpy as np
import pyproj
import pytest

from kpconv import (
    Config,
    write_cloud,
)
from kpconv.data.source import Footprint, Source, sources_of_files
from kpconv.inference.mosaics import shard_of, with_footprints


def neighbours(folder):
    sources = sources_of_files(sorted(folder.iterdir()), [])
    return [len(source.files) - 1 for source in with_footprints(sources, Config(), 150)]


@pytest.mark.parametrize("fault", ["zero box", "parent's box", "stray", "buffer", "other crs"])
def test_tiles_find_each_other_or_say_why_not(tile, tmp_path, caplog, fault):
    west = tile.xyz[:, 0] < tile.xyz[:, 0].mean()
    parts = [tile[west], tile[~west | (fault == "buffer") & (tile.xyz[:, 0] > tile.xyz[0, 0] + 5)]]
    parts[0].xyz[-1] += 1e5 * (fault == "stray")
    parts[1] = (
        replace(parts[1], crs=pyproj.CRS(32632).to_wkt()) if fault == "other crs" else parts[1]
    )
    for number, part in enumerate(parts):
        write_cloud(path := tmp_path / f"{number}.las", part)
        if fault.endswith("box"):
            box = np.c_[tile.xyz.max(axis=0), tile.xyz.min(axis=0)] * (fault != "zero box")
            path.write_bytes(path.read_bytes()[:179] + box.tobytes() + path.read_bytes()[227:])
    warning = {"buffer": "separate scenes", "other crs": "several coordinate systems"}.get(fault)
    assert neighbours(tmp_path) == [warning is None] * 2
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 16, 100])
def test_shards_are_even_and_their_files_lie_together(count):
    corners = np.random.default_rng(0).permutation(np.argwhere(np.ones((8, 8))))
    sources = [
        Source(str(n), (), tuple, footprint=Footprint(np.array([xy, xy + 1]), 1, (), False, None))
        for n, xy in enumerate(corners)
    ]
    shards = [[int(s.name) for s in shard_of(sources, index, count)] for index in range(count)]
    assert sorted(np.concatenate(shards)) == list(range(64))
    assert np.ptp(list(map(len, shards))) <= 1
    for numbers in filter(None, shards):
        assert np.prod(np.ptp(corners[numbers], axis=0) + 1) <= 2 * len(numbers)
