"""Loads the C++ extension, or its portable twin where that could not be built."""

import functools
import importlib
import logging
from types import ModuleType

_log = logging.getLogger(__name__)


@functools.cache
def extension() -> ModuleType:
    try:
        return importlib.import_module("kpconv.geometry.native")
    except ImportError as error:
        _log.warning(
            "The C++ extension is not available (%s). The portable code gives the same results, "
            "more slowly; install a C++17 compiler and reinstall kpconv to get it.",
            error,
        )
        from kpconv.geometry import portable

        return portable
