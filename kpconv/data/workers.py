"""Reads many small files on all cores. The time goes to Python, so threads would take turns."""

import logging
import multiprocessing
import queue
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from logging.handlers import QueueHandler
from typing import Any, TypeVar

from kpconv.data.source import Source
from kpconv.io.formats import is_las
from kpconv.progress import warn_once
from kpconv.runtime import thread_count

Result = TypeVar("Result")

_GROUP = 64  # sources
_FEWEST_GROUPS = 4  # that repay starting the processes

# These two are used only within a worker.
_jobs: list[Callable[[int], Any]] = []
_warnings = queue.SimpleQueue[logging.LogRecord]()


def map_groups(
    function: Callable[[Sequence[Source]], Result], sources: Sequence[Source]
) -> Iterator[tuple[Sequence[Source], Result]]:
    """The sources in order, a few at a time, with the function's result for each such group."""
    groups = [sources[first : first + _GROUP] for first in range(0, len(sources), _GROUP)]
    workers = min(thread_count(None), len(groups))
    if workers < 2 or len(groups) < _FEWEST_GROUPS or not _can_fork(sources):
        return ((group, function(group)) for group in groups)
    results = _in_processes(lambda number: function(groups[number]), len(groups), workers)
    return zip(groups, results, strict=True)


def _can_fork(sources: Sequence[Source]) -> bool:
    """Sources hold functions, which only a fork hands on. lazrs hangs after one, and a program's
    own sequence of clouds may do anything.
    """
    are_plain_files = all(source.files and not is_las(source.files[0]) for source in sources)
    is_worker = multiprocessing.current_process().daemon
    return sys.platform == "linux" and are_plain_files and not is_worker


def _in_processes(job: Callable[[int], Result], count: int, workers: int) -> Iterator[Result]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,))
    pending = deque[Future[tuple[Result, list[str]]]]()
    try:
        for number in range(count):
            while len(pending) < min(2 * workers, count - number):
                pending.append(pool.submit(_run_job, number + len(pending)))
            result, messages = pending.popleft().result()
            for message in messages:
                warn_once(message)
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(job: Callable[[int], Any]) -> None:
    """Only the parent answers Ctrl-C and writes to the terminal, whose lock the fork has copied."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log = logging.getLogger("kpconv")
    log.handlers, log.propagate = [QueueHandler(_warnings)], False
    log.setLevel(logging.WARNING)
    _jobs.append(job)


def _run_job(number: int) -> tuple[Any, list[str]]:
    result = _jobs[0](number)
    return result, [_warnings.get().getMessage() for _ in range(_warnings.qsize())]
