"""Triton compiles a kernel for each width of layer, and can fail at one that no example had."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_log = logging.getLogger(__name__)

# For each kind of call that has been tried, whether the kernels ran.
TRIED: dict[tuple, bool] = {}


def run_or_give_up(name: str, fused: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """The kernels' result, or NotImplemented if they fail on arguments of this kind."""
    kind = (name, torch.is_grad_enabled(), *map(_kind_of, arguments))
    if TRIED.get(kind) is False:
        return NotImplemented
    try:
        if kind not in TRIED:
            _try_backward(fused, arguments)
            TRIED[kind] = True
        return fused(*arguments)
    except torch.OutOfMemoryError:  # Plain torch would need more.
        raise
    except Exception as error:  # A compiler or a driver can fail in any way.
        TRIED[kind] = False
        _log.warning("%s failed on a GPU (%s). Using plain torch.", name, last_words(error))
        return NotImplemented


def last_words(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])


def _kind_of(value: Any) -> Any:
    """What a kernel is compiled for, which the numbers of points and neighbours are not."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.shape[1:], value.dtype, value.device, value.requires_grad
    return value if isinstance(value, str) else None


def _try_backward(fused: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Now, since in the real backward pass it would be too late to choose."""
    is_learnt = [getattr(value, "requires_grad", False) for value in arguments]
    if not (torch.is_grad_enabled() and any(is_learnt)):
        return
    copies = [
        value.detach().requires_grad_() if learnt else value
        for value, learnt in zip(arguments, is_learnt, strict=True)
    ]
    out = fused(*copies)
    if isinstance(out, Tensor) and out.requires_grad:
        out.backward(torch.ones_like(out))
