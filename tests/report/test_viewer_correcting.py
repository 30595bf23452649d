"""Correcting in the viewer, in headless Chromium: what a stroke takes, and finding the place."""

import re

import numpy as np
import pytest
from helpers import edits_for
from viewing import lasso, legend, open_edits, press, save, seen_from_above, settle

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.io.geopackage import write_points

pytestmark = pytest.mark.slow

CORNER = np.array([650_000, 5_400_000, 100])
XY = np.random.default_rng(0).uniform(0, 40, (3000, 2)).round(2)
ROOF, OTHER = ((np.abs(XY - at) < 4).all(axis=1) for at in ([20, 20], [20, 33]))
XYZ = np.c_[XY, 5 * (ROOF | OTHER)] + CORNER
TRUTH = np.uint8(np.where(ROOF | OTHER, 6, 2))
PREDS = np.uint8(np.where(ROOF, 5, TRUTH))  # One roof is taken for a tree.
CLASSES = {"ground": [2], "vegetation": [5], "building": [6]}


@pytest.fixture
def labelled(tmp_path):
    fields = {"classification": TRUTH, "preds": PREDS}
    ours = {"predicted_fields": ("preds",), "predicted_classes": CLASSES}
    write_cloud(tmp_path / "a.laz", Cloud(XYZ, fields, las_codes=True, **ours))
    return tmp_path / "a.laz"


def applied(cli, edits, path, field="preds"):
    cli("apply", edits, path, "--out", out := edits.with_name(f"{edits.stem}_{path.name}"))
    return read_cloud(out).fields[field]


def card(page):
    names, values = (page.locator(f"#point .{k}").all_inner_texts() for k in ("name", "value"))
    return dict(zip(names, values, strict=True))


def chosen(page):
    return np.array([card(page)[axis].removesuffix(" m") for axis in "xyz"], float)


@pytest.mark.parametrize(
    ("layer", "hidden", "most_points"), [("Truth", "ground", 10**6), ("Error", "right", 1000)]
)
def test_a_stroke_takes_only_what_is_shown(
    view, cli, labelled, tmp_path, monkeypatch, layer, hidden, most_points
):
    monkeypatch.setattr("kpconv.report.viewer.MOST_POINTS", most_points)
    page = view(labelled)
    press(page, layer)
    page.get_by_label(hidden).uncheck()
    shown = sum(count for name, count in legend(page).items() if name != hidden)
    assert lasso(page, XYZ, "shed") == shown
    preds = applied(cli, save(page, tmp_path / "e.json"), labelled)
    assert np.array_equal(preds == 23, ROOF | OTHER if layer == "Truth" else ROOF)


def test_the_errors_the_counts_and_the_score_follow_a_stroke(view, cli, labelled, tmp_path):
    page = view(labelled)
    first = page.inner_text("#summary")
    press(page, "Error")
    assert legend(page) == {"right": (~ROOF).sum(), "wrong": ROOF.sum()}
    lasso(page, XYZ[ROOF], "building", change="vegetation")
    assert page.inner_text("#modes [aria-pressed=true]") == "Error"
    assert legend(page) == {"right": len(XYZ)}
    assert "mIoU 1.000" in page.inner_text("#summary")
    lasso(page, XYZ[XY[:, 1] < 9], "pond")
    cli("apply", save(page, tmp_path / "e.json"), labelled, "--out", tmp_path / "b.laz")
    miou = cli("inspect", tmp_path / "b.laz", "--json").json["files"][0]["scores"]["miou"]
    assert f"mIoU {miou:.3f} as corrected" in page.inner_text("#summary")
    for _ in range(2):
        press(page, "Undo")
    assert page.inner_text("#summary") == first and legend(page)["wrong"] == ROOF.sum()


def test_edits_can_be_saved_after_a_cancelled_download(view, cli, labelled, tmp_path):
    page = view(labelled)
    lasso(page, XYZ[ROOF], "building", change="vegetation")
    with page.expect_download() as download:
        press(page, "Save edits")
    download.value.cancel()
    assert "Saved" not in page.inner_text("#edited")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    assert np.array_equal(applied(cli, save(page, tmp_path / "e.json"), labelled), TRUTH)


def test_two_pages_add_classes_of_any_name_and_one_opens_the_others_edits(
    view, cli, labelled, tmp_path
):
    first = view(labelled)
    lasso(first, XYZ[ROOF], "constructor", change="vegetation")
    swatch = first.locator("#legend label", has_text="constructor").locator(".swatch")
    color = re.findall(r"\d+", swatch.evaluate("swatch => swatch.style.background"))
    assert np.array(color, int) @ [0.299, 0.587, 0.114] > 100
    save(first, tmp_path / "first.json")

    second = view(labelled, "--box", *(CORNER[:2] + np.r_[0, 20]), *(CORNER[:2] + 40))
    lasso(second, XYZ[OTHER], "__proto__", change="building")
    (tmp_path / "notes.json").write_text('{"format_version": 2}')
    assert "is damaged" in open_edits(second, tmp_path / "notes.json")
    in_the_box = (ROOF & (XY[:, 1] >= 20)).sum()
    assert f"1 stroke, with {in_the_box} points" in open_edits(second, tmp_path / "first.json")
    assert legend(second)["constructor"] == in_the_box
    preds = applied(cli, save(second, tmp_path / "both.json"), labelled)
    assert np.array_equal(preds, np.select([ROOF, OTHER], np.uint8([24, 23]), PREDS))


def test_a_page_brings_edits_of_format_1_up_to_date(view, cli, labelled, tmp_path):
    page = view(labelled)
    assert f"{(PREDS == 2).sum():,} points" in open_edits(page, edits_for(labelled))
    write_cloud(raw := tmp_path / "raw.laz", Cloud(XYZ))
    codes = applied(cli, save(page, tmp_path / "new.json"), raw, "classification")
    assert np.array_equal(codes == 23, PREDS == 2)
    assert "only in the page of a.laz" in open_edits(view(raw), edits_for(labelled))


def test_a_delivery_opens_with_its_classes_and_places_and_a_stroke_crosses_its_tiles(
    view, cli, tmp_path
):
    """The classes and the review are put in by hand, so that they do not rest on the model."""
    out, west, noise = tmp_path / "out", XY[:, 0] < 20, np.flatnonzero(ROOF)[:9]
    codes, withheld = PREDS.copy(), np.zeros(len(XYZ), np.uint8)
    codes[noise], withheld[noise] = 18, 1
    fields = {"classification": codes, "withheld": withheld}
    tiles = Cloud(XYZ, fields, las_codes=True, _overwritten=("classification",))
    for name, rows in {"west": west, "east": ~west}.items():
        write_cloud(out / f"laz/{name}.laz", tiles[rows])
    (out / ".kpconv").mkdir()
    with (out / "review.gpkg").open("wb") as stream:
        reasons = np.array(["<b>A bump</b>", "Outside the box", "A doubt"])
        places = CORNER[:2] + np.array([[30, 12], [1, 1], [20, 20]])
        write_points(
            stream, "places", places, {"rank": np.r_[3, 1, 2], "description": reasons}, None
        )

    page = view(out, "--box", *(CORNER[:2] + 10), *(CORNER[:2] + 30))
    assert sum(legend(page).values()) == (np.abs(XY - 20) <= 10).all(axis=1).sum()
    assert legend(page)["high_noise"] == len(noise)
    for note, place in [("2. A doubt", places[2]), ("3. <b>A bump</b>", places[0])]:
        press(page, "Next doubtful place")
        assert page.inner_text("#note") == note and np.abs(chosen(page)[:2] - place).max() < 1.5
    page.get_by_label("ground").uncheck()
    assert lasso(page, XYZ[ROOF], "Building") == ROOF.sum() - len(noise)
    assert lasso(page, XYZ[ROOF], "wire", change="high_noise") == len(noise)
    edits = save(page, tmp_path / "e.json")
    codes[ROOF], codes[noise] = 6, 14
    for name, rows in {"west": west, "east": ~west}.items():
        cli("apply", edits, out / f"laz/{name}.laz", "--out", tmp_path / f"{name}.laz")
        after = read_cloud(tmp_path / f"{name}.laz").fields
        assert np.array_equal(after["classification"], codes[rows]) and not after["withheld"].any()


def test_go_to_finds_the_place_or_says_why_not(view, labelled):
    page, point = view(labelled), XYZ[np.flatnonzero(ROOF)[0]]
    x, y, _ = point

    def go(typed):
        page.evaluate("document.getElementById('close-point').click()")
        page.get_by_label("Go to").fill(typed)
        page.keyboard.press("Enter")
        return page.text_content("#gone")

    for typed in [
        f"1. tile_0650_5400, at x {x}, y {y}: 120 cells",
        f"3\tbump\t3.8 m\ttile 7\t{x}\t{y}\t102",
        f"{x:,.2f}, {y:,.2f}",
        f"{x};{y}".replace(".", ","),
        f"kpconv view out --box {x - 9} {y - 9} {x + 9} {y + 9}",
    ]:
        assert go(typed) == "" and np.allclose(chosen(page), point, rtol=0, atol=1e-3), typed
    assert "y, then x" in go(f"{y} {x}") and np.allclose(chosen(page), point, rtol=0, atol=1e-3)
    assert "x runs from 650000" in go(f"{x + 500}, {y}") and not card(page)
    page.get_by_label("vegetation").uncheck()
    assert "is hidden" in go(f"{x}, {y}") and card(page)["Prediction"] == "ground"


def test_the_scale_bar_is_true_of_what_is_looked_at(view, tmp_path):
    """The ground lies far below the middle of the cloud, since one edge of it is a tower."""
    write_cloud(tmp_path / "a.ply", Cloud(np.c_[XY, 40 * (XY[:, 0] < 2)]))
    page = view(tmp_path / "a.ply")
    page.evaluate("""() => {
      const pen = CanvasRenderingContext2D.prototype, { fillRect, fillText } = pen;
      pen.fillRect = function (...given) { window.bar = given[2]; fillRect.apply(this, given); };
      pen.fillText = function (...given) {
        if (given[0] !== "N") window.metres = parseFloat(given[0]);
        fillText.apply(this, given);
      };
    }""")
    press(page, "From above")
    page.get_by_label("Point size").fill("1")
    settle(page)
    page.mouse.move(500, 300)
    page.mouse.wheel(0, -900)
    settle(page)
    metres_in_a_pixel, ends = page.evaluate("metres / bar"), []
    for x in (330, 750):
        page.mouse.click(x, 400)
        ends.append(chosen(page)[0])
    assert (ends[1] - ends[0]) / 420 == pytest.approx(metres_in_a_pixel, rel=0.1)


def open_profile(page):
    press(page, "From above")
    press(page, "Profile")
    settle(page)
    nearest = [np.linalg.norm(XY - end, axis=1).argmin() for end in ([10, 20], [30, 20])]
    for place in seen_from_above(page, XYZ[nearest]):
        page.mouse.click(*place)
    return page.locator("#slice").bounding_box()


def rules(page):
    """The labels of the profile's grid, when it is next drawn."""
    page.evaluate("""() => {
      window.labels = [];
      slice.getContext("2d").fillText = (label) => labels.push(label);
      onresize();
    }""")
    settle(page)
    return page.evaluate("labels")


def test_a_profile_keeps_its_zoom_reads_points_and_stays_within_limits(view, labelled):
    page = view(labelled)
    box = open_profile(page)
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.get_by_label("Width, m").fill("6")
    page.get_by_label("Width, m").fill("0")
    page.keyboard.press("Tab")
    assert page.get_by_label("Width, m").input_value() == "6"
    for down in range(8, int(box["height"] / 2), 8):
        page.mouse.click(middle[0], box["y"] + down)
        if card(page):
            break
    assert card(page)["Prediction"] == "vegetation"

    whole = rules(page)
    page.mouse.move(*middle)
    page.mouse.wheel(0, -900)
    zoomed = rules(page)
    press(page, "Forward")
    assert rules(page) == zoomed != whole
    page.mouse.move(*middle)
    for notches in (-70, 140):
        page.mouse.wheel(0, 120 * notches)
        assert 2 < len(rules(page)) < 40


def test_a_shortcut_works_after_a_control_and_does_nothing_else(view, labelled):
    page = view(labelled)
    lasso(page, XYZ[ROOF], "building", change="vegetation")
    open_profile(page)
    page.get_by_label("Width, m").select_text()
    page.keyboard.type("7")
    page.keyboard.press("Control+z")
    assert page.get_by_label("Width, m").input_value() == "7"
    assert legend(page)["vegetation"] == ROOF.sum()
    press(page, "Close the profile")
    lasso(page, XYZ[ROOF], "building", change="vegetation")
    page.get_by_label("Depth shading").uncheck()
    page.keyboard.press("Control+z")
    assert legend(page)["vegetation"] == ROOF.sum()


def test_on_a_phone_the_tile_and_the_panels_fit(view, labelled):
    page = view(labelled)
    page.set_viewport_size({"width": 400, "height": 700})
    seen = np.array(seen_from_above(page, XYZ))
    assert (seen > 0).all() and (seen < [400, 700]).all()
    page.get_by_label("Go to").fill(f"{XYZ[0, 0]} {XYZ[0, 1]}")
    page.keyboard.press("Enter")
    controls, point = (page.locator(panel).bounding_box() for panel in ("#controls", "#point"))
    assert controls["height"] > 200 and controls["y"] + controls["height"] <= point["y"]
    assert point["y"] + point["height"] <= 700 and point["x"] + point["width"] <= 400
