"""Builds the C++ extension. All metadata is in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

SOURCES = Path("cpp_wrappers")
# Fused multiply-adds would round distances differently from the portable twin.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off", "-pthread"]

setup(
    ext_modules=[
        Pybind11Extension(
            "kpconv.geometry.native",
            sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            cxx_std=17,
            extra_compile_args=FLAGS,
            extra_link_args=FLAGS[-1:],
            optional=True,  # Without a compiler the portable twin takes over.
        )
    ]
)
