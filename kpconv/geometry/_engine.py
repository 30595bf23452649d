"""Chooses between the C++ extension and its portable twin."""

import functools
import importlib
import logging
import os
import sys
from types import ModuleType

_log = logging.getLogger(__name__)


@functools.cache
def engine() -> ModuleType:
    try:
        return importlib.import_module("kpconv.geometry._native")
    except ImportError as error:
        _log.warning(
            "The C++ extension is not available (%s). The portable code gives the same results, "
            "more slowly; install a C++17 compiler and reinstall kpconv to get it.",
            error,
        )
        return importlib.import_module("kpconv.geometry._portable")


def thread_count(requested: int | None) -> int:
    """Follows torch when it is loaded, so that one setting governs every thread."""
    if requested is not None:
        return max(1, requested)
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return available_cores()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
