"""Which implementation runs an op."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

import torch

from kpconv.errors import SettingsError
from kpconv.ops import _reference

_BACKENDS = ("fused", "reference")
_chosen: str | None = None
_in_forked_child = False


def _note_fork() -> None:
    global _in_forked_child
    _in_forked_child = True


# OpenMP's threads do not survive a fork, and numba kills a child that asks for them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the ops of this process on "fused" (the default) or "reference", which is plain torch.

    The environment variable KPCONV_BACKEND sets the default.
    """
    global _chosen
    previous, _chosen = _chosen, _check_name(name)
    try:
        yield
    finally:
        _chosen = previous


def _check_name(name: str) -> str:
    if name not in _BACKENDS:
        raise SettingsError(f"Unknown back end {name!r}. Use {' or '.join(_BACKENDS)}.")
    return name


def backend_for(*floats: torch.Tensor) -> ModuleType:
    name = _chosen or _check_name(os.environ.get("KPCONV_BACKEND", "fused"))
    fits_cpu_kernels = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in floats)
    if name == "fused" and fits_cpu_kernels and not _in_forked_child:
        return importlib.import_module("kpconv.ops._cpu")
    return _reference
