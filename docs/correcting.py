"""Draws correcting.png from the viewer of one tile: python docs/correcting.py TILE.laz"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    laz, html = Path(folder, "labelled.laz"), Path(folder, "labelled.html")
    for words in (["predict", "asprs", sys.argv[1], "--out", laz], ["view", laz, "--out", html]):
        subprocess.run([sys.executable, "-m", "kpconv", *words], check=True)
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"]
    )
    page = browser.new_page(viewport={"width": 1200, "height": 800})
    page.goto(html.as_uri())
    page.wait_for_selector("body[data-drawn]")
    for key in ["ArrowDown"] * 5 + ["ArrowLeft"] * 4:
        page.keyboard.press(key)
    page.get_by_role("button", name="Profile", exact=True).click()
    page.wait_for_timeout(2000)
    page.mouse.click(560, 250)
    page.mouse.click(900, 250)
    page.get_by_role("button", name="Lasso").click()
    page.get_by_label("Into").select_option(label="building")
    page.mouse.move(710, 700)
    page.mouse.down()
    for place in ((790, 650), (980, 685), (975, 722), (800, 728)):
        page.mouse.move(*place)
    page.wait_for_timeout(2000)
    page.screenshot(path=Path(__file__).with_suffix(".png"))
