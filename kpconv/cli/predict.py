"""The commands that label and score: predict, deliver, apply, test and export."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from kpconv.cli import options
from kpconv.cli.console import print_json
from kpconv.cluster import choose_shard, finishing_together
from kpconv.errors import DataError, SettingsError

if TYPE_CHECKING:
    from kpconv.inference.driver import CodeChanges
    from kpconv.inference.engine import Engine

Clouds = Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders of them.")]
_KEEP_HELP = (
    "The file's own codes to leave alone, or none. Noise stays unless it is none. "
    "By default, those that the model does not cover."
)
Shard = Annotated[
    str | None,
    Option(
        metavar="I/N",
        help="Take the Ith of N shares of the files (0 is the first). "
        "By default, torchrun's rank or Slurm's array index.",
    ),
]


@finishing_together()
def predict(
    model: options.Model,
    paths: Clouds,
    out: Annotated[Path, Option(metavar="FILE_OR_DIR", help="A file, or a folder for several.")],
    votes: options.Votes = 1,
    into: Annotated[
        str | None,
        Option(
            metavar="FIELD", help="Also write the classes to this field, such as classification."
        ),
    ] = None,
    keep: Annotated[str | None, Option(metavar="CODES", help=_KEEP_HELP)] = None,
    extra: Annotated[
        str,
        Option(
            metavar="A,B",
            help="Fields to add: preds, confidence, probabilities, a head's name; or none.",
        ),
    ] = "preds,confidence",
    shard: Shard = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
) -> None:
    """Write point clouds again with a class and a confidence for every point."""
    from kpconv.inference.driver import Run, label_files
    from kpconv.inference.folders import FolderRun, names_one_file, pair_outputs
    from kpconv.inference.output_fields import output_for

    engine = _load_engine(model, device, options.parse_overrides(overrides))
    output = output_for(engine, options.listed(extra), into, _codes(keep))
    if names_one_file(paths, out):
        if shard is not None:
            raise SettingsError("--shard divides several files, so --out must be a folder.")
        label_files(run := Run(engine, {paths[0]: out}, output, votes))
        _conclude(run.changes, f"Wrote {out}")
    else:
        outputs, share = pair_outputs(paths, out), choose_shard(shard, paths)
        label_files(run := FolderRun(engine, outputs, output, votes, out, share))
        _conclude(run.changes, run.outcome.summary("written"), run.failures)


@finishing_together()
def deliver(
    paths: Clouds,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the delivery.")],
    model: Annotated[
        str | None,
        Option(metavar="M", help="Any model that has a ground class. By default, asprs."),
    ] = None,
    resolution: Annotated[
        float | None, Option(metavar="METRES", help="Of the rasters. By default, from the density.")
    ] = None,
    bands: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH",
            help="The metres at which low and medium vegetation end. By default, 0.5,2.",
        ),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="CODES", help=f"{_KEEP_HELP} With all, no model is run.")
    ] = None,
    ground: Annotated[
        Literal["model", "supplied"] | None,
        Option(help="Whose ground to take. With supplied, the model labels only the rest."),
    ] = None,
    edits: Annotated[
        list[Path] | None,
        Option(metavar="EDITS.json", help="The viewer's corrections, for the delivered tiles."),
    ] = None,
    control: Annotated[
        Path | None, Option(metavar="FILE", help="Surveyed points, to check the terrain against.")
    ] = None,
    shard: Shard = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
) -> None:
    """From raw tiles, write classified LAZ, rasters, buildings, trees, water and a report.

    Run it again after a delivered LAZ has been corrected, and the rest follows its classes.
    The folder remembers --model, --set, --keep, --ground, --bands and --resolution;
    --set default forgets its settings.
    """
    from kpconv.products.choices import FORGETS_SETTINGS, model_named
    from kpconv.products.control import read_control
    from kpconv.products.ordering import Order, carry_out
    from kpconv.report.survey import check_report_name, write_report

    named = {"model": model and model_named(model), "ground": ground, "resolution": resolution}
    given: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    if overrides:
        given["set"] = options.parse_overrides([text for text in overrides if text != "default"])
        given[FORGETS_SETTINGS] = "default" in overrides
    if bands is not None:
        try:
            given["bands"] = [float(height) for height in options.listed(bands)]
        except ValueError:
            given["bands"] = []
    if keep is not None:
        words, word = {"all": "all", "default": None}, keep.strip().lower()
        codes = None if word in words else _codes(keep, "all, or none")
        given["keep"] = words[word] if codes is None else sorted(set(codes))
    if given.get("keep") == "all" and model not in (None, "asprs"):
        raise SettingsError("--keep all runs no model. Leave out either it or --model.")
    order = Order(
        paths,
        out,
        given,
        shard=choose_shard(shard, paths),
        control=control,
        edits=edits or [],
    )
    check_report_name(out)
    surveyed = read_control(control, order.reading.columns) if control else None
    result = carry_out(
        order, lambda name, changes: _load_engine(name, device, changes).for_classes()
    )
    lines = [result.outcome.summary("delivered"), *write_report(out, result.names, surveyed)]
    _conclude(result.changes, "\n".join(lines), result.failures)


def apply(
    edits: Annotated[Path, Argument(metavar="EDITS.json", help="As the viewer saved them.")],
    file: Annotated[Path, Argument(metavar="FILE", help="The file that was viewed.")],
    out: Annotated[Path, Option(metavar="FILE", help="The corrected copy.")],
    overrides: options.Overrides = None,
) -> None:
    """Write a file again with the viewer's corrections, on every point."""
    from kpconv.products.corrections import apply_edits

    changes = apply_edits(edits, file, out, options.reading_config(None, None, overrides))
    _conclude(changes, f"Wrote {out}: {changes.total():,} points changed")


def _load_engine(model: str, device: str | None, settings: dict[str, Any]) -> "Engine":
    from kpconv.inference.predictor import load_engine
    from kpconv.runtime import tune_allocator

    # With a heap for each thread, what one frees is of no use to the next: 120 MB on two cores.
    tune_allocator(arena_max=1)
    return load_engine(model, device, settings)


def _conclude(
    changes: "CodeChanges", summary: str, failures: dict[Path, str] | None = None
) -> None:
    from kpconv.report.tables import format_changes

    if changes:
        typer.echo(format_changes(changes))
    typer.echo(summary)
    if failures:
        lines = [
            f"  {reason}" if reason.startswith(str(path)) else f"  {path}: {reason}"
            for path, reason in failures.items()
        ]
        raise DataError("\n".join([f"{len(lines)} of the files failed:", *lines]))


def _codes(text: str | None, words: str = "or none") -> list[int] | None:
    try:
        return None if text is None else [int(code) for code in options.listed(text)]
    except ValueError:
        raise SettingsError(f"--keep needs codes such as 9,17, {words}; got {text!r}.") from None


def test(
    model: options.Model,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH...]", help="Labelled data; by default the run's validation data."),
    ] = None,
    votes: options.TestVotes = None,
    classes: Annotated[
        list[str] | None,
        Option(
            "--class",
            metavar="NAME=CODE,CODE",
            help="A class to score, with its codes in these files. By default, the model's.",
        ),
    ] = None,
    places: Annotated[
        Path | None,
        Option(metavar="FILE.gpkg", help="List where the labels and the model disagree."),
    ] = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Score a model on every point of labelled clouds."""
    from kpconv.io.ownership import check_replaceable
    from kpconv.report.tables import format_places, format_scores
    from kpconv.scoring.scenes import judge_for
    from kpconv.scoring.tester import score_model

    if places is not None:
        if places.suffix.lower() != ".gpkg":
            raise SettingsError(f"--places writes a GeoPackage, so {places} must end in .gpkg.")
        check_replaceable(places)
    judge = functools.partial(
        judge_for, classes=options.parse_classes(classes or []), places=places
    )
    changes = options.parse_overrides(overrides)
    scores = score_model(model, paths or [], votes, device, changes, judge_for=judge)
    if json:
        print_json(scores.as_dict())
    else:
        typer.echo(format_scores(scores))
        if found := scores.details.get("places"):
            typer.echo(format_places(found["first"]))
            typer.echo(f"{found['count']:,} places to look at: {places}")


def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="X.onnx", help="The file to write.")],
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[PATH...]", help="Clouds to calibrate --int8 on; by default the training data."
        ),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Store and multiply the weights in 8 bits.")
    ] = False,
) -> None:
    """Write a model as one ONNX file, which predict and test also run."""
    from kpconv.export.exporter import export_model

    export_model(model, out, int8, paths or [])
    typer.echo(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
