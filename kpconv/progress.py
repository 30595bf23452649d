"""Progress on standard error: a bar on a terminal, otherwise a log line now and then."""

import contextlib
import datetime
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence

_log = logging.getLogger("kpconv")
_SECONDS_BETWEEN_LINES = 30

Report = Callable[[float, str], None]  # the share that is done, and a note


@functools.lru_cache(256)
def warn_once(message: str) -> None:
    """For what is noticed each time that a file is read, which is more than once."""
    _log.warning("%s", message)


def first_few(names: Sequence[str], most: int = 1) -> str:
    """A long list cut short for a message, as in "a, b and 12 more"."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


@contextlib.contextmanager
def progress(title: str) -> Iterator[Report]:
    """Silent unless the "kpconv" logger is set to show INFO, as the command line sets it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (sys.stderr.isatty() and _log.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task(title, total=1, status="")
    last_line = time.monotonic()
    first: tuple[float, float] | None = None  # The pace counts from here, after any warming up.

    def report(done: float, note: str) -> None:
        nonlocal first, last_line
        now, done = time.monotonic(), min(done, 1)
        started, done_at_start = first = first or (now, done)
        left = ""
        if done > done_at_start:
            left = f"{duration((now - started) * (1 - done) / (done - done_at_start))} left"
        status = ", ".join(filter(None, [f"{done:.0%}", left, note]))
        bar.update(task, completed=done, status=status)
        if bar.disable and now - last_line > _SECONDS_BETWEEN_LINES:
            last_line = now
            _log.info("%s: %s", title, status)

    with contextlib.nullcontext() if bar.disable else bar:
        yield report


def printable(text: str) -> str:
    """With control characters escaped: a name from a user's file must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count_clouds(count: int) -> str:
    return "1 cloud" if count == 1 else f"{count:,} clouds"
