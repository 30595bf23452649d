"""The `kpconv` command: arguments and printing only. Heavy imports wait until a command runs."""

from collections.abc import Sequence
from typing import Annotated

import typer

from kpconv.cli.console import new_app, run
from kpconv.cli.imports import Imports
from kpconv.cli.predict import apply, deliver, export, predict, test
from kpconv.cli.show import cache, doctor, inspect, report, view
from kpconv.cli.train import demo, train

__all__ = ["main"]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"kpconv {version('kpconv')}")
        raise typer.Exit


def _kpconv(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
    imports: Imports = None,
) -> None:
    """Point-cloud segmentation with kernel point convolution."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `kpconv` command.

    Args:
        arguments: The words after `kpconv`. By default, those of this process.

    Raises:
        SystemExit: Always, with status 0 on success and 2 for a mistake of the user's.
    """
    app = new_app()
    app.callback()(_kpconv)
    daily = (demo, inspect, train, test, predict, deliver, view, apply, report)
    for command in (*daily, export, cache, doctor):
        app.command()(command)
    run(app, arguments)
