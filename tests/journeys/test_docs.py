"""Holds the manual and the public surface against the code."""

import importlib
import inspect
import re

from helpers import ROOT

from kpconv import Config
from kpconv.model.original import SETTING_NAMES
from kpconv.model.settings_file import read_settings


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


def public_objects():
    table = (ROOT / "docs/python.md").read_text().partition("## All names")[2]
    for modules, listed in re.findall(r"^\| (`kpconv.*?) \| (.*) \|$", table, re.MULTILINE):
        for module in map(importlib.import_module, re.findall(r"[\w.]+", modules)):
            for name in module.__all__:
                yield name, getattr(module, name), listed


def test_the_python_page_lists_every_name_of_its_modules():
    found = list(public_objects())
    assert len(found) > 40
    assert [name for name, _, listed in found if f"`{name}`" not in listed] == []


def test_every_public_docstring_explains_each_argument():
    functions = {}
    for name, value, _ in public_objects():
        functions[name] = value
        for member, function in vars(value).items() if inspect.isclass(value) else ():
            function = getattr(function, "fget", function)
            if inspect.isfunction(function) and not member.startswith(("_", "extra_repr")):
                functions[f"{name}.{member}"] = function
    for name, function in functions.items():
        assert function.__doc__, name
        if name != "Config" and not name.endswith("Error"):
            for argument in inspect.signature(function).parameters.keys() - {"self"}:
                is_private = argument.startswith("_")
                assert is_private or f"{argument}: " in function.__doc__, f"{name}: {argument}"
