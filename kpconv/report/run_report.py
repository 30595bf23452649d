"""One page about one run or several: their curves, and where each model goes wrong."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path

import numpy as np

from kpconv.data.crops import Crop, crop_axes
from kpconv.data.labels import allowed_classes
from kpconv.errors import KPConvError
from kpconv.geometry import grid_subsample
from kpconv.inference.labelling import Labelling
from kpconv.inference.predictor import load_engine
from kpconv.inference.tester import refuse_own_labels, scored_sources
from kpconv.metrics import Scores
from kpconv.progress import duration
from kpconv.report.colors import label_layers
from kpconv.report.curves import History, draw_classes, draw_convergence, read_histories
from kpconv.report.page import image, row, save_page, table
from kpconv.report.picture import check_target, draw_layers
from kpconv.report.tables import fraction

_log = logging.getLogger(__name__)


def write_report(
    runs: Sequence[Path], out: Path, data: list[Path], device: str | None, scored: bool
) -> None:
    """Unless `scored`, no model is run. `data` stands in for each run's validation data."""
    check_target(out, ".html")
    histories = read_histories(runs)
    parts = [
        _overview(histories),
        "<h2>Training</h2>",
        image(draw_convergence(histories), "Curves"),
    ]
    if by_class := draw_classes(histories):
        parts += ["<h2>Validation IoU of each class</h2>", image(by_class, "IoU by class")]
    for run, history in zip(runs, histories, strict=True) if scored else ():
        parts += [f"<h2>Mistakes of {escape(history.name)}</h2>", *_mistakes(run, data, device)]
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
        cells.append(f"{run.losses[-50:].mean():.3f}" if steps else "")
        cells += [f"{mious.max():.3f}", f"{mious[-1]:.3f}"] if len(mious) else ["", ""]
        rows.append(row([run.name], "th") + row(cells))
    return table(rows) + "<p>These scores are of the crops sampled after each epoch.</p>"


def _mistakes(run: Path, data: list[Path], device: str | None) -> Iterator[str]:
    try:
        scores, areas = find_mistakes(run, data, device)
    except (KPConvError, OSError) as error:
        _log.warning("The report has no mistakes of %s: %s", run, error)
        yield f"<p>The model could not be run: {escape(str(error))}</p>"
        return
    yield (
        f"<p><b>mIoU {fraction(scores.miou)}</b>, accuracy {fraction(scores.accuracy)}, on every "
        f"point of {escape(scores.protocol)}. A row is a true class, divided by prediction.</p>"
    )
    yield _confusion(scores)
    for area in areas:
        caption = f"{area.place}: {area.wrong:,} of {len(area.crop):,} cells are wrong"
        layers = label_layers(scores.names, area.predicted, area.crop.labels)
        yield f"<h3>{escape(caption)}</h3>"
        yield image(draw_layers(area.crop.points, layers, inches=3.7), caption)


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


@dataclass(frozen=True)
class Area:
    place: str
    crop: Crop
    predicted: np.ndarray

    @property
    def wrong(self) -> int:
        return int(((self.crop.labels >= 0) & (self.crop.labels != self.predicted)).sum())


def find_mistakes(model: Path, data: list[Path], device: str | None) -> tuple[Scores, list[Area]]:
    """Scores as `kpconv test` gives them, and the crops with the most wrong cells."""
    engine = load_engine(model, device, {}, on_own_data=not data)
    sources, where = scored_sources(model, engine.config, data)
    tally, start = engine.task.tally_type(engine.config), time.monotonic()
    areas: list[Area] = []
    done = 0
    for number in np.random.default_rng(0).permutation(len(sources)):
        labelling = engine.label(sources[number], votes=1, labelled=sources[number].labelled)
        refuse_own_labels(sources[number], labelling)
        labelling.add_to(tally)
        areas += _worst_areas(labelling, sources[number].name)
        areas = sorted(areas, key=lambda area: -area.wrong)[:_AREAS]
        done += 1
        if time.monotonic() - start > _SECONDS:
            break
    return replace(tally.scores(), protocol=f"{done:,} of {len(sources):,} clouds: {where}"), areas


def _worst_areas(labelling: Labelling, name: str) -> list[Area]:
    cells, config = labelling.cells, labelling.task.config
    if len(cells) == 0:
        return []
    groups, axes = labelling.task.scored_together(len(cells)), crop_axes(config)[:2]
    predicted = np.concatenate(
        [labelling.task.decide(labelling.votes[s], cells.labels[s]) for s in groups]
    )
    # A partial label is shown as the prediction if it allows that, or else as its first class.
    allowed = allowed_classes(config)
    truth = np.where(
        allowed[cells.labels, predicted], predicted, allowed.argmax(axis=1)[cells.labels]
    )
    cells = replace(cells, labels=np.where(cells.labels >= 0, truth, cells.labels))
    wrong = cells.xyz[(cells.labels >= 0) & (cells.labels != predicted)]
    squares = grid_subsample(wrong, config.crop_radius)
    centres, weights = squares.points, np.bincount(squares.inverse)
    areas: list[Area] = []
    while weights.any() and len(areas) < _AREAS:
        centre = centres[weights.argmax()]
        crop = cells.crop(0, centre, config)
        place = f", at x {centre[0]:.1f} m, y {centre[1]:.1f} m" if axes.any() else ""
        areas.append(Area(name + place, crop, predicted[crop.rows]))
        apart = np.linalg.norm((centres - centre)[:, :2] * axes, axis=1)
        weights[apart < 2 * config.crop_radius] = 0
    return areas
