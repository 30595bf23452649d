"""The commands that use a trained model: predict, test and export."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import options
from kpconv.cli.console import print_json
from kpconv.errors import DataError, SettingsError


def predict(
    model: options.Model,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders of them.")],
    out: Annotated[Path, Option(metavar="FILE_OR_DIR", help="A file, or a folder for several.")],
    votes: options.Votes = 1,
    into: Annotated[
        str | None,
        Option(
            metavar="FIELD", help="Also write the classes to this field, such as classification."
        ),
    ] = None,
    keep: Annotated[
        str | None,
        Option(
            metavar="CODES",
            help="Codes that --into leaves alone, or none. "
            "By default, those that the model does not cover.",
        ),
    ] = None,
    extra: Annotated[
        str, Option(metavar="A,B", help="Fields to add: preds, confidence, probabilities; or none.")
    ] = "preds,confidence",
    shard: Annotated[
        str | None,
        Option(
            metavar="I/N",
            help="Take every Nth file, from the Ith (0 is the first). "
            "By default, torchrun's rank or Slurm's array index.",
        ),
    ] = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
) -> None:
    """Write point clouds again with a class and a confidence for every point."""
    from kpconv.data.source import Source
    from kpconv.inference import folders
    from kpconv.inference.output import Output
    from kpconv.inference.predictor import label_file, load_engine
    from kpconv.report.tables import format_changes

    output = Output(options.listed(extra), into, None if keep is None else _codes(keep))
    engine = load_engine(model, device, options.parse_overrides(overrides))
    if folders.names_one_file(paths, out):
        if shard is not None:
            raise SettingsError("--shard divides several files, so --out must be a folder.")
        source = Source.of_file(paths[0], columns=engine.config.columns)
        result = folders.FolderResult(changes=label_file(engine, source, out, votes, output))
        summary = f"Wrote {out}"
    else:
        outputs = folders.pair_outputs(paths, out)
        result = folders.label_folder(
            engine, outputs, out, votes, output, folders.choose_shard(shard)
        )
        summary = f"In {out}: {result.written} written, {result.skipped} already done"
    if result.changes:
        typer.echo(format_changes(result.changes))
    typer.echo(summary)
    if result.failures:
        lines = [f"  {path}: {reason}" for path, reason in result.failures.items()]
        raise DataError("\n".join([f"{len(lines)} of the files failed:", *lines]))


def _codes(text: str) -> list[int]:
    try:
        return [int(code) for code in options.listed(text)]
    except ValueError:
        raise SettingsError(f"--keep needs codes such as 9,17, or none; got {text!r}.") from None


def test(
    model: options.Model,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH...]", help="Labelled data; by default the run's validation data."),
    ] = None,
    votes: options.Votes = 1,
    device: options.Device = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Score a model on every point of labelled clouds."""
    from kpconv.inference.tester import score_model
    from kpconv.report.tables import format_scores

    scores = score_model(model, paths or [], votes, device, options.parse_overrides(overrides))
    if json:
        print_json(scores.as_dict())
    else:
        typer.echo(format_scores(scores))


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
    from kpconv.inference.export import export_model

    export_model(model, out, int8, paths or [])
    typer.echo(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
