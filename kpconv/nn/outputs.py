"""What a network returns: one tensor, or a dict in which "logits" holds the class scores."""

from typing import Any

import torch
from torch import Tensor

from kpconv.errors import ModelError
from kpconv.settings.network import LOGITS


def find_logits(outputs: Any) -> Tensor | None:
    logits = outputs.get(LOGITS) if isinstance(outputs, dict) else outputs
    return logits if torch.is_tensor(logits) else None


def logits_of(outputs: Any) -> Tensor:
    if (logits := find_logits(outputs)) is None:
        raise ModelError(
            f"The network gave {_in_words(outputs)}, and not a logit for each class. Return them "
            f"alone, or in a dict under {LOGITS!r}."
        )
    return logits


def by_name(outputs: Any, rows: int) -> dict[str, Tensor]:
    """The outputs with a row for each point, or for each shape. A lone tensor has the name ""."""
    named = outputs if isinstance(outputs, dict) else {"": outputs}
    kept = {n: v for n, v in named.items() if torch.is_tensor(v) and v.shape[:1] == (rows,)}
    if not kept:
        raise ModelError(
            f"The network gave {_in_words(outputs)}, with no tensor of {rows:,} rows. Return a "
            "tensor with a row for each point, or a dict of such tensors."
        )
    return kept


def as_float32(outputs: Any) -> Any:
    """Under autocast they have 16 bits, which are too few for a loss."""
    if type(outputs) is dict:
        return {name: as_float32(values) for name, values in outputs.items()}
    return outputs.float() if torch.is_tensor(outputs) and outputs.is_floating_point() else outputs


def _in_words(outputs: Any) -> str:
    if isinstance(outputs, dict):
        return f"a dict of {', '.join(map(repr, outputs))}"
    return (
        f"the shape {tuple(outputs.shape)}"
        if torch.is_tensor(outputs)
        else f"a {type(outputs).__name__}"
    )
