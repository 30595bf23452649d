"""The report of a delivery, and its list of places to look at.

They describe the whole folder, whichever calls and shards filled it.
"""

import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.io.ownership import (
    MANIFEST,
    REPORT,
    REVIEW,
    State,
    check_replaceable,
    content_of,
    set_aside,
    set_sidecars_aside,
    standing_of,
    write_output,
)
from kpconv.products.codes import is_standard, name_of_code
from kpconv.products.control import (
    OPEN,
    VEGETATED,
    ControlCheck,
    check_control,
    rms,
    standing_control,
)
from kpconv.products.facts import Facts
from kpconv.products.folder import RASTERS, DeliveryFolder
from kpconv.products.layers import OBJECTS
from kpconv.products.places import Entry, Found, rank_places, save_places
from kpconv.report.page import row, save_page, table
from kpconv.report.survey_maps import PALETTE, draw_maps, hillshade

__all__ = ["PALETTE", "check_report_name", "hillshade", "write_report"]

_log = logging.getLogger(__name__)

_MOST_PLACES = 30  # on the page


def check_report_name(folder: Path) -> None:
    """Refuse, before any work, a folder that is no delivery and has a file of the report's name."""
    if not ((folder / MANIFEST).exists() and DeliveryFolder(folder).names()):
        check_replaceable(folder / REPORT, folder / REVIEW, folder / OBJECTS, folder=folder)


def write_report(path: Path, names: list[str], control: Cloud | None) -> list[str]:
    """`names` are the tiles that this call was given. Returns lines to show the user."""
    folder = DeliveryFolder(path)
    held, failures = folder.tiles(), folder.failures()
    if not held:
        return []
    repeats, control = folder.repeats(held), standing_control(folder, control)
    tiles = {name: facts for name, facts in held.items() if name not in {*failures, *repeats}}
    places = _places_in(tiles)
    steps = _remarks_on_steps(places)
    remarks = [*_remarks(folder, {*names, *held, *failures}, held, failures, repeats), *steps]
    check = None if control is None else check_control(folder, held, control)

    parts = [f"<p>{escape(remark)}</p>" for remark in remarks]
    parts += draw_maps(folder, tiles, places[:_MOST_PLACES], check)
    parts += ["<h2>Places to look at</h2>", *_places(places)]
    parts += ["<h2>Vertical accuracy</h2>", *_accuracy(check)] if check else []
    parts += ["<h2>Classes</h2>", _classes(tiles), "<h2>Tiles</h2>", _tiles(tiles)]
    for file in (path / REVIEW, path / REPORT):
        if standing_of(file).state not in (State.ABSENT, State.UNCHANGED):
            set_aside(file, "may hold edits", file.suffix)
            set_sidecars_aside(file)
    crs = next(iter(held.values())).crs
    save_places(path / REVIEW, places, functools.partial(write_output, folder=path), crs)
    save_page(path / REPORT, f"Delivery {path.resolve().name}", parts, path)
    listed = f"{len(places):,} places to look at: {path / REVIEW}"
    objects = [f"Buildings, trees and water: {path / OBJECTS}"] if (path / OBJECTS).exists() else []
    findings = [*(check.summary() if check else ()), *steps]
    return [*findings, *objects, listed, f"The report: {path / REPORT}"]


def _remarks(
    folder: DeliveryFolder,
    every: set[str],
    held: dict[str, Facts],
    failures: dict[str, str],
    repeats: dict[str, str],
) -> Iterator[str]:
    counted = [facts.points for name, facts in held.items() if name not in {*failures, *repeats}]
    every = every - repeats.keys()
    yield f"{len(counted):,} of {len(every):,} tiles are delivered, with {sum(counted):,} points."
    for name, reason in failures.items():
        yield f"Failed: {reason}" + " The folder has its files from an earlier run." * (
            name in held
        )
    for old, new in repeats.items():
        remark = f"{old} is the same tile as {new}, and is not counted. Remove one of them."
        _log.warning("%s", remark)
        yield remark
    if waiting := sorted(every - {*held, *failures}):
        yield f"Not delivered yet: {', '.join(waiting)}."

    def is_edited(file: Path) -> bool:
        return standing_of(file, trust_time=True).state is State.EDITED

    corrected = [name for name in held if is_edited(folder.laz(name))]
    followed = [name for name in corrected if held[name].laz == content_of(folder.laz(name))]
    if followed:
        yield f"Corrected since they were labelled: {', '.join(followed)}."
    if rest := [name for name in corrected if name not in followed]:
        yield f"Corrected, but their rasters and counts do not follow yet: {', '.join(rest)}."
    rasters = (folder.raster(kind, name) for name in held for kind in RASTERS)
    if edited := [file.relative_to(folder.path).as_posix() for file in rasters if is_edited(file)]:
        yield f"Edited in another program, and left as they are: {', '.join(edited)}."


def _remarks_on_steps(places: Sequence[Entry]) -> list[str]:
    """No correction of the classes mends a step, so it is said first, whatever its rank."""
    steps = [entry for entry in places if entry.place.kind == "step"]
    if not steps:
        return []
    count = f"{len(steps):,} places, the worst" if len(steps) > 1 else "one place,"
    return [f"Flight strips disagree in {count} in {steps[0].file}. {steps[0].place.description}"]


def _places_in(tiles: dict[str, Facts]) -> list[Entry]:
    """Tiles that overlap have the same blunders and steps, and each is listed once."""
    found = {
        (place.kind, place.x, place.y, place.cost): Found(
            place, name, facts.crs, facts.scales[0], ("laz",)
        )
        for name, facts in tiles.items()
        for place in (*facts.blunders, *facts.steps, *facts.doubts)
    }
    return rank_places(list(found.values()))


def _places(places: Sequence[Entry]) -> Iterator[str]:
    yield (
        f"<p>The costliest of the {len(places):,} in {REVIEW}. A bump, a pit or a step costs its "
        "area times the square of its height, and a doubt the square metres that are likely wrong. "
        "Coordinates are in the files' own units. Run a command in this folder to open its place."
        "</p>"
    )
    heading = row(["Place", "Tile", "x", "y", "Cost"], "th") + _words("What is there", tag="th")
    rows = [
        f'<tr id="place-{rank}">{row([str(rank)], "th")}'
        + row([tile, f"{place.x:.1f}", f"{place.y:.1f}", f"{place.cost:,g}"])
        + f"{_words(place.description, f'<code>{escape(command)}</code>')}</tr>"
        for rank, (place, tile, _, command) in enumerate(places[:_MOST_PLACES], 1)
    ]
    yield f"<div><table><tr>{heading}</tr>{''.join(rows)}</table></div>" if rows else "<p>None.</p>"


def _words(text: str, markup: str = "", tag: str = "td") -> str:
    """A cell that may wrap."""
    return f'<{tag} class="words">{escape(text)}{markup}</{tag}>'


def _table_of(titles: list[str], rows: list[list[str]]) -> str:
    return table([row(titles, "th"), *(row(cells[:1], "th") + row(cells[1:]) for cells in rows)])


def _accuracy(check: ControlCheck) -> Iterator[str]:
    yield from (f"<p>{escape(line)}</p>" for line in check.summary())
    groups = {"Open (NVA)": OPEN, "Vegetated (VVA)": VEGETATED, "All": None}
    rows = []
    for title, cover in groups.items():
        if len(errors := check.errors_in(cover)) and not check.has_other_unit:
            spreads = rms(errors), errors.std(), np.percentile(np.abs(errors), 95)
            signed = errors.mean(), np.median(errors), errors.min(), errors.max()
            cells = [*(f"{value:.3f}" for value in spreads), *(f"{v:+.3f}" for v in signed)]
            rows.append([title, f"{len(errors):,}", *cells])
    if rows:
        titles = ["RMSE", "Deviation", "95th percentile", "Mean", "Median", "Lowest", "Highest"]
        yield _table_of(["Ground", "Points", *titles], rows)
        if judged := np.count_nonzero(check.covers) - check.stated:
            yield f"<p>The file gives no cover for {judged:,} points, so the canopy decided it.</p>"
        yield (
            "<p>The figures leave out the error of the survey itself, which the ASPRS standard "
            "of 2023 adds in quadrature.</p>"
        )
    rows = []
    for number in np.argsort(-np.abs(check.errors), kind="stable"):
        error, xyz = check.errors[number], (f"{value:.3f}" for value in check.xyz[number])
        finding = "no terrain here" if np.isnan(error) else f"{error:+.3f}"
        rows.append([check.names[number], *xyz, str(check.covers[number]), finding])
    yield _table_of(["Name", "x", "y", "Surveyed z", "Cover", "Terrain less that"], rows)


def _classes(tiles: dict[str, Facts]) -> str:
    total = sum((Counter(facts.counts) for facts in tiles.values()), Counter[int]())
    names = {code: name for facts in tiles.values() for code, name in facts.names.items()}
    kept = {code for facts in tiles.values() for code in facts.kept}

    def meaning(code: int) -> str:
        if is_standard(code) or code in names:
            return name_of_code(code, names)
        origin = "The supplier's own code, kept as it came" if code in kept else "Not the model's"
        return f"{origin}. LAS gives it no meaning."

    rows = [
        row([str(code)], "th") + _words(meaning(code)) + row([f"{n:,}", f"{n / total.total():.1%}"])
        for code, n in sorted(total.items())
    ]
    heading = row(["Code"], "th") + _words("Class", tag="th") + row(["Points", "Share"], "th")
    return table([heading, *rows])


def _tiles(tiles: dict[str, Facts]) -> str:
    """The counts wrap, since a survey may have more codes than a page has room for columns."""
    rows = [row(["Tile", "Points/m²", "Points"], "th") + _words("Points of each code", tag="th")]
    for name, facts in tiles.items():
        counts = (
            f"<span><strong>{c}</strong>: {n:,}</span>" for c, n in sorted(facts.counts.items())
        )
        numbers = row([f"{facts.density:.1f}", f"{facts.points:,}"])
        rows.append(row([name], "th") + numbers + _words("", " ".join(counts)))
    return table(rows)
