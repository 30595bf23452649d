"""From raw tiles to a corrected terrain, in a browser and with the commands of the manual."""

import contextlib
import re
import shlex

import numpy as np
import pytest
from helpers import ROOT
from rasterio.merge import merge
from test_remaking import assert_as_if_fresh, blunders_in
from viewing import chromium, lasso, load, save, watched_page

from kpconv import Cloud, read_cloud, write_cloud

pytestmark = pytest.mark.slow

CORNER = np.array([650_000, 5_400_000, 50])


def test_a_heap_that_was_taken_for_ground_is_found_and_leaves_the_terrain(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    xy = np.random.default_rng(0).uniform(0, [80, 50], (12_000, 2)).round(2)
    heap = 3 * np.clip((6 - np.linalg.norm(xy - [40, 25], axis=1)) / 2.5, 0, 1)
    cloud, is_west = Cloud(CORNER + np.c_[xy, heap]), xy[:, 0] < 40  # The edge cuts the heap.
    write_cloud("tiles/west.laz", cloud[is_west])
    write_cloud("tiles/east.laz", cloud[~is_west])
    section = (ROOT / "docs/surveys.md").read_text().partition("## Check, correct")[2]
    deliver, view, deliver_again = re.findall(r"^    kpconv (.*)$", section, re.MULTILINE)[:3]
    out = tmp_path / "delivery"

    def highest_terrain():
        return merge(sorted((out / "dtm").iterdir()))[0].max() - CORNER[2]

    cli(*shlex.split(deliver))
    assert highest_terrain() > 2.9
    with chromium() as browser, watched_page(browser) as page:
        page.goto((out / "report.html").as_uri())
        page.locator(".map a", has_text=re.compile("^1$")).first.click()
        assert "A bump of" in page.inner_text("tr:target")
        _, *command = shlex.split(page.inner_text("tr:target code"))
        with contextlib.chdir(out):
            cli(*command)
        assert (out / "place_1.html").exists()

        box = " ".join(command[command.index("--box") + 1 :][:4])
        cli(*shlex.split(re.sub(r"\[.*\]", box, view)))
        load(page, tmp_path / "place.html")
        taken = lasso(page, cloud.xyz[heap > 0], "stockpile")
        edits = save(page, tmp_path / "heap.json")

    said = cli(*shlex.split(deliver_again.replace("$EDITS", edits.name)))
    assert "0 delivered, 0 already done, 2 remade" in said.out
    assert highest_terrain() < 0.01 and blunders_in(out) == []
    corrected = 0
    for name, own in (("west", is_west), ("east", ~is_west)):
        fields = read_cloud(out / f"laz/{name}.laz").fields
        np.testing.assert_allclose(fields["HeightAboveGround"], heap[own], atol=0.01)
        assert (fields["classification"][heap[own] > 0] == 23).all()
        corrected += (fields["classification"] == 23).sum()
    assert corrected == taken
    assert "stockpile" in (out / "report.html").read_text()
    assert_as_if_fresh(cli, out)
