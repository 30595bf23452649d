"""What the process runs on: its cores, its device and its precision.

torch is imported only where it is used, since geometry needs the cores and not torch.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kpconv.errors import SettingsError

if TYPE_CHECKING:
    import torch


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count(requested: int | None) -> int:
    """Follows torch when it is loaded, so that one setting governs every thread."""
    if requested is not None:
        return max(1, requested)
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return available_cores()


def choose_device(device: "torch.device | str | None") -> "torch.device":
    """The one named, or else a CUDA GPU if there is one; under torchrun, the rank's own."""
    import torch

    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen == torch.device("cuda"):
            chosen = torch.device(
                "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            )
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise SettingsError(f"The device {device!r} cannot be used: {reason}. Try cpu.") from None
    return chosen


def autocast(precision: str, device: "torch.device") -> "torch.autocast":
    """bfloat16 is for GPUs: the fused CPU kernels are float32."""
    import torch

    narrow = precision == "bfloat16" and device.type == "cuda"
    return torch.autocast("cuda" if narrow else "cpu", torch.bfloat16, enabled=narrow)


@contextlib.contextmanager
def evaluating(net: "torch.nn.Module") -> Iterator[None]:
    import torch

    was_training = net.training
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        net.train(was_training)
