"""What this installation can do."""

import os
import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

from kpconv.data.cache import describe_cache
from kpconv.geometry.extension import extension
from kpconv.ops.cpu import product
from kpconv.ops.dispatch import find_faults


def check_installation() -> Iterator[tuple[str, str, bool]]:
    """A subject, what was found, and whether that is a fault."""
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("kpconv", "torch", "numba", "numpy")
    )
    yield "versions", f"{packages}, Python {platform.python_version()}", False
    yield "system", platform.platform(), False
    is_native = extension().__name__.endswith("native")
    yield "geometry", "C++ extension" if is_native else "portable code; no C++ extension", False
    if is_native:
        yield "prediction", f"C++ layers, in {next(iter(extension().LAYERS))}", False
    yield "back end", os.environ.get("KPCONV_BACKEND", "fused"), False

    remedy = "Set KPCONV_BACKEND=reference to do without them."
    yield _check_kernels("CPU kernels", torch.device("cpu"), remedy)
    multiplier = "our own" if product.USES_OWN_PRODUCT else "torch's"
    yield "CPU", f"{torch.get_num_threads()} threads, {multiplier} matrix product", False
    for number in range(torch.cuda.device_count()):
        yield f"cuda:{number}", torch.cuda.get_device_name(number), False
        device = torch.device("cuda", number)
        yield _check_kernels("GPU kernels", device, "Plain torch is used instead.")
    if torch.backends.mps.is_available():
        yield "GPU", "Apple's, which --device mps runs in plain torch", False
    elif not torch.cuda.is_available():
        yield "GPU", "none that this build of torch can use", False
    yield "cache", describe_cache(), False


def _check_kernels(subject: str, device: torch.device, remedy: str) -> tuple[str, str, bool]:
    faults = find_faults(device)
    if found := list(dict.fromkeys(filter(None, faults.values()))):
        return subject, f"{'; '.join(found)}. {remedy}", True
    return subject, f"match the reference: {', '.join(faults)}", False
