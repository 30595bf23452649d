"""Works the viewer in headless Chromium, as a user does."""

import base64
import contextlib
import json
import shutil

import numpy as np
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium():
    programs = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    program = next(filter(None, programs), None)
    assert program, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--enable-unsafe-swiftshader"]
        )


@contextlib.contextmanager
def watched_page(browser):
    """Fails on any error, dialog or request."""
    page, faults = browser.new_page(viewport={"width": 1000, "height": 600}), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or faults.append(r.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    yield page
    page.close()
    assert faults == []


def load(page, path):
    page.goto(path.absolute().as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def press(page, name):
    """Forced, since waiting for a button to stand still takes most of a test's time."""
    page.get_by_role("button", name=name, exact=True).click(force=True)


def drag_through(page, *places):
    page.mouse.move(*map(float, places[0]))
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*map(float, place))
    page.mouse.up()


def seen_from_above(page, xyz):
    """Where positions (N, 3) of the file are on the page, after *From above*."""
    return page.evaluate(
        """places => {
          const camera = new Camera(scene.radius);
          camera.reset(0, Math.PI / 2);
          const view = { ...camera.view, perspective: true };
          return places.map((place) => toScreen(project(view, ...toPage(place))));
        }""",
        np.asarray(xyz).tolist(),
    )


def lasso(page, around, into, change="any shown"):
    """From above, around the positions (N, 3). Returns how many points the page says it took."""
    press(page, "From above")
    press(page, "Lasso")
    page.get_by_label("New class").fill(into)
    press(page, "Add")
    page.get_by_label("Change").select_option(label=change)
    seen = seen_from_above(page, around)
    (left, top), (right, bottom) = np.min(seen, axis=0) - 1, np.max(seen, axis=0) + 1
    page.evaluate("controls.open = false")
    drag_through(page, (left, top), (right, top), (right, bottom), (left, bottom))
    page.evaluate("controls.open = true")
    count = page.inner_text("#edited").split()[0].replace(",", "")
    return int(count) if count.isdigit() else 0


def legend(page):
    names, counts = (page.locator(f"#legend .{k}").all_inner_texts() for k in ("name", "value"))
    return {name: int(count.replace(",", "")) for name, count in zip(names, counts, strict=True)}


def save(page, path):
    with page.expect_download() as download:
        press(page, "Save edits")
    download.value.save_as(path)
    return path


def open_edits(page, path):
    page.evaluate("correcting.open = true")
    page.get_by_label("Open edits").set_input_files(path)
    page.locator("#edited", has_text=path.name).wait_for(state="attached")
    return page.text_content("#edited")


def write_strokes(path, cloud, strokes, added=None, viewed="a round"):
    """Edits as a page of that prediction saves them. `strokes` are pairs of a class and rows."""
    frame = {"origin": cloud.xyz[0].tolist(), "units": [1, 1, 1], "tolerance": 1e-4}
    stored = []
    for target, rows in strokes:
        taken = base64.b64encode((cloud.xyz[rows] - cloud.xyz[0]).astype("<f4").tobytes())
        stored.append(frame | {"target": target, "viewed": viewed, "taken": taken.decode()})
    header = {"format_version": 2, "file": "a.laz", "fingerprint": viewed, "field": "preds"}
    classes = {"classes": cloud.predicted_classes, "added": added or {}}
    path.write_text(json.dumps(header | classes | {"is_prediction": True, "strokes": stored}))
    return path
