"""What this installation can do."""

import os
import platform
from collections.abc import Iterator
from importlib.metadata import version

import numba
import torch

from kpconv.data._cache import describe_cache
from kpconv.geometry._engine import engine
from kpconv.ops._cpu import product
from kpconv.ops._self_check import find_fault


def check_installation() -> Iterator[tuple[str, str, bool]]:
    """A subject, what was found, and whether that is a fault."""
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("kpconv", "torch", "numba", "numpy")
    )
    yield "versions", f"{packages}, Python {platform.python_version()}", False
    is_native = engine().__name__.endswith("_native")
    yield "geometry", "C++ extension" if is_native else "portable code; no C++ extension", False
    yield "back end", os.environ.get("KPCONV_BACKEND", "fused"), False

    if fault := find_fault(torch.device("cpu")):
        yield "CPU kernels", f"{fault}. Set KPCONV_BACKEND=reference to do without them.", True
    else:
        threads = f"{torch.get_num_threads()} {numba.threading_layer()} threads"
        multiplier = "our own" if product.USES_OWN_PRODUCT else "torch's"
        yield "CPU kernels", f"match the reference; {threads}, {multiplier} matrix product", False

    for number in range(torch.cuda.device_count()):
        fault = find_fault(torch.device("cuda", number))
        finding = (
            f"{fault}. Plain torch is used instead."
            if fault
            else "Triton kernels match the reference"
        )
        yield (
            f"cuda:{number}",
            f"{torch.cuda.get_device_name(number)}: {finding}",
            fault is not None,
        )
    if not torch.cuda.is_available():
        yield "GPU", "none that this build of torch can use", False
    yield "cache", describe_cache(), False
