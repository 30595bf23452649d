"""The steps of a plan. Each runs in C++, without Python's lock, and only at the rows asked of it.

Features are float32 arrays whose widths are padded to a multiple of 16. Rows that a step was not
asked for hold anything.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kpconv.geometry.extension import extension
from kpconv.geometry.levels import Level

VECTOR = 16  # floats


def native_layers() -> Any:
    """The layers in the widest instruction set that runs here; None without the C++ extension."""
    return next(iter(getattr(extension(), "LAYERS", {}).values()), None)


def padded(values: np.ndarray) -> np.ndarray:
    """A copy whose last axis is whole vectors."""
    *outer, width = values.shape
    out = extension().new_floats(int(np.prod(outer)), width + -width % VECTOR)
    out = out.reshape(*outer, out.shape[1])
    out[..., :width], out[..., width:] = values, 0
    return out


class Layer(NamedTuple):
    """A layer with its norm folded in, laid out as cpp_wrappers/layers/layers.h says."""

    weights: np.ndarray
    bias: np.ndarray
    inputs: int
    slope: float  # of the leaky ReLU that follows
    takes_shortcut: bool = False


class Kernel(NamedTuple):
    points: np.ndarray  # (K, 3)
    extent: float


@dataclass
class Pass:
    """What the steps share while they run once."""

    levels: dict[int, Level]
    threads: int
    context: np.ndarray | None = None  # what the wide steps made of the context cells
    skips: list[np.ndarray] = field(default_factory=list)
    assignments: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @functools.cached_property
    def native(self) -> Any:
        return native_layers()


@dataclass
class Linear:
    """Layers that look at one row at a time. Its subclasses start otherwise."""

    level: int
    layers: list[Layer]

    def needs(self, rows: np.ndarray, this: Pass) -> np.ndarray:
        """The rows of its input that decide those `rows` of its output."""
        return rows

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        return this.native.run_chain(x, self.layers, rows, this.threads)


@dataclass
class Convolution(Linear):
    """Its first layer looks at each row's neighbours."""

    kernel: Kernel

    def needs(self, rows: np.ndarray, this: Pass) -> np.ndarray:
        mask = this.native.linked_to(this.levels[self.level].linked, rows)
        mask[rows] = True  # for a shortcut
        return _rows_in(mask)


@dataclass
class Rigid(Convolution):
    """Its first layer is a rigid KPConv of the first `channels`, and may take the row itself."""

    channels: int

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        level, kernel = this.levels[self.level].linked, self.kernel
        return this.native.run_chain(
            x, self.layers, rows, this.threads, level=level, kernel=kernel, channels=self.channels
        )


@dataclass
class Depthwise(Convolution):
    """A residual block whose first layer is a depthwise convolution."""

    shortcut: Linear | None

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        level = this.levels[self.level].linked
        # A level's blocks have the same kernel points, and its first is asked for the most rows.
        if self.level not in this.assignments:
            this.assignments[self.level] = this.native.assign(
                level, self.kernel, rows, this.threads
            )
        return this.native.run_chain(
            x,
            self.layers,
            rows,
            this.threads,
            shortcut=self.shortcut.run(x, rows, this) if self.shortcut else x,
            level=level,
            assignment=this.assignments[self.level],
        )


@dataclass
class Upsample(Linear):
    """Back on `level`, its first layer takes the skip, and adds the row of each point's parent."""

    def needs(self, rows: np.ndarray, this: Pass) -> np.ndarray:
        mask = np.zeros(len(this.levels[self.level + 1].xyz), bool)
        mask[this.levels[self.level].parents.take(rows)] = True
        return _rows_in(mask)

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        parents = this.levels[self.level].parents
        return this.native.run_chain(this.skips.pop(), self.layers, rows, this.threads, x, parents)


class AddContext(Linear):
    """Its first layer adds the row of each point's nearest context cell."""

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        parents = this.levels[self.level].parents
        return this.native.run_chain(x, self.layers, rows, this.threads, this.context, parents)


@dataclass
class Pool:
    """From `level` to the next, where a cell takes the maximum of its members."""

    level: int

    def needs(self, rows: np.ndarray, this: Pass) -> np.ndarray:
        mask = np.zeros(len(this.levels[self.level + 1].xyz), bool)
        mask[rows] = True
        return _rows_in(mask.take(this.levels[self.level].parents))

    def run(self, x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
        this.skips.append(x)
        size, parents = len(this.levels[self.level + 1].xyz), this.levels[self.level].parents
        return this.native.pool(x, parents, self.needs(rows, this), size)


Step = Linear | Pool


def run_steps(steps: Sequence[Step], x: np.ndarray, rows: np.ndarray, this: Pass) -> np.ndarray:
    """Compute those `rows` of the last step, and of each earlier one only what they depend on.

    So the halo around the rows shrinks from layer to layer.
    """
    needed = [rows.astype(np.int32)]
    for step in steps[:0:-1]:
        needed.append(step.needs(needed[-1], this))
    x = x if type(steps[0]) in (Linear, Rigid) else padded(x)
    for step in steps:
        x = step.run(x, needed.pop(), this)
    return x


def _rows_in(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask).astype(np.int32)
