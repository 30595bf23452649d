"""Scores as plain text."""

from collections.abc import Sequence

from kpconv.metrics import Scores


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left and the others to the right. Control characters are escaped."""
    cells = [
        ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in x) for x in r] for r in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def fraction(value: float | None) -> str:
    return "absent" if value is None else f"{value:.3f}"


def score_rows(scores: Scores) -> dict[str, float | None]:
    """The scores over all classes, by the names that people read."""
    rows = {"mIoU": scores.miou, "accuracy": scores.accuracy, "mean accuracy": scores.mean_accuracy}
    for key, name in (("instance_miou", "instance mIoU"), ("category_miou", "category mIoU")):
        if key in scores.details:
            rows[name] = scores.details[key]
    return rows


def format_scores(scores: Scores) -> str:
    counts = scores.confusion.sum(axis=1)
    rows = [["class", "IoU", "count"]]
    for (name, iou), count in zip(scores.iou.items(), counts, strict=True):
        rows.append([name, fraction(iou), f"{count:,}"])
    rows.append([""] * 3)
    rows += [[name, fraction(value), ""] for name, value in score_rows(scores).items()]
    return "\n".join(filter(None, [format_table(rows), scores.protocol]))
