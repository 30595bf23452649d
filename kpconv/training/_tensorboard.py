"""A run's numbers, for TensorBoard too."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kpconv.errors import SettingsError

Record = Callable[[int, Mapping[str, float | None]], None]


@contextlib.contextmanager
def recording(folder: Path | None, first_step: int) -> Iterator[Record]:
    """Without a folder, nothing is recorded. What lies beyond `first_step` is being done again."""
    if folder is None:
        yield lambda step, values: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise SettingsError("tensorboard=true needs TensorBoard: pip install tensorboard") from None
    with SummaryWriter(folder, purge_step=first_step + 1) as writer:

        def record(step: int, values: Mapping[str, float | None]) -> None:
            for name, value in values.items():
                if value is not None:
                    writer.add_scalar(name, value, step)

        yield record
