"""The commands, together."""

from collections.abc import Sequence

from kpconv.cli._cache import cache
from kpconv.cli._console import new_app, run
from kpconv.cli._demo import demo
from kpconv.cli._doctor import doctor
from kpconv.cli._export import export
from kpconv.cli._inspect import inspect
from kpconv.cli._predict import predict
from kpconv.cli._report import report
from kpconv.cli._test import test
from kpconv.cli._train import train
from kpconv.cli._view import view


def main(arguments: Sequence[str] | None = None) -> None:
    app = new_app()
    app.info.help = "Point-cloud segmentation with kernel point convolution."
    for command in (demo, inspect, train, test, predict, view, report, export, cache, doctor):
        app.command()(command)
    run(app, arguments)
