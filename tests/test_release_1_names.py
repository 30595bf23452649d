"""A program written against release 1 keeps working: its names, arguments, settings and flags.

release_1.json is what `describe_release` gave at that release. It is never edited.
"""

import importlib
import inspect
import json
import re
import runpy
import sys
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
from helpers import ROOT

import kpconv
from kpconv import nn

RELEASE = json.loads((ROOT / "tests/release_1.json").read_text())


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def parameters_of(function):
    """Each as its name, its kind and its default."""
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def examples(folder):
    """An object of each class whose constructor sets attributes."""
    config = kpconv.Config(classes=["a", "b"], network="kpconv", width=8)
    net = nn.KPFCNN(config)
    return {
        "kpconv.Cloud": kpconv.Cloud(np.zeros((1, 3))),
        "kpconv.ModelTrainer": kpconv.ModelTrainer(net, config, out=folder),
        "kpconv.Predictor": kpconv.Predictor("aerial"),
        "kpconv.nn.KPConv": nn.KPConv(1, 1, radius=1, deformable=True),
        "kpconv.nn.KPConvD": nn.KPConvD(4, radius=1),
        "kpconv.nn.KPConvX": nn.KPConvX(4, radius=1),
        "kpconv.nn.KPFCNN": net,
        "kpconv.nn.KPCNN": nn.KPCNN(kpconv.Config(classes=["a", "b"], task="classification")),
    }


def describe_class(kind, example=None):
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("kpconv")]
    inherited = {name for base in foreign for name in dir(base)} - {"forward"}
    names = {*dir(kind if example is None else example), *getattr(kind, "__dataclass_fields__", ())}
    members = {
        name: parameters_of(member)
        if inspect.isfunction(member := inspect.getattr_static(kind, name, None))
        else []
        for name in sorted(names - inherited)
        if not name.startswith("_")
    }
    for name in ("__init__", "__len__", "__getitem__"):
        if inspect.isfunction(method := getattr(kind, name, None)):
            members[name] = parameters_of(method)
    bases = [base.__name__ for base in kind.__mro__[1:] if not base.__name__.startswith("_")]
    return {"bases": bases, "members": members}


def choices_of(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def describe_command(cli, command):
    """From its help: the positional arguments and the flags."""

    def script(arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [command, *arguments])
            runpy.run_path(str(ROOT / command), run_name="__main__")

    is_script = command.endswith(".py")
    text = (cli("--help", program=script) if is_script else cli(command, "--help")).out
    usage = " ".join(text.split("\n\n")[0].split())
    lines = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return {
        "arguments": usage.partition("[OPTIONS]")[2].split(),
        "flags": [flag for line in lines for flag in re.findall(r"--[\w-]+", line)],
    }


def describe_release(paths, commands, cli, folder):
    objects, instances = {path: find(path) for path in paths}, examples(folder)
    return {
        "functions": {p: parameters_of(o) for p, o in objects.items() if not inspect.isclass(o)},
        "classes": {
            p: describe_class(o, instances.get(p)) for p, o in objects.items() if inspect.isclass(o)
        },
        "settings": {n: choices_of(f.annotation) for n, f in kpconv.Config.model_fields.items()},
        "commands": {command: describe_command(cli, command) for command in commands},
    }


@pytest.fixture(scope="module")
def today(cli, tmp_path_factory):
    paths = [*RELEASE["functions"], *RELEASE["classes"]]
    return describe_release(paths, RELEASE["commands"], cli, tmp_path_factory.mktemp("run"))


def assert_old_calls_work(new, old):
    """Every old argument is where it was, with its default, and every new one is optional.

    `votes=None` is 1 for every setting that release 1 had; test_protocols.py holds it to that.
    """
    new = [[name, kind, "1" if (name, d) == ("votes", "None") else d] for name, kind, d in new]
    positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    added = [parameter for parameter in new if parameter not in old]
    assert [name for name, kind, default in added if default == "required"] == []


@pytest.mark.parametrize("path", RELEASE["functions"])
def test_a_function_takes_its_arguments(today, path):
    assert_old_calls_work(today["functions"][path], RELEASE["functions"][path])


@pytest.mark.parametrize("path", RELEASE["classes"])
def test_a_class_keeps_its_bases_and_its_members(today, path):
    old, new = RELEASE["classes"][path], today["classes"][path]
    assert set(old["bases"]) <= set(new["bases"])
    assert set(old["members"]) <= set(new["members"])
    for name, parameters in old["members"].items():
        assert_old_calls_work(new["members"][name], parameters)


def test_every_setting_keeps_its_name_and_its_choices(today):
    for name, choices in RELEASE["settings"].items():
        assert set(choices) <= set(today["settings"][name]), name


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_keeps_its_arguments_and_its_flags(today, command):
    old, new = RELEASE["commands"][command], today["commands"][command]
    assert new["arguments"] == old["arguments"]
    assert set(old["flags"]) <= set(new["flags"])
