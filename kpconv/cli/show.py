"""The commands that describe things: inspect, view, report, cache and doctor."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import options
from kpconv.cli.console import print_json
from kpconv.errors import DataError


def inspect(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or models.")],
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Say what clouds, predictions or models hold, and what would go wrong in training."""
    from kpconv.report.inspection import inspect_paths
    from kpconv.report.inspection_text import format_inspection

    inspection = inspect_paths(paths, options.reading_config(classes, label_field, overrides))
    errors = [file["error"] for file in inspection["files"] if "error" in file]
    if len(errors) < len(inspection["files"]) + len(inspection["models"]):
        if json:
            print_json(inspection)
        else:
            typer.echo(format_inspection(inspection))
    if errors:
        raise DataError("\n".join(errors))


def view(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="Clouds, predictions, folders of them, or a delivery."),
    ],
    out: Annotated[
        Path, Option(metavar="X.html|X.png", help="The page or the picture to write.")
    ] = Path("view.html"),
    color: Annotated[
        str,
        Option(
            metavar="A,B",
            help="Only these: prediction, truth, error, confidence, intensity, height, rgb.",
        ),
    ] = "",
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    overrides: options.Overrides = None,
    box: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="XMIN YMIN XMAX YMAX", help="Only this part, in the files' own units."),
    ] = None,
) -> None:
    """Draw clouds, as a page to explore and correct offline or as a picture."""
    from kpconv.report.viewer import view_file

    config = options.reading_config(classes, label_field, overrides)
    typer.echo(f"Wrote {out}: {view_file(paths, out, config, options.listed(color), box)}")


def report(
    runs: options.Runs,
    out: Annotated[Path, Option(metavar="X.html", help="The page to write.")] = Path("report.html"),
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help="In place of the runs' validation data.")
    ] = None,
    mistakes: Annotated[
        bool, Option(help="Run each model, for its confusion matrix and its worst areas.")
    ] = True,
    device: options.Device = None,
) -> None:
    """Write one page that compares runs: their curves, their scores and their mistakes."""
    from kpconv.report.run_report import write_report

    write_report(runs, out, data or [], device, mistakes)
    typer.echo(f"Wrote {out}")


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove it; it is rebuilt on demand.")] = False,
) -> None:
    """Show where subsampled clouds are kept, and their size."""
    from kpconv.data.cache import cache_files, describe_cache

    if clear:
        for file in cache_files():
            file.unlink(missing_ok=True)
    typer.echo(describe_cache())


def doctor(
    bench: Annotated[
        bool, Option("--bench", help="Also time a training step, fused and in plain torch.")
    ] = False,
    device: options.Device = None,
) -> None:
    """Show which back ends are live, and check each against the reference."""
    from kpconv.doctor.installation import check_installation

    all_well = True
    for name, finding, is_fault in check_installation():
        typer.echo(f"{name:14}{'FAULT: ' * is_fault}{finding}")
        all_well &= not is_fault
    if bench:
        from kpconv.doctor.timing import HEADING, compare_paths
        from kpconv.report.tables import format_table
        from kpconv.runtime import choose_device

        rows, agreements = zip(*compare_paths(chosen := choose_device(device)), strict=True)
        typer.echo(
            f"\nA forward and a backward pass on {chosen}:\n{format_table([HEADING, *rows])}"
        )
        all_well &= all(agreements)
    raise typer.Exit(0 if all_well else 1)
