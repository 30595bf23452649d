"""Several files of edits for one delivery."""

import json
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
from test_choices import codes_of, deliver  # noqa: F401
from test_remaking import correct
from viewing import write_strokes

from kpconv import read_cloud
from kpconv.io.ownership import digest_of
from kpconv.products.codes import las_scheme
from kpconv.products.folder import DeliveryFolder
from kpconv.products.legend import Legend
from kpconv.settings import ClassScheme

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
    again(first)
    assert np.array_equal(codes_of("a"), before)
    correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 10)
    again(first)
    assert (codes_of("a")[:10] == 2).all()


@pytest.mark.parametrize("calls", ["one", "several", "notes lost"])
def test_a_new_class_has_one_code_in_all_tiles(again, calls):
    files = [edits("1", ("fence", 0, 5)), edits("2", ("shed", 0, 5), tile="c")]
    files.append(edits("3", ("shed", 5, 10)))
    for some in [files] if calls == "one" else zip(files):
        if calls == "notes lost":
            shutil.rmtree("out/.kpconv")
        again(*some)
    assert codes_of("a")[:10].tolist() == [23] * 5 + [24] * 5 and (codes_of("c")[:5] == 24).all()


def test_a_new_class_takes_no_code_that_another_tile_has(again):
    correct("out/laz/c.laz", 23, lambda xyz: np.arange(len(xyz)) < 5)
    again()
    again(edits("1", ("fence", 0, 5)))
    assert (codes_of("a")[:5] == 24).all()


def test_a_models_own_classes_get_the_deliverys_codes(again):
    again(edits("1", ("fence", 0, 5)))
    model = las_scheme(ClassScheme(classes={"ground": [2], "shed": [23], "fence": [24]}))
    scheme = Legend(DeliveryFolder(Path("out"))).recode_scheme(model)
    assert scheme.codes.tolist() == [2, 25, 23] and scheme.names == {25: "shed", 23: "fence"}


def test_a_class_that_a_page_showed_by_its_number_joins_that_of_its_name(again):
    again(edits("1", ("fence", 0, 5)))
    path = edits("2", ("fence", 0, 5), ("class_23", 5, 10), tile="c")
    classes = {"classes": {"class_23": [23]}, "added": {"fence": [24]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | classes))
    again(path)
    assert (codes_of("c")[:10] == 23).all()


def test_a_tile_knows_its_strokes_without_the_hidden_notes(again):
    again(first := edits("first", ("water", 0, 10)))
    correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 5)
    shutil.rmtree("out/.kpconv")
    again(first)
    assert codes_of("a")[:10].tolist() == [2] * 5 + [9] * 5


def save_beside(code, rows):
    """As a program that writes no LAZ would."""
    las = laspy.read("out/laz/a.laz")
    las.classification[rows] = code
    las.write("out/laz/a.las")
    return Path("out/laz/a.las").read_bytes()


@pytest.mark.slow
def test_a_correction_saved_as_las_is_taken_once(again):
    save_beside(6, slice(0))
    assert "remade" not in again().out
    saved = save_beside(9, slice(10))
    assert "1 remade" in again().out and (codes_of("a")[:10] == 9).all()
    again(edits("later", ("ground", 0, 5)))
    shutil.rmtree("out/.kpconv")
    again()
    assert codes_of("a")[:10].tolist() == [2] * 5 + [9] * 5
    assert Path("out/laz/a.las").read_bytes() == saved

    stroked = Path("out/laz/a.laz").read_bytes()
    save_beside(9, slice(20))
    again()
    assert (codes_of("a")[:20] == 9).all()
    assert Path("out/laz/a.laz.earlier-1").read_bytes() == stroked


@pytest.mark.parametrize("cause", ["have both changed", "has 100 points"])
def test_a_las_that_would_undo_work_is_refused(again, cause):
    save_beside(9, slice(10))
    if cause == "have both changed":
        correct("out/laz/a.laz", 2, lambda xyz: np.arange(len(xyz)) < 5)
    else:
        laspy.read("out/laz/a.las")[:100].write("out/laz/a.las")
    before = codes_of("a")
    assert cause in again(status=2).err
    assert np.array_equal(codes_of("a"), before)
    Path("out/laz/a.las").unlink()
    again()
    assert "Failed" not in Path("out/report.html").read_text()
