"""`kpconv predict`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kpconv.cli import _options as options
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
    from kpconv.data._source import Source
    from kpconv.inference import _folders as folders
    from kpconv.inference._output import Output
    from kpconv.inference._predictor import label_file, load_labeller
    from kpconv.report._tables import format_changes

    output = Output(options.listed(extra), into, None if keep is None else _codes(keep))
    labeller = load_labeller(model, device, options.parse_overrides(overrides))
    if folders.names_one_file(paths, out):
        if shard is not None:
            raise SettingsError("--shard divides several files, so --out must be a folder.")
        source = Source.of_file(paths[0], columns=labeller.config.columns)
        result = folders.FolderResult(changes=label_file(labeller, source, out, votes, output))
        summary = f"Wrote {out}"
    else:
        outputs = folders.pair_outputs(paths, out)
        result = folders.label_folder(
            labeller, outputs, out, votes, output, folders.choose_shard(shard)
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
