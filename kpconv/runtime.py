"""What the process runs on: its cores, its device and its precision.

torch is imported only where it is used, since geometry needs the cores and not torch.
"""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, TypeVar

from kpconv.cluster import local_rank
from kpconv.errors import SettingsError

if TYPE_CHECKING:
    import torch


Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8  # Each holds a million points, or a block of cells.
_is_our_process = False


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count(requested: int | None) -> int:
    """Follows torch when it is loaded, so that one setting governs every thread."""
    if requested is not None:
        return max(1, requested)
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return available_cores()


def tune_allocator(**options: int) -> None:
    """Set glibc's options, by their names in `mallopt`, unless the user has tuned it already."""
    numbers = {"trim_threshold": -1, "mmap_threshold": -3, "arena_max": -8}
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for name, value in options.items():
            ctypes.CDLL(None).mallopt(numbers[name], value)


def claim_process() -> None:
    """Say that the process is one of our commands, and not a user's program."""
    global _is_our_process
    _is_our_process = True


def keep_freed_memory() -> None:
    """Speed up the CPU kernels, if the process is ours. Any sooner, reading would take more memory.

    glibc hands a step's memory back to the system, and faulting it in again takes a sixth of the
    next step. So it is told to keep 1 GB, in blocks as large as it would come to keep by itself.
    """
    if _is_our_process:
        tune_allocator(mmap_threshold=32 << 20, trim_threshold=1 << 30)


def choose_device(device: "torch.device | str | None") -> "torch.device":
    """The one named, or else a CUDA GPU if there is one; under torchrun or srun, the rank's own."""
    import torch

    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen == torch.device("cuda"):
            chosen = torch.device("cuda", _own_gpu())
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise SettingsError(f"The device {device!r} cannot be used: {reason}. Try cpu.") from None
    return chosen


def _own_gpu() -> int:
    import torch

    current, rank = torch.cuda.current_device(), local_rank()
    # Slurm may show each task only its own GPU, and ranks may outnumber the GPUs.
    return current if rank is None else rank % torch.cuda.device_count()


def autocast(precision: str, device: "torch.device") -> "torch.autocast":
    """Only on a GPU: the fused CPU kernels take float32."""
    import torch

    narrow = precision == "bfloat16" and device.type == "cuda"
    return torch.autocast("cuda" if narrow else "cpu", torch.bfloat16, enabled=narrow)


@contextlib.contextmanager
def evaluating(net: "torch.nn.Module") -> Iterator[None]:
    import torch

    was_training = net.training
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        net.train(was_training)


def run_ahead(
    jobs: Iterable[Callable[[], Result]], threads: int, ahead: int, in_bursts: bool = False
) -> Generator[Result, None, None]:
    """The jobs' results in order, from threads that stay only `ahead` jobs in front.

    `jobs` is advanced on a thread of its own, and how far never depends on timing. `in_bursts`, the
    threads work only while the caller waits. Jobs may call C++ and NumPy, but no numba kernel.
    """
    chooser, jobs = ThreadPoolExecutor(1, "kpconv-chooser"), iter(jobs)
    pool, pending = ThreadPoolExecutor(threads, "kpconv"), deque[Future[list[Result]]]()
    context = contextvars.copy_context()

    def choose() -> list[Callable[[], Result]]:
        return context.run(lambda: list(itertools.islice(jobs, 1)))

    def run(chosen: Future[list[Callable[[], Result]]]) -> list[Result]:
        return [chosen.result().pop()()] if chosen.result() else []

    try:
        while True:
            if not (in_bursts and pending):
                for _ in range(ahead - len(pending)):
                    pending.append(pool.submit(run, chooser.submit(choose)))
                wait(pending if in_bursts else [])
            if not (ready := pending.popleft().result()):
                return
            yield ready.pop()  # Each is let go once it is used, as it may be large.
    finally:
        pool.shutdown(cancel_futures=True)
        chooser.shutdown()


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], most_threads: int = _MOST_THREADS
) -> Iterator[Result]:
    """`map` on threads, in bounded memory."""
    threads = min(thread_count(None), most_threads)
    return run_ahead((functools.partial(function, item) for item in items), threads, threads + 1)


def one_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """The items in order, each made on another thread while the caller has the one before."""
    return run_ahead((functools.partial(lambda item: item, item) for item in items), 1, 2)
