"""How a command speaks: progress and mistakes on standard error, results on standard output."""

import atexit
import gc
import io
import json
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer

from kpconv.errors import KPConvError
from kpconv.progress import printable, warn_once
from kpconv.runtime import claim_process

_USER_MISTAKE = 2


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        _say(prefix + record.getMessage())


def _say(text: str) -> None:
    # sys.stderr is looked up each time, because the progress bar replaces it to print above itself.
    sys.stderr.write("".join(f"{printable(line)}\n" for line in text.split("\n")))


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run(app: typer.Typer, arguments: Sequence[str] | None) -> None:
    if arguments is None:  # The process is ours.
        # Searching the objects of torch and numba for cycles, as they load and again at the exit,
        # would take a quarter of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        claim_process()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console may lack a letter of a name.
            stream.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("kpconv"), _Handler()
    level = log.level
    warn_once.cache_clear()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments)
    except KPConvError as error:
        _say(f"Error: {error}")
        sys.exit(_USER_MISTAKE)
    except OSError as error:
        _say(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        sys.exit(_USER_MISTAKE)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def run_alone(command: Callable[..., None], arguments: Sequence[str] | None) -> None:
    app = new_app()
    app.command()(command)
    run(app, arguments)


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, allow_nan=False))
