"""One page about one run or several: their curves, and where each model goes wrong."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from kpconv.batch import IGNORED
from kpconv.data.cells import Cells, Role, refuse_own_labels
from kpconv.data.crops import Crop
from kpconv.data.labels import allowed_classes, class_of_the_rest
from kpconv.data.source import Source
from kpconv.errors import KPConvError
from kpconv.geometry import grid_subsample
from kpconv.inference.labelling import Labelling
from kpconv.inference.predictor import load_engine
from kpconv.metrics import Scores
from kpconv.model.loading import load_checkpoint
from kpconv.progress import duration
from kpconv.report.colors import label_layers
from kpconv.report.comparison import difference_rows, repeats
from kpconv.report.curves import History, draw_classes, draw_convergence, read_histories
from kpconv.report.page import image, row, save_page, table
from kpconv.report.picture import check_target, draw_layers
from kpconv.report.tables import fraction
from kpconv.scoring.tester import Judge, scored_sources
from kpconv.settings.data import PATHS

_log = logging.getLogger(__name__)


def write_report(
    runs: Sequence[Path], out: Path, data: list[Path], device: str | None, scored: bool
) -> None:
    """Unless `scored`, no model is run. `data` stands in for each run's validation data."""
    check_target(out, ".html")
    histories = read_histories(runs)
    parts = [
        _overview(histories),
        *_comparison(histories),
        "<h2>Training</h2>",
        image(draw_convergence(histories), "Curves"),
    ]
    if by_class := draw_classes(histories):
        parts += ["<h2>Validation IoU of each class</h2>", image(by_class, "IoU by class")]
    for run, history in zip(runs, histories, strict=True) if scored else ():
        if len(history.val_losses) == 0:
            title = f"<h2>Mistakes of {escape(history.name)}</h2>"
            parts += [title, *_mistakes(run, data, device)]
    save_page(out, ", ".join(history.name for history in histories), parts)


def _overview(runs: Sequence[History]) -> str:
    rows = [
        row(
            ["Run", "Steps", "Time", "Steps a second", "Final loss", "Best mIoU", "Last mIoU"], "th"
        )
    ]
    for run in runs:
        steps, seconds, mious = len(run.losses), run.seconds.max(initial=0), run.mious
        cells = [f"{steps:,}", duration(seconds), f"{steps / seconds:.1f}" if seconds else ""]
        cells.append(f"{run.final_loss:.3f}" if steps else "")
        cells += [f"{mious.max():.3f}", f"{mious[-1]:.3f}"] if len(mious) else ["", ""]
        rows.append(row([run.name], "th") + row(cells))
    verdicts = "".join(f"<p><b>{escape(run.verdict())}</b></p>" for run in runs)
    return verdicts + table(rows) + "<p>These scores are of the crops sampled after each epoch.</p>"


def _comparison(runs: Sequence[History]) -> Iterator[str]:
    settings = [run.settings for run in runs]
    if rows := difference_rows([run.name for run in runs], _with_short_paths(settings)):
        yield "<h2>Settings that differ</h2>"
        yield table(
            [row(rows[0], "th"), *(row(each[:1], "th") + row(each[1:]) for each in rows[1:])]
        )
    for group in repeats(settings):
        scored = [runs[number] for number in group if len(runs[number].mious)]
        if len(last := [run.mious[-1] for run in scored]) > 1:
            yield (
                f"<p>{escape(', '.join(run.name for run in scored))} differ only in their seed. "
                f"Their last mIoU has a mean of {np.mean(last):.3f}, and a deviation of "
                f"{np.std(last, ddof=1):.3f}.</p>"
            )


def _with_short_paths(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A report is passed on, so a path keeps only as much of its end as tells it from the rest."""
    paths = {Path(path) for run in settings for name in PATHS for path in run.get(name, ())}

    def short(path: Path) -> str:
        others = {other.parts for other in paths - {path}}
        ends = (path.parts[-count:] for count in range(1, len(path.parts)))
        unique = (end for end in ends if all(parts[-len(end) :] != end for parts in others))
        return "/".join(next(unique, [path.name]))

    return [
        run | {name: [short(Path(path)) for path in run[name]] for name in PATHS & run.keys()}
        for run in settings
    ]


def _without_folders(text: str, run: Path, data: list[Path]) -> str:
    """Of each absolute path to the run or to its data, only the last name is left."""
    paths = [run, *data]
    with contextlib.suppress(KPConvError, OSError):
        config = load_checkpoint(run).config
        paths += [Path(path) for name in PATHS for path in getattr(config, name)]
    parents = {path.parent for path in paths if path.is_absolute() and len(path.parts) > 2}
    for parent in sorted(parents, reverse=True):
        text = text.replace(f"{parent}{os.sep}", "")
    return text


def _mistakes(run: Path, data: list[Path], device: str | None) -> Iterator[str]:
    try:
        scores, areas = find_mistakes(run, data, device)
    except (KPConvError, OSError) as error:
        _log.warning("The report has no mistakes of %s: %s", run, error)
        reason = _without_folders(str(error), run, data)
        yield f"<p>The model could not be run: {escape(reason)}</p>"
        return
    where = _without_folders(scores.protocol, run, data)
    yield (
        f"<p><b>mIoU {fraction(scores.miou)}</b>, accuracy {fraction(scores.accuracy)}, on every "
        f"point of {escape(where)}. A row is a true class, divided by prediction.</p>"
    )
    yield _confusion(scores)
    if placed := [area for area in areas if area.land is not None]:
        yield image(_draw_overview(placed), "Where the mistakes are")
    for number, area in enumerate(areas, 1):
        caption = f"{number}. {area.place}: {area.wrong:,} of {len(area.crop):,} cells are wrong"
        layers = label_layers(scores.names, area.predicted, area.crop.labels)
        yield f"<h3>{escape(caption)}</h3>"
        yield image(draw_layers(area.crop.points, layers, inches=3.7), caption)


def _draw_overview(areas: list["Area"]) -> Figure:
    """Each cloud from above, with its wrong cells in red and a numbered ring for each area."""
    lands = list({id(area.land): area.land for area in areas if area.land is not None}.values())
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, land in zip(figure.subplots(1, len(lands), squeeze=False)[0], lands, strict=True):
        for xy, color in ((land.some, "#c9ced6"), (land.wrong, "#e0112b")):
            axes.scatter(*xy.T, s=2, color=color, linewidths=0)
        for number, area in enumerate(areas, 1):
            if area.land is land:
                ring = {"boxstyle": "circle", "facecolor": "white"}
                axes.annotate(str(number), area.xy, bbox=ring, ha="center", va="center")
        axes.set_title(land.name, parse_math=False)
        axes.set_aspect("equal")
        axes.ticklabel_format(style="plain", useOffset=False)
        axes.locator_params(nbins=4)
    return figure


def _confusion(scores: Scores) -> str:
    rows = [row(["", *scores.names, "IoU", "Count"], "th")]
    for true, (name, iou) in enumerate(scores.iou.items()):
        counts, cells = scores.confusion[true], ""
        for predicted, count in enumerate(counts):
            share = count / max(counts.sum(), 1)
            color = (
                f"rgb({'46 140 90' if predicted == true else '224 17 43'} / {0.6 * share**0.6:.2f})"
            )
            cells += f'<td style="background: {color}" title="{count:,}">{share:.1%}</td>'
        rows.append(row([name], "th") + cells + row([fraction(iou), f"{counts.sum():,}"]))
    return table(rows)


_AREAS = 3
_SECONDS = 60  # after which no further cloud is begun


class Land(NamedTuple):
    """A cloud from above, in its file's own coordinates."""

    name: str
    some: np.ndarray
    wrong: np.ndarray


@dataclass(frozen=True)
class Area:
    place: str
    xy: tuple[float, float]
    land: Land | None  # none for a shape
    crop: Crop
    predicted: np.ndarray

    @property
    def wrong(self) -> int:
        return int(((self.crop.labels >= 0) & (self.crop.labels != self.predicted)).sum())


def find_mistakes(model: Path, data: list[Path], device: str | None) -> tuple[Scores, list[Area]]:
    """Scores as `kpconv test` gives them, and the crops with the most wrong cells."""
    engine = load_engine(model, device, {}, on_own_data=not data)
    sources, where = scored_sources(model, engine, data, votes=1)
    judge, start = Judge(engine.task), time.monotonic()
    areas: list[Area] = []
    done = 0
    for number in np.random.default_rng(0).permutation(len(sources)):
        labelling = engine.label(sources[number], votes=1, labelled=sources[number].labelled)
        refuse_own_labels(sources[number], labelling.counts)
        judge.add(sources[number], labelling)
        areas += _worst_areas(labelling, sources[number])
        areas = sorted(areas, key=lambda area: -area.wrong)[:_AREAS]
        done += 1
        if time.monotonic() - start > _SECONDS:
            break
    return replace(judge.scores(), protocol=f"{done:,} of {len(sources):,} clouds: {where}"), areas


def _worst_areas(labelling: Labelling, source: Source) -> list[Area]:
    cells, config = labelling.cells, labelling.task.config
    if len(cells) == 0:
        return []
    axes, predicted = config.crop_axes[:2], labelling.results.classes.astype(np.intp)
    # A partial label is shown as the prediction if it allows that, or else as its first class.
    allowed = allowed_classes(config)
    truth = np.where(
        allowed[cells.labels, predicted], predicted, allowed.argmax(axis=1)[cells.labels]
    )
    is_known = cells.labels >= 0
    if (rest := class_of_the_rest(labelling.counts.las_codes, config)) is not None:
        is_known &= cells.labels != rest
    cells = replace(cells, labels=np.where(is_known, truth, IGNORED))
    is_wrong = (cells.labels >= 0) & (cells.labels != predicted) & cells.owned
    wrong, own = cells.xyz[is_wrong], _in_own_coordinates(source, cells)
    some, bad = (xy[:: 1 + len(xy) // 30_000] for xy in (own[cells.owned], own[is_wrong]))
    land = Land(source.name, some, bad) if axes.any() else None
    squares = grid_subsample(wrong, config.crop_radius)
    centres, weights = squares.points, np.bincount(squares.inverse)
    areas: list[Area] = []
    while weights.any() and len(areas) < _AREAS:
        centre = centres[weights.argmax()]
        crop = cells.crop(0, centre, config)
        x, y = own[is_wrong][np.linalg.norm(wrong - centre, axis=1).argmin()].tolist()
        place = f"{source.name}, at x {x:.10g}, y {y:.10g}" if land else source.name
        areas.append(Area(place, (x, y), land, crop, predicted[crop.rows]))
        apart = np.linalg.norm((centres - centre)[:, :2] * axes, axis=1)
        weights[apart < 2 * config.crop_radius] = 0
    return areas


def _in_own_coordinates(source: Source, cells: Cells) -> np.ndarray:
    """(M, 2): the x and y of one of each cell's points, as the file has them."""
    xy = np.zeros((len(cells), 2))
    for points, xyz in source.positions():
        is_member = cells.point_roles[points] == Role.MEMBER
        xy[cells.point_cells[points][is_member]] = xyz[is_member, :2]
    return xy
