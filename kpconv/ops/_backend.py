"""Which implementation runs an op."""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from kpconv.errors import SettingsError
from kpconv.ops import _fused, _reference
from kpconv.ops._self_check import find_fault

_log = logging.getLogger(__name__)

_BACKENDS = ("fused", "reference")
_GPU_FEATURE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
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


def backend_for(features: Sequence[Tensor], positions: Sequence[Tensor] = ()) -> ModuleType:
    default = os.environ.get("KPCONV_BACKEND", "fused")
    name = _chosen or ("fused" if default == "triton" else _check_name(default))
    first = [*features, *positions][0]
    types = _GPU_FEATURE_TYPES if _fused.uses_triton(first) else (torch.float32,)
    fits = all(
        tensor.dtype in types and tensor.device == first.device for tensor in features
    ) and all(
        tensor.dtype == torch.float32 and tensor.device == first.device for tensor in positions
    )
    if name == "fused" and fits and not _in_forked_child:
        return (
            _fused
            if first.is_cpu or (first.is_cuda and gpu_kernels_work(first.device))
            else _reference
        )
    return _reference


def cpu_backend_for(module: str, *floats: Tensor) -> ModuleType:
    """For the ops that are fused on the CPU alone, in that module of `_cpu`."""
    plain = torch.compiler.is_compiling() or not floats[0].is_cpu
    if plain or backend_for(floats) is _reference or _fused.uses_triton(floats[0]):
        return _reference
    return importlib.import_module(f"kpconv.ops._cpu.{module}")


@functools.cache
def gpu_kernels_work(device: torch.device) -> bool:
    if fault := find_fault(device):
        _log.warning(
            "The Triton kernels failed their check on %s (%s). Using plain torch.", device, fault
        )
    return fault is None
