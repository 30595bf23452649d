"""The viewer, in headless Chromium."""

import dataclasses
import io
import shutil

import matplotlib.image
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from kpconv import write_cloud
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


@pytest.fixture(scope="module")
def browser():
    chromium = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert chromium, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--enable-unsafe-swiftshader"]
        )


@pytest.fixture
def page(browser, cli, cloud, tmp_path):
    """Fails the test on any error, dialog or request."""
    write_cloud(tmp_path / "<b>tile.ply", cloud)
    cli("view", tmp_path / "<b>tile.ply", "--out", tmp_path / "tile.html")
    page, faults, address = (
        browser.new_page(viewport={"width": 1000, "height": 600}),
        [],
        (tmp_path / "tile.html").as_uri(),
    )
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url != address and faults.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.goto(address)
    page.wait_for_selector("body[data-drawn]")
    yield page
    page.close()
    assert faults == []


def picture(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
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
        page.get_by_text("From above").click,
    ):
        act()
        assert changed(first, picture(page)) > 0.05
        page.get_by_text("Reset view").click()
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
    xyz = np.array([shown[axis] for axis in "xyz"], float)
    (point,) = np.flatnonzero(np.abs(cloud.xyz - xyz).max(axis=1) < 1e-3)
    assert (xyz[:2] > cloud.xyz[:, :2].mean(axis=0) + 2).all()  # North is up, and east right.
    assert cloud.predicted_classes[shown["Truth"]] == [cloud.fields["label"][point]]
    assert shown["Confidence"] == f"{cloud.fields['confidence'][point]:.3f}"


def test_names_stay_text(page):
    assert page.inner_text("h1") == page.title() == "<b>tile.ply"
    assert HOSTILE in page.locator("#legend .name").all_inner_texts()
    assert page.locator("img, b").count() == 0
