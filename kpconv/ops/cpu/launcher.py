"""Compiles numba kernels, puts tensors in the form that they take, and runs them."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

_log = logging.getLogger(__name__)
# numba's `workqueue` threading layer aborts the process when two threads call at once.
_lock = threading.Lock()
_caller = threading.local()  # numba keeps a thread count for each caller, and is slow to set it.
# OpenMP first: it shares torch's threads, where another layer's would compete with them. But on
# macOS the two would each load an OpenMP of their own, which aborts or hangs.
if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = (
        ["workqueue", "tbb", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
    )
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_LARGE = 8 << 20  # floats

# Decorates a kernel's helper. Such a helper cannot allocate, but it also leaves the arrays'
# reference counts alone, for which the threads would otherwise contend.
inline = numba.njit(
    _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
)


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of several equal parts of range(count)."""
    return count * part // parts, count * (part + 1) // parts


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn a function with a `prange` loop into one that takes tensors for its arrays."""
    compiled = numba.njit(parallel=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        _log.debug("No writable folder for numba's cache; set NUMBA_CACHE_DIR to have one.")

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        arrays = [a.detach().numpy() if isinstance(a, torch.Tensor) else a for a in arguments]
        with _lock:
            torch_threads = torch.get_num_threads()
            if getattr(_caller, "threads", None) != torch_threads:
                numba.set_num_threads(thread_count())
                _caller.threads = torch_threads
            if compiled.overloads:
                compiled(*arrays)
            else:
                with event.install_listener("numba:compile", _CompileNotice()):
                    compiled(*arrays)
            # Starting numba's threads resets the OpenMP count, which torch shares.
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)

    return launch


class _CompileNotice(event.Listener):
    shown = False

    def on_start(self, _: event.Event) -> None:
        if not _CompileNotice.shown:
            _CompileNotice.shown = True
            _log.info("Compiling the CPU kernels for this machine; later runs reuse them.")

    def on_end(self, _: event.Event) -> None:
        pass


def new_floats(rows: int, columns: int) -> Tensor:
    """Uninitialised, whatever torch's default type and device are."""
    if (size := rows * columns) < _LARGE:
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")
    # The allocator maps so large a block afresh each time. NumPy asks for it in huge pages, which
    # are faulted in several times faster than torch's.
    floats = np.empty(size + 16, np.float32)
    start = -floats.ctypes.data % 64 // 4
    return torch.from_numpy(floats[start : start + size].reshape(rows, columns))


def as_table(table: Tensor) -> Tensor:
    return table.to(torch.int32).contiguous()


def pad_channels(values: Tensor, multiple: int, dim: int = 1) -> Tensor:
    """Append zeros along `dim` until whole vectors fit."""
    missing = -values.shape[dim] % multiple
    if missing == 0:
        return values.contiguous()
    return torch.nn.functional.pad(values, [0, 0] * (values.ndim - 1 - dim) + [0, missing])
