"""Builds batches on threads, and brings them to the network's device."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from kpconv.batch import Batch
from kpconv.geometry._engine import available_cores

Result = TypeVar("Result")

_MOST_THREADS = 8
_BURST_FOR_EACH_THREAD = 4


def prefetch(
    jobs: Iterable[Callable[[], Result]], device: torch.device
) -> Generator[Result, None, None]:
    """The results in order. Jobs may call C++ and NumPy, but no numba kernel."""
    spare = available_cores() - (torch.get_num_threads() if device.type == "cpu" else 1)
    threads = min(spare if spare > 0 else available_cores(), _MOST_THREADS)
    pool, jobs = ThreadPoolExecutor(threads, "kpconv-prefetch"), iter(jobs)
    try:
        if spare <= 0:
            # A thread beside the network's would stall them all at each barrier: take turns.
            while burst := [
                pool.submit(j) for j in itertools.islice(jobs, _BURST_FOR_EACH_THREAD * threads)
            ]:
                yield from [future.result() for future in burst]
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def deliver(batch: Batch, device: torch.device) -> Batch:
    """For a job. The copy to a GPU runs on a stream of its own, beside the network's step."""
    if device.type != "cuda":
        return batch.to(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        batch = batch.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    for value in vars(batch).values():
        for tensor in value if isinstance(value, list) else [value]:
            # Or its memory could go to the next copy while the network still reads it.
            tensor.record_stream(torch.cuda.default_stream(device))
    return batch
