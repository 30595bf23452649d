"""Scores as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any

from kpconv.metrics import Scores
from kpconv.progress import printable

_PANOPTIC_TITLES = {
    "pq": "PQ",
    "sq": "SQ",
    "rq": "RQ",
    "ap50": "AP50",
    "pq_things": "PQ of instances",
}


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left and the others to the right. Control characters are escaped."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def fraction(value: float | None) -> str:
    return "absent" if value is None else f"{value:.3f}"


def _title(key: str) -> str:
    if key in _PANOPTIC_TITLES:
        return _PANOPTIC_TITLES[key]
    return key.replace("miou", "mIoU").replace("rmse", "RMSE, m").replace("_", " ")


def format_spread(mean: dict[str, Any], deviation: dict[str, Any], runs: list[str]) -> str:
    rows = [[f"over {len(runs)} runs", "mean", "deviation"]]
    rows += [
        [name, fraction(iou), fraction(deviation["iou"][name])] for name, iou in mean["iou"].items()
    ]
    rows.append([""] * 3)
    rows += [
        [_title(k), fraction(v), fraction(deviation[k])] for k, v in mean.items() if k != "iou"
    ]
    return f"{printable(', '.join(runs))}\n{format_table(rows)}"


def format_scores(scores: Scores) -> str:
    counts = scores.confusion.sum(axis=1)
    rows = [["class", "IoU", "count"]]
    for (name, iou), count in zip(scores.iou.items(), counts, strict=True):
        rows.append([name, fraction(iou), f"{count:,}"])
    rows.append([""] * 3)
    rows += [[_title(key), fraction(value), ""] for key, value in scores.totals.items()]
    files = _format_files(scores.details.get("files", []))
    panoptic = _format_panoptic(scores.details.get("panoptic", {}))
    return "\n".join(filter(None, [files, panoptic, format_table(rows), scores.protocol]))


def _format_panoptic(by_class: dict[str, dict[str, float]]) -> str:
    keys = ("pq", "sq", "rq", "ap50")
    rows = [
        [name, *(fraction(own[key]) if key in own else "" for key in keys)]
        for name, own in by_class.items()
    ]
    return format_table([["class", *map(_title, keys)], *rows]) + "\n" if rows else ""


def _format_files(files: list[dict[str, Any]]) -> str:
    if len(files) < 2:
        return ""
    keys = [key for key in ("miou", "accuracy", "ground_error", "terrain_rmse") if key in files[0]]
    rows = [[file["path"], *(fraction(file[key]) for key in keys)] for file in files]
    return format_table([["file", *map(_title, keys)], *rows]) + "\n"


def format_places(places: Sequence[Mapping[str, Any]]) -> str:
    """Each with the command that opens it."""
    lines = [""]
    for rank, place in enumerate(places, 1):
        lines += [f"{rank:2}. {place['description']}", f"    {place['command']}"]
    return "\n".join(map(printable, lines))


def format_changes(changes: Mapping[tuple[int, int], int]) -> str:
    """Points by their old code (rows) and their new one (columns)."""
    olds, news = (sorted(set(codes)) for codes in zip(*changes, strict=True))
    rows = [[str(old), *(f"{changes.get((old, new), 0):,}" for new in news)] for old in olds]
    return format_table([["old \\ new", *map(str, news)], *rows])
