"""Several files of edits for one delivery."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_choices import codes_of, deliver  # noqa: F401
from test_remaking import correct
from viewing import write_strokes

from kpconv import read_cloud, write_cloud
from kpconv.io.ownership import digest_of

CODES = {"ground": [2], "building": [6], "water": [9]}


@pytest.fixture
def again(deliver):  # noqa: F811
    deliver("--keep", "all")
    return lambda *files, **how: deliver(*(w for f in files for w in ("--edits", f)), **how)


def edits(name, *strokes, tile="a"):
    """Each stroke is a class and a range of rows. Any page numbers its new class 23."""
    added = {target: CODES.get(target, [23]) for target, *_ in strokes}
    strokes = [(target, np.arange(*rows)) for target, *rows in strokes]
    return write_strokes(Path(f"{name}.json"), read_cloud(f"in/{tile}.laz"), strokes, added)


def test_a_file_that_is_saved_with_one_more_stroke_gives_only_that(again):
    again(edits("first", ("water", 0, 10)))
    correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 5)
    again(edits("more", ("water", 0, 10), ("water", 10, 20)))
    assert codes_of("a")[:21].tolist() == [2] * 5 + [9] * 15 + [6]


def test_a_stroke_that_is_made_again_counts_again(again):
    again(edits("first", ("water", 0, 10), ("ground", 0, 10)))
    again(edits("more", ("water", 0, 10), ("ground", 0, 10), ("water", 0, 10)))
    assert (codes_of("a")[:10] == 9).all()


def test_notes_that_name_a_whole_file_stand_for_its_strokes(again):
    again(first := edits("first", ("water", 0, 10)))
    note = Path("out/.kpconv/a.json")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"edits": [digest_of(first)]}))
    correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 10)
    again(first)
    assert (codes_of("a")[:10] == 2).all()


def test_the_later_stroke_of_a_call_counts_though_it_was_taken_first(again):
    again(late := edits("late", ("water", 5, 15)))
    again(edits("early", ("ground", 0, 10)), late)
    assert codes_of("a")[:16].tolist() == [2] * 5 + [9] * 10 + [6]


def test_edits_fit_a_tile_whose_notes_are_lost(again):
    again(first := edits("first", ("water", 0, 10)))
    before = codes_of("a")
    shutil.rmtree("out/.kpconv")
    assert "are lost" not in again(first).err
    assert np.array_equal(codes_of("a"), before)
    correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 10)
    again(first)
    assert (codes_of("a")[:10] == 2).all()
