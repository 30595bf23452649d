"""Outputs are whole or absent, and folders are searched once."""

import errno
import io
import sys

import pytest
from helpers import ROOT, files_in, python

from kpconv import (
    read_cloud,
    write_cloud,
)
from kpconv.errors import DataError
from kpconv.io import las
from kpconv.io.files import remove_remains, write_atomically
from kpconv.io.finding import find_clouds


def test_linked_folders_are_followed_once_and_other_scans_are_counted(tile, tmp_path, caplog):
    write_cloud(tmp_path / "elsewhere/a.laz", tile[:5])
    (tiles := tmp_path / "tiles").mkdir()
    (tiles / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tiles)
    (tiles / "scan.E57").touch()
    assert find_clouds([tiles]) == [tiles / "linked/a.laz"]
    assert "1 .e57" in caplog.text


def test_a_file_that_is_being_written_is_left_alone(tmp_path):
    (tmp_path / ".a.laz.dead.partial").touch()
    with write_atomically(tmp_path / "a.laz") as stream:
        remove_remains(tmp_path / "a.laz")
        stream.write(b"whole")
    assert files_in(tmp_path) == ["a.laz"]


def test_a_full_disk_is_named_for_laz_too(tile):
    class Small(io.BytesIO):
        def write(self, content):
            if self.tell() + len(content) > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    with pytest.raises(OSError, match="No space"):
        las.write(Small(), tile, ".laz")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It caps memory as Linux does.")
def test_damaged_files_give_a_result_or_one_message():
    assert "refused" in python(ROOT / "tests/fuzz.py", 15, 100_000).stdout


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_not_passed_over(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("x,y,z\n1,2,3\n4,5,6\n", encoding)
    with pytest.raises(DataError, match="seems to be UTF-16"):
        read_cloud(*find_clouds([tmp_path]))
