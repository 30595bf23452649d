"""What differs between runs, and which of them may be averaged."""

import json
from collections.abc import Sequence
from typing import Any

Settings = dict[str, Any]

_OF_NO_EFFECT = {"checkpoint_every", "tensorboard", "report_memory", "save_kernel_points"}
_OF_NO_EFFECT |= {"val_classes", "check_up", "check_airborne"}
_LONGEST = 60  # characters of a value in a table


def differences(runs: Sequence[Settings]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all, with its value in each."""
    names = dict.fromkeys(name for run in runs for name in run if name not in _OF_NO_EFFECT)
    values = {name: [run.get(name) for run in runs] for name in names}
    return {name: each for name, each in values.items() if any(v != each[0] for v in each)}


def repeats(runs: Sequence[Settings]) -> list[list[int]]:
    """The numbers of the runs, in groups that differ only in their seed. Unknown ones are alone."""
    differing, groups = differences(runs), dict[str, list[int]]()
    for number, run in enumerate(runs):
        own = [each[number] for name, each in differing.items() if name != "seed"]
        groups.setdefault(json.dumps(own if run else number), []).append(number)
    return list(groups.values())


def difference_rows(names: Sequence[str], runs: Sequence[Settings]) -> list[list[str]]:
    """A table with a heading; no rows at all if nothing differs."""
    rows = [[name, *_shorten(each)] for name, each in differences(runs).items()]
    return [["setting", *names], *rows] if rows else []


def _shorten(values: list[Any]) -> list[str]:
    """A long value is shown from where it starts to differ."""
    texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    alike = next((n for n, each in enumerate(zip(*texts, strict=False)) if len(set(each)) > 1), 0)
    start = max(alike - 10, 0) if max(map(len, texts)) > _LONGEST else 0
    return [
        "..." * (start > 0)
        + text[start : start + _LONGEST]
        + "..." * (len(text) > start + _LONGEST)
        for text in texts
    ]
