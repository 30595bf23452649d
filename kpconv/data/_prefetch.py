"""Builds batches on threads while the network works."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kpconv.geometry._engine import available_cores

Result = TypeVar("Result")

_MOST_THREADS = 8


def prefetch(jobs: Iterable[Callable[[], Result]]) -> Generator[Result, None, None]:
    """The results in order. Jobs may call C++ and NumPy, but no numba kernel."""
    threads = min(max(available_cores() // 2, 1), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, "kpconv-prefetch")
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
