"""The one dispatcher: it chooses between an op's kernels and its reference twin.

An op named `f` in `ops/m.py` has its kernels as `f` in `ops/cpu/m.py` and `ops/triton/m.py`. A
kernel may return NotImplemented, to leave a case to the twin.
"""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kpconv.errors import SettingsError
from kpconv.ops.fallback import last_words, run_or_give_up

_log = logging.getLogger(__name__)

_BACKENDS = ("fused", "reference")
_FEATURE_TYPES = {"cpu": [torch.float32], "triton": [torch.float32, torch.bfloat16, torch.float16]}
# Wide enough for a GPU that is set to multiply in TF32; a faulty kernel is wrong by far more.
_TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_chosen: str | None = None
_in_forked_child = False


def _note_fork() -> None:
    global _in_forked_child
    _in_forked_child = True


# OpenMP's threads do not survive a fork, and numba kills a child that asks for them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

# MKL picks these functions' code at their first call. If several threads make that call at once,
# one may get a version with only four good digits, so make it here, on one number.
torch.ones(1, dtype=torch.float32, device="cpu").sqrt().exp().log()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose how this process runs the ops, inside a `with` block or a decorated function.

    Args:
        name: "fused" for kpconv's kernels, or "reference" for plain torch. Outside, the
            environment variable KPCONV_BACKEND decides, and the default is "fused".

    Raises:
        SettingsError: The name is neither.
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


def kernel_family(device: torch.device) -> str:
    """KPCONV_BACKEND=triton runs the GPU's kernels on a CPU, in Triton's interpreter, for tests."""
    is_cpu = device.type == "cpu" and os.environ.get("KPCONV_BACKEND") != "triton"
    return "cpu" if is_cpu else "triton"


def find_kernel(module: str, name: str, device: torch.device) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"kpconv.ops.{kernel_family(device)}.{module}"), name)


def register(module: str, name: str, schema: str, fake: Callable[..., Any]) -> Any:
    """Make a kernel an operator of torch's, which torch.compile can trace. `fake` gives shapes."""

    def run(first: Tensor, *rest: Any) -> Any:
        return find_kernel(module, name, first.device)(first, *rest)

    # Not torch.library.custom_op, which imports dynamo: two seconds at every start.
    torch.library.define(f"kpconv::{name}", schema)
    torch.library.impl(f"kpconv::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"kpconv::{name}", fake)
    return getattr(torch.ops.kpconv, name).default


class Random:
    """Makes the tensors of an op's examples: always the same ones, on one device."""

    def __init__(self, device: torch.device, *types: torch.dtype) -> None:
        """Features are converted to each of `types` in turn."""
        self._device, self._types = device, types
        self._generator = torch.Generator().manual_seed(0)

    def fixed(self, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._device) - 0.5

    def learnt(self, *shape: int) -> Tensor:
        """Its gradient is checked too."""
        return self.fixed(*shape).requires_grad_()

    def features(self, *shape: int) -> Tensor:
        """Learnt, and of the type that is being checked."""
        return functools.reduce(Tensor.to, self._types, self.fixed(*shape)).requires_grad_()

    def table(self, rows: int, columns: int, supports: int) -> Tensor:
        return ((self.fixed(rows, columns) + 0.5) * (supports + 1)).int()


OPS: list["Op"] = []
Choices = tuple[str, ...]  # the arguments that name a variant, such as an influence


@dataclass(eq=False)
class Op:
    name: str
    reference: Callable[..., Any]  # the twin, in plain torch
    examples: Callable[[Random], list[tuple]]  # small sets of arguments, for the self-check
    families: tuple[str, ...] = ()  # those that have a kernel: "cpu", "triton"
    # Calls the kernels as a registered operator. Without one, torch.compile traces the twin.
    operator: Callable[..., Tensor] | None = None

    def __post_init__(self) -> None:
        OPS.append(self)

    def __call__(
        self, *arguments: Any, features: Sequence[Tensor], positions: Sequence[Tensor] = ()
    ) -> Any:
        """`features` and `positions` repeat the tensors whose type decides if a kernel can serve.

        Kernels take positions as float32 only, and give them no gradient.
        """
        is_fused = self.is_fused(features, positions, _choices_in(arguments))
        if not is_fused:
            return self.reference(*arguments)
        if kernel_family(arguments[0].device) == "cpu" or torch.compiler.is_compiling():
            out = self._fused(*arguments)
        else:
            out = run_or_give_up(self.name, self._fused, arguments)
        return self.reference(*arguments) if out is NotImplemented else out

    def is_fused(
        self, features: Sequence[Tensor], positions: Sequence[Tensor] = (), choices: Choices = ()
    ) -> bool:
        default = os.environ.get("KPCONV_BACKEND", "fused")
        backend = _chosen or ("fused" if default == "triton" else _check_name(default))
        device = [*features, *positions][0].device
        family, learning = kernel_family(device), torch.is_grad_enabled()
        return (
            backend == "fused"
            and family in self.families
            and not _in_forked_child
            and (self.operator is not None or not torch.compiler.is_compiling())
            and all(t.device == device and t.dtype in _FEATURE_TYPES[family] for t in features)
            and all(t.device == device and t.dtype == torch.float32 for t in positions)
            and not (learning and any(t.requires_grad for t in positions))
            and (device.type == "cpu" or self._passes(device, features, choices))
        )

    def _passes(self, device: torch.device, features: Sequence[Tensor], choices: Choices) -> bool:
        """On a GPU, each type and each choice is checked before it is first used."""
        types = {torch.float32, *(tensor.dtype for tensor in features)}
        if torch.is_autocast_enabled("cuda"):
            types.add(torch.get_autocast_dtype("cuda"))
        return device.type == "cuda" and all(_works(self, device, t, choices) for t in types)

    def _fused(self, *arguments: Any) -> Tensor:
        module = self.reference.__module__.rpartition(".")[2]
        return (self.operator or find_kernel(module, self.name, arguments[0].device))(*arguments)

    def find_fault(
        self, device: torch.device, dtype: torch.dtype = torch.float32, choices: Choices = ()
    ) -> str | None:
        """The self-check: how the kernels fail on the examples, or None if they match the twin.

        With `choices`, only the examples that make them are run.
        """
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(device.type, enabled=False),
            ):
                fused = self._results(self._fused, Random(device, dtype), choices)
                plain = self._results(self.reference, Random(device, dtype, torch.float32), choices)
                for (what, ours), (_, expected) in zip(fused, plain, strict=True):
                    error = (ours - expected).abs().max()
                    if not error <= _TOLERANCES[dtype] * expected.abs().max():
                        return f"{what} differs from the reference in {dtype}"
        except Exception as error:  # A compiler or a driver can fail in any way.
            return last_words(error)
        return None

    def _results(
        self, run: Callable[..., Any], random: Random, choices: Choices
    ) -> Iterator[tuple[str, Tensor]]:
        for arguments in self.examples(random):
            if choices not in ((), own := _choices_in(arguments)):
                continue
            out, name = run(*arguments), " ".join([self.name, *own])
            yield from ((name, part.detach()) for part in (out if type(out) is tuple else [out]))
            if learnt := [value for value in arguments if getattr(value, "requires_grad", False)]:
                given = random.features(*out.shape).detach()
                for gradient in torch.autograd.grad(out, learnt, given, materialize_grads=True):
                    yield f"a gradient of {name}", gradient


def _choices_in(arguments: Sequence[Any]) -> Choices:
    return tuple(value for value in arguments if isinstance(value, str))


@functools.cache
def _works(op: Op, device: torch.device, dtype: torch.dtype, choices: Choices) -> bool:
    if fault := op.find_fault(device, dtype, choices):
        _log.warning("%s failed its check on %s (%s). Using plain torch.", op.name, device, fault)
    return fault is None


def find_faults(device: torch.device) -> dict[str, str | None]:
    """The whole self-check of each op that has kernels for this device."""
    family = kernel_family(device)
    return {
        op.name: next(
            filter(None, (op.find_fault(device, t) for t in _FEATURE_TYPES[family])), None
        )
        for op in OPS
        if family in op.families
    }
