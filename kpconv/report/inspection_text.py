"""An inspection, for people to read."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from kpconv.metrics import Scores, pool_scores
from kpconv.progress import printable
from kpconv.report.tables import format_scores, format_table

Facts = dict[str, Any]


def format_inspection(inspection: Facts) -> str:
    files = [file for file in inspection["files"] if "error" not in file]
    parts = [*map(_model, inspection["models"]), *map(_file, files)]
    if len(files) > 1:
        parts.append(f"{len(files):,} files, {sum(file['points'] for file in files):,} points")
    parts += _classes(files)
    if inspection["settings"]:
        parts.append(_block("`kpconv train` would choose", _settings(inspection["settings"])))
    if inspection["problems"]:
        lines = [f"  - {printable(problem)}" for problem in inspection["problems"]]
        parts.append("\n".join(["Look out for", *lines]))
    return "\n\n".join(parts)


def _block(title: str, rows: dict[str, Any]) -> str:
    lines = [f"  {name:13}{value}" for name, value in rows.items() if value is not None]
    return "\n".join(map(printable, [title, *lines]))


def _settings(facts: Facts) -> dict[str, Any]:
    classes = [f"{name}={','.join(map(str, codes))}" for name, codes in facts["classes"].items()]
    lists = {"classes": "  ".join(classes), "features": ",".join(facts["features"])}
    return lists | {name: facts[name] for name in ("cell_size", "crop_radius", "network")}


def _model(model: Facts) -> str:
    parameters, score = model["parameters"], model["score"]
    rows = {"task": model["task"], "dataset": model["dataset"], **_settings(model)}
    if density := model["trained_density"]:
        rows["trained on"] = "{:g} to {:g} points a square metre".format(*density)
    rows["size"] = f"{model['bytes'] / 1e6:.1f} MB" + (
        f", {parameters:,} parameters" if parameters else ""
    )
    rows["weights"] = model["weights"]
    rows["score"] = "not recorded" if score is None else f"{score:.3f} on its last validation crops"
    return _block(model["path"], rows | {"card": model["card"]})


def _file(file: Facts) -> str:
    rows = {"points": f"{file['points']:,}"}
    if file["density"]:
        rows["points"] += (
            f", about {file['density']:,.{1 if file['density'] < 100 else 0}f} a square metre"
        )
    if extent := file["extent"]:
        sides = " x ".join(f"{side:,.1f}" for side in np.subtract(extent["max"], extent["min"]))
        rows["extent"] = f"{sides}, from ({', '.join(f'{low:.2f}' for low in extent['min'])})"
    rows |= {"CRS": file["crs"] or "none stated", "fields": ", ".join(file["fields"]) or "none"}
    for place in file["places"]:
        rows[f"place {place['rank']}"] = "{x:.1f}, {y:.1f}: {description}".format(**place)
    return _block(file["path"], rows)


def _classes(files: list[Facts]) -> list[str]:
    """Over all the files: the counts, and the scores of those that share their classes."""
    columns: dict[str, Counter[str]] = {"labelled": Counter(), "predicted": Counter()}
    scored: dict[tuple[str, ...], list[Scores]] = {}
    for file in files:
        columns["labelled"].update(file["classes"])
        columns["predicted"].update(file["predicted"])
        if scores := file["scores"]:
            names = tuple(scores["iou"])
            partial = np.array(scores["partial"]) if "partial" in scores else None
            own = Scores(list(names), np.array(scores["confusion"]), partial=partial)
            scored.setdefault(names, []).append(own)
    columns = {title: counts for title, counts in columns.items() if counts.total()}
    rows = [["class", *(cell for title in columns for cell in (title, ""))]]
    for name in dict.fromkeys(name for counts in columns.values() for name in counts):
        pairs = [(f"{c[name]:,}", f"{c[name] / c.total():.1%}") for c in columns.values()]
        rows.append([name, *(cell for pair in pairs for cell in pair)])
    tables = [format_scores(replace(pool_scores(each), protocol="")) for each in scored.values()]
    return [format_table(rows), *tables] if columns else []
