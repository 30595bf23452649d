"""Runs the manual's examples, on simulated tiles and with the training cut short."""

import importlib
import re
import runpy
import shlex
import shutil
import sys

import pytest
from helpers import ROOT, python

import kpconv

pytestmark = pytest.mark.slow

# Lines with a [placeholder] are usage, not examples.
EXAMPLE = re.compile(
    r"^```python\n(?P<code>(?s:.*?))^```"
    r"|^(?:    )?(?P<line>(?:kpconv [a-z]+|python \w+/)[^[`\n]*)$",
    re.MULTILINE,
)
NEEDS_REAL_DATA = ("benchmarks/", "$DATA", "$EDITS")


def examples_in(page):
    text = page.read_text().replace("\\\n", "")
    blocks = "\n".join(re.findall(r"^```(?s:.*?)^```|^    .*", text, re.MULTILINE))
    return [
        found
        for found in EXAMPLE.finditer(blocks)
        if not any(word in found[0] for word in NEEDS_REAL_DATA)
    ]


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_in(page)
]


def test_the_examples_are_found():
    assert {"README.md", "python.md", "training.md", "viewing.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, cli, survey, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KPCONV_CACHE", str(tmp_path / "cache"))
    shutil.copytree(survey, "tiles")
    shutil.copy(survey / "val/c.laz", "tile.laz")
    if "--out results/town" not in page.read_text():
        shutil.copytree(trained, "results/town")

    def run_script(arguments):
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")

    for example in examples_in(page):
        if example["code"]:
            exec(re.sub(r"minutes=\d+", "minutes=0.01", example["code"]), {})
            continue
        program, *arguments = shlex.split(example["line"], comments=True)
        if arguments[0].startswith("train") and "--resume" not in arguments:
            arguments += ["--minutes", "0.01"]
        cli(*arguments, **({"program": run_script} if program == "python" else {}))


@pytest.mark.parametrize(
    ("name", "length", "words"),
    [
        ("own_loss", 0.02, "mIoU"),
        ("regression", 0.02, "mean error"),
        ("own_data_set", 5, "accuracy"),
        ("mixed_crops", 0.02, "mIoU"),
        ("pretraining", 3, "pretrained: mIoU"),
    ],
)
def test_an_example_runs(name, length, words, survey, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(survey), str(tmp_path / "out"), str(length)])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert re.search(rf"{words} \d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_public_names_alone(script):
    text = script.read_text()
    assert len(text.splitlines()) < 60
    public = {*kpconv.__all__, "nn", "geometry", "products"}
    assert set(re.findall(r"kpconv\.(\w+)", text)) <= public
    for module, names in re.findall(r"^from (kpconv\S*) import (.*)", text, re.MULTILINE):
        assert set(names.split(", ")) <= set(importlib.import_module(module).__all__)


def test_an_examples_block_is_trained_saved_and_used_in_a_new_process(cli, survey, tmp_path):
    script, run, out = ROOT / "examples/attention.py", tmp_path / "run", tmp_path / "c.laz"
    assert "mIoU" in python(script, survey, run, 0.05).stdout
    command = "predict", run, survey / "val/c.laz", "--out", out
    assert "kpconv --import attention" in cli(*command, status=2).err
    python("-m", "kpconv", "--import", "attention", *command, cwd=script.parent)
    assert len(kpconv.read_cloud(out).fields["preds"]) == len(kpconv.read_cloud(command[2]))
