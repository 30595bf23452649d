import contextlib

import pytest
from viewing import chromium, load, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def new_page(browser):
    with contextlib.ExitStack() as pages:
        yield lambda: pages.enter_context(watched_page(browser))


@pytest.fixture
def visit(new_page):
    page = new_page()
    return lambda path: page.goto(path.as_uri()) and page


@pytest.fixture
def view(new_page, cli, tmp_path):
    def open_page(*arguments):
        cli("view", *arguments, "--out", tmp_path / "tile.html")
        return load(new_page(), tmp_path / "tile.html")

    return open_page
