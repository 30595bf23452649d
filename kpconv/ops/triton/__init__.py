"""The fused GPU back end: Triton kernels, and torch's matrix product."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Inputs are made contiguous; an output must be so already."""
    if 0 in grid:
        return
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](
            *(a.contiguous() if isinstance(a, Tensor) else a for a in arguments), **constants
        )
