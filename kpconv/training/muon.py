"""Muon (Jordan et al., 2024): a linear layer's step is its momentum, made nearly orthogonal.

torch's own computes in bfloat16, which most processors only emulate, one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kpconv.nn.layers import Projection

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_SIZE = 0.2  # the typical size of AdamW's step, which lets the two share a learning rate
_NARROWEST = 16  # A thinner matrix has too few directions to even out.


class Muon(torch.optim.Optimizer):
    """For the weights of the network's projections. Another optimiser takes the rest."""

    def __init__(self, net: nn.Module, momentum: float, weight_decay: float) -> None:
        weights = [part.linear.weight for part in net.modules() if isinstance(part, Projection)]
        self.weights = [weight for weight in weights if min(weight.shape) >= _NARROWEST]
        super().__init__([{"params": self.weights}], {})
        self._momentum, self._weight_decay = momentum, weight_decay

    @torch.no_grad()
    def move(self, learning_rate: float) -> None:
        # Each call does all the weights, since a GPU's time goes to launching kernels.
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        moving: list[Tensor] = [weight for weight in self.weights if weight.grad is not None]
        if not moving:
            return
        for weight in moving:
            if "average" not in self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        averages = [self.state[weight]["average"] for weight in moving]
        torch._foreach_mul_(averages, self._momentum)
        torch._foreach_add_(averages, gradients)
        steps = orthogonalize(torch._foreach_add(gradients, averages, alpha=self._momentum))
        torch._foreach_mul_(moving, 1 - learning_rate * self._weight_decay)
        torch._foreach_sub_(moving, [step.contiguous() for step in steps], alpha=learning_rate)


def orthogonalize(matrices: Sequence[Tensor]) -> list[Tensor]:
    """By Newton-Schulz iterations, on all the matrices of one shape at once."""
    alike, results = defaultdict(list), list(matrices)
    for number, matrix in enumerate(matrices):
        alike[min(matrix.shape), max(matrix.shape)].append(number)
    a, b, c = _COEFFICIENTS
    for (rows, columns), numbers in alike.items():
        x = torch.stack(
            [matrices[n] if len(matrices[n]) == rows else matrices[n].T for n in numbers]
        )
        x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        for number, step in zip(numbers, x * (_ADAM_SIZE * columns**0.5), strict=True):
            results[number] = step if len(matrices[number]) == rows else step.T
    return results
