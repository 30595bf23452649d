"""Holds the manual and the public surface against the code."""

import importlib
import pkgutil
import re

from helpers import ROOT

import kpconv
from kpconv import Config
from kpconv.model._original import SETTING_NAMES
from kpconv.model._settings_file import read_settings


def test_the_settings_page_lists_every_setting():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(set(rows) & set(Config.model_fields)) == sorted(Config.model_fields)


def test_the_example_settings_are_valid():
    assert Config(**read_settings(ROOT / "datasets/example.yaml")).classes["vegetation"] == [
        5,
        3,
        4,
    ]


def test_the_table_of_the_originals_names_is_true():
    page = (ROOT / "docs/from-the-original.md").read_text()
    assert all(
        f"| `{theirs}` | `{ours}`" in page
        for theirs, ours in SETTING_NAMES.items()
        if theirs != ours
    )


def test_the_python_page_lists_the_whole_public_surface():
    page = (ROOT / "docs/python.md").read_text()
    names = [
        module.name
        for module in pkgutil.iter_modules(kpconv.__path__, "kpconv.")
        if "._" not in module.name
    ]
    for module in [kpconv, *map(importlib.import_module, names)]:
        for name in getattr(module, "__all__", []):
            assert getattr(module, name)
            assert re.search(rf"`{name}\b", page), f"{module.__name__}.{name}"
