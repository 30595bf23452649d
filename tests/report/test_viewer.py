"""The viewer, in headless Chromium."""

import dataclasses
import io
import re

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
from helpers import CLASS_OPTIONS, TINY_OPTIONS
from playwright.sync_api import expect
from viewing import drag_through, save, settle

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)> $title"
MODES = ["Prediction", "Truth", "Error", "Confidence", "Height", "RGB"]
BESIDE_THE_PANELS = {"x": 300, "y": 0, "width": 400, "height": 600}


@pytest.fixture(scope="module")
def cloud():
    tile, rng = simulate_survey(1, size=40, density=6), np.random.default_rng(0)
    truth = tile.fields["classification"]
    fields = {
        name: rng.integers(256, size=len(tile), dtype=np.uint8) for name in ("red", "green", "blue")
    }
    fields |= {
        "label": truth,
        "preds": np.where(rng.random(len(tile)) < 0.1, 1, truth).astype(np.uint8),
    }
    fields["confidence"] = rng.random(len(tile), np.float32)
    classes = {"ground": [2], "vegetation": [5], "building": [6], HOSTILE: [1]}
    return dataclasses.replace(tile, fields=fields, las_codes=False, predicted_classes=classes)


@pytest.fixture
def page(view, cloud, tmp_path):
    write_cloud(tmp_path / "<b>tile.ply", cloud)
    return view(tmp_path / "<b>tile.ply")


def picture(page):
    settle(page)
    return matplotlib.image.imread(io.BytesIO(page.screenshot(clip=BESIDE_THE_PANELS)))[..., :3]


def changed(before, after):
    return (np.abs(after - before).max(axis=2) > 0.02).mean()


def test_it_draws_and_every_colour_mode_differs(page):
    assert page.locator("#modes button").all_inner_texts() == MODES
    pictures = []
    for mode in MODES:
        page.get_by_role("button", name=mode).click()
        pictures.append(picture(page))
        assert changed(pictures[-1][0, 0], pictures[-1]) > 0.2
        assert all(changed(earlier, pictures[-1]) > 0.01 for earlier in pictures[:-1])


def test_the_legend_hides_a_class_and_shows_it_again(page):
    def green(image):
        return (image[..., 1] > 1.5 * image[..., [0, 2]].max(axis=2)).sum()

    before = picture(page)
    page.get_by_label("vegetation").uncheck()
    assert green(picture(page)) == 0 < green(before)
    page.get_by_label("vegetation").check()
    assert changed(before, picture(page)) == 0


def test_each_control_changes_the_picture(page):
    def drag(button):
        page.mouse.move(500, 300)
        page.mouse.down(button=button)
        page.mouse.move(560, 330)
        page.mouse.up(button=button)

    def zoom():
        page.mouse.move(500, 300)
        page.mouse.wheel(0, -300)

    first = picture(page)
    for act in (
        lambda: drag("left"),
        lambda: drag("right"),
        zoom,
        lambda: page.keyboard.press("Shift+ArrowLeft"),
        page.get_by_text("Next doubtful place").click,
        page.get_by_text("From above").click,
    ):
        act()
        assert changed(first, picture(page)) > 0.05
        page.get_by_text("Reset view").click()
        page.evaluate("document.getElementById('close-point').click()")
        assert changed(first, picture(page)) == 0
    page.get_by_label("Depth shading").uncheck()
    assert changed(first, unshaded := picture(page)) > 0.01
    page.get_by_label("Point size").fill("-2")
    assert changed(unshaded, picture(page)) > 0.05


def test_a_click_gives_that_points_values(page, cloud):
    page.get_by_text("From above").click()
    picture(page)
    page.mouse.click(560, 240)
    names, values = (
        page.locator(f"#point .{kind}").all_inner_texts() for kind in ("name", "value")
    )
    shown = dict(zip(names, values, strict=True))
    xyz = np.array([shown[axis].removesuffix(" m") for axis in "xyz"], float)
    (point,) = np.flatnonzero(np.abs(cloud.xyz - xyz).max(axis=1) < 1e-3)
    assert (xyz[:2] > cloud.xyz[:, :2].mean(axis=0) + 2).all()  # North is up, and east right.
    assert cloud.predicted_classes[shown["Truth"]] == [cloud.fields["label"][point]]
    assert shown["Confidence"] == f"{cloud.fields['confidence'][point]:.3f}"


def test_names_stay_text(page):
    assert page.inner_text("h1") == page.title() == "<b>tile.ply"
    assert HOSTILE in page.locator("#legend .name").all_inner_texts()
    assert page.locator("img, b").count() == 0


def test_a_hidden_class_stays_hidden_in_every_colouring(page):
    page.get_by_role("button", name="Error").click()
    every = picture(page)
    page.get_by_role("button", name="Truth").click()
    page.get_by_label("ground").uncheck()
    page.get_by_role("button", name="Error").click()
    assert changed(every, picture(page)) > 0.1
    page.get_by_label("Truth: ground").check()
    assert changed(every, picture(page)) == 0
    page.get_by_label("Cut the top").fill("0.1")
    assert changed(every, picture(page)) > 0.1


def test_it_goes_to_a_coordinate_and_folds_on_a_phone_and_says_if_webgl_is_lost(page, cloud):
    page.get_by_label("Go to").fill("{:.3f}, {:.3f}, {:.3f}".format(*cloud.xyz[99]))
    page.keyboard.press("Enter")
    assert page.locator("#point .value").first.inner_text() == f"{cloud.xyz[99, 0]:.3f} m"
    page.set_viewport_size({"width": 400, "height": 700})
    page.reload()
    page.wait_for_selector("body[data-drawn]")
    assert page.locator("#controls").bounding_box()["height"] < 60
    page.evaluate("cloud.getContext('webgl2').getExtension('WEBGL_lose_context').loseContext()")
    page.get_by_text("has taken WebGL away").wait_for()


@pytest.mark.parametrize("most_points", [10**6, 4000])
def test_a_roof_is_relabelled_in_a_profile_and_the_edits_reach_every_point(
    view, cli, tmp_path, monkeypatch, most_points
):
    """Two roofs are taken for trees. The slice holds one of them, and the ground below it."""
    xyz = np.c_[np.random.default_rng(0).uniform(-20, 20, (16_000, 2)), np.zeros(16_000)]
    roof, other = ((np.abs(xyz[:, :2] - at) < 4).all(axis=1) for at in ([0, 0], [0, 13]))
    xyz[roof | other, 2] = 5
    preds = np.uint8(np.where(roof | other, 5, 2))
    classes = {"ground": [2], "vegetation": [5]}
    before = Cloud(
        xyz + 6e5, {"preds": preds}, predicted_fields=("preds",), predicted_classes=classes
    )
    write_cloud(tmp_path / "a.laz", before)
    monkeypatch.setattr("kpconv.report.viewer.MOST_POINTS", most_points)
    page = view(tmp_path / "a.laz")

    page.get_by_text("From above").click()
    page.get_by_role("button", name="Profile", exact=True).click()
    picture(page)
    page.mouse.click(360, 300)
    page.mouse.click(640, 300)
    page.get_by_label("Width, m").fill("13")
    page.get_by_role("button", name="Lasso").click()
    page.get_by_label("New class").fill("roof")
    page.get_by_role("button", name="Add").click()
    box = page.locator("#slice").bounding_box()
    (left, right), (top, middle) = (
        box["x"] + np.array([9, box["width"] - 9]),
        box["y"] + np.array([2, box["height"] / 2]),
    )
    drag_through(page, (left, top), (right, top), (right, 598), (left, 598))
    page.get_by_role("button", name="Undo").click()
    drag_through(page, (left, top), (right, top), (right, middle), (left, middle))
    shown = int(page.inner_text("#edited").split()[0].replace(",", ""))
    assert shown == roof.sum() if most_points > len(xyz) else 0 < shown < roof.sum() / 2
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    edits = save(page, tmp_path / "edits.json")

    cli("apply", edits, tmp_path / "a.laz", "--out", tmp_path / "b.laz")
    after = read_cloud(tmp_path / "b.laz")
    np.testing.assert_array_equal(after.fields["preds"], np.where(roof, 23, preds))
    assert after.predicted_classes["roof"] == [23]
    said = cli("apply", edits, tmp_path / "b.laz", "--out", tmp_path / "c.laz")
    assert "0 points changed" in said.out

    # Another file of the same points has no classes, and the tile beside it has other points.
    write_cloud(tmp_path / "raw.ply", Cloud(before.xyz[::-1]))
    cli("apply", edits, tmp_path / "raw.ply", "--out", tmp_path / "raw_2.ply")
    assert np.array_equal(read_cloud(tmp_path / "raw_2.ply").fields["label"][::-1] == 23, roof)
    write_cloud(
        tmp_path / "east.laz", dataclasses.replace(before, xyz=before.xyz + np.r_[40.1, 0, 0])
    )
    said = cli("apply", edits, tmp_path / "east.laz", "--out", tmp_path / "d.laz", status=2)
    assert "was made for a.laz" in said.err


def test_a_brush_in_3d_takes_the_points_that_the_page_showed(page, cli, cloud, tmp_path):
    page.get_by_role("button", name="Brush").click()
    page.get_by_label("Change").select_option(label="ground")
    page.get_by_label("Into").select_option(label="building")
    drag_through(page, (450, 330), (550, 360), (620, 300))
    save(page, tmp_path / "e.json")
    cli("apply", tmp_path / "e.json", tmp_path / "<b>tile.ply", "--out", tmp_path / "b.ply")
    moved = read_cloud(tmp_path / "b.ply").fields["preds"] != cloud.fields["preds"]
    assert set(cloud.fields["preds"][moved]) == {2}
    page.get_by_role("button", name="Prediction").click()
    shown = page.locator("#legend label", has_text="building").locator(".value").inner_text()
    assert int(shown.replace(",", "")) == (cloud.fields["preds"] == 6).sum() + moved.sum()


def test_the_report_of_a_real_run_can_be_read(visit, cli, survey, tmp_path):
    length = ["--epochs", 5, "--set", "steps_per_epoch=25", "--out", tmp_path / "run"]
    cli("train", survey / "train", "--val", survey / "val", *CLASS_OPTIONS, *TINY_OPTIONS, *length)
    cli("report", tmp_path / "run", "--out", tmp_path / "report.html")
    text = (page := visit(tmp_path / "report.html")).inner_text("body")
    assert re.search(r"run has (not )?converged.* worst class is (car|building)", text)
    assert re.search(r"1\. c, at x 6500\d\d\.?\d*, y 54000", text)
    assert page.get_by_alt_text("Where the mistakes are").evaluate("image => image.naturalWidth")
    losses = np.loadtxt(tmp_path / "run/training.txt", skiprows=1)[:, 2]
    assert f"{losses[-6:].mean():.3f}" in text


def test_instances_have_a_colour_each_and_a_click_names_one(view, cloud, tmp_path):
    ids = np.where(cloud.xyz[:, 0] > np.median(cloud.xyz[:, 0]), 70_000_001, 70_000_002)
    fields = {"instance": ids.astype(np.uint32)}
    write_cloud(tmp_path / "a.ply", Cloud(cloud.xyz, fields, predicted_fields=("instance",)))
    page = view(tmp_path / "a.ply")
    page.get_by_role("button", name="Instance").click()
    colors = picture(page).reshape(-1, 3)
    hues = matplotlib.colors.rgb_to_hsv(colors[np.ptp(colors, axis=1) > 0.15])[:, 0]
    assert (np.histogram(hues, 5, (0, 1))[0] > 0.2 * len(hues)).sum() == 2
    page.mouse.click(500, 300)
    expect(page.locator("body")).to_contain_text(re.compile("7000000[12]"))
