"""The processes that train together under torchrun. Alone, every call here is trivial."""

import atexit
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from kpconv.cluster import torchrun_place

Value = TypeVar("Value")


class Ranks:
    def __init__(self, device: torch.device) -> None:
        if torchrun_place().ranks > 1 and not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            # Flags and scores stay on the CPU, where they do not stall a GPU.
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            )
            atexit.register(distributed.destroy_process_group)
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.count = distributed.get_world_size() if joined else 1
        self.is_first = self.rank == 0  # the one that writes

    def wrap(self, net: nn.Module) -> nn.Module:
        """The network, with its gradients averaged over the ranks."""
        return nn.parallel.DistributedDataParallel(net) if self.count > 1 else net

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values

    def largest(self, value: float) -> float:
        if self.count == 1:
            return value
        held = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(held, distributed.ReduceOp.MAX)
        return held.item()

    def from_first(self, value: Value) -> Value:
        held = [value]
        if self.count > 1:
            distributed.broadcast_object_list(held)
        return held[0]

    def to_first(self, value: Value) -> list[Value]:
        """Every rank's value on the first rank, and none on the others."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.is_first else []
        distributed.gather_object(value, values or None)
        return values

    def share_buffers(self, net: nn.Module) -> None:
        """Each rank's last batch has moved its own norm statistics; all take the first's."""
        for buffer in net.buffers() if self.count > 1 else ():
            distributed.broadcast(buffer, 0)
