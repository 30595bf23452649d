"""Holds the fused ops against the reference on a small case."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from kpconv.ops import _fused, _reference

# Wide enough for a GPU that is set to multiply in TF32; a faulty kernel is wrong by far more.
_TOLERANCE = 1e-2


def find_fault(device: torch.device) -> str | None:
    """What goes wrong on this device, or None."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            results = zip(_results(_fused, device), _results(_reference, device), strict=True)
            for (name, ours), (_, expected) in results:
                if not (ours - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                    return f"{name} differs from the reference"
    except Exception as error:  # A compiler or a driver can fail in any way.
        return ": ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])
    return None


def _results(backend: ModuleType, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32).to(device) - 0.5

    def with_gradients(name: str, out: Tensor, *inputs: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield name, out.detach()
        for gradient in torch.autograd.grad(out, inputs, random(*out.shape)):
            yield f"a gradient of {name}", gradient

    learnt = [
        random(*shape).requires_grad_() for shape in [(20, 8), (15, 8, 8), (6, 15, 3), (6, 15)]
    ]
    x, weights, shifted, modulations = learnt
    table = torch.randint(21, (6, 18), generator=generator, dtype=torch.int32).to(device)
    positions, options = (random(6, 3), random(20, 3), table), (0.4, "linear", "sum")
    rigid = backend.convolve(x, weights, *positions, random(15, 3), None, *options)
    yield from with_gradients("the rigid convolution", rigid, x, weights)
    deformed = backend.convolve(x, weights, *positions, shifted, modulations, *options)
    yield from with_gradients("the deformable convolution", deformed, *learnt)
    yield "the nearest neighbour", backend.nearest_to_kernel(*positions, shifted.detach())
    yield from with_gradients("max pooling", backend.max_pool(x, table), x)
    yield from with_gradients("upsampling", backend.upsample(x, table[:, 0]), x)
