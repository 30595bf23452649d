"""A prediction that also writes the network's other outputs, each as fields."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import SettingsError
from kpconv.inference.cell_outputs import CellOutputs
from kpconv.inference.driver import CodeChanges, Writer
from kpconv.inference.engine import Engine
from kpconv.inference.labelling import Labelling, Mosaic
from kpconv.inference.output import _EXTRAS, Output
from kpconv.io.additions import Additions
from kpconv.io.columns import flat_fields


def output_for(
    engine: Engine, extra: Sequence[str], into: str | None, keep: Sequence[int] | None
) -> Output:
    """`extra` may name outputs of the network too."""
    names, known = [name for name in extra if name not in _EXTRAS], engine.known_outputs()
    if not names or known == {"": (len(engine.config.classes),)}:
        return Output(extra, into, keep)
    if known is not None:
        _check_names(names, known)
    return _WithOutputs(
        [name for name in extra if name in _EXTRAS], into, keep, names=names, engine=engine
    )


@dataclass(frozen=True, kw_only=True)
class _WithOutputs(Output):
    names: Sequence[str]
    engine: Engine = field(repr=False)
    found: CellOutputs | None = field(default=None, repr=False)  # of one mosaic

    def __post_init__(self) -> None:
        Output([*self.extra, _EXTRAS[0]], self.into, self.keep)  # Something is always written.
        if self.into in self.names:
            raise SettingsError(f"--into cannot be {self.into!r}, which --extra writes.")

    def writer(self, mosaic: Mosaic) -> Writer:
        source, labelling = mosaic.parts[0]
        if len(labelling.cells) == 0 and self.engine.known_outputs() is None:
            found = CellOutputs(np.zeros((0, 1)), dict.fromkeys(self.names, ()))
        else:
            found = self.engine.cell_outputs(source.name, labelling.cells, "outputs")
        _check_names(self.names, found.shapes)
        return replace(self, found=found).write

    def _additions(self, labelling: Labelling, changes: CodeChanges) -> Additions:
        additions, found = super()._additions(labelling, changes), self.found
        assert found is not None

        def fields(points: slice) -> dict[str, np.ndarray]:
            outputs = found.at(labelling.cells, points)
            chosen = {name: outputs[name] for name in self.names}
            chosen |= {name: v[:, 0] for name, v in chosen.items() if v.shape[1:] == (1,)}
            nowhere = np.zeros((len(chosen[self.names[0]]), 3))
            return additions.fields(points) | flat_fields(Cloud(nowhere, chosen))

        return replace(additions, fields=fields)


def _check_names(names: Sequence[str], outputs: Collection[str]) -> None:
    if unknown := [name for name in names if name not in outputs]:
        known = ", ".join([*_EXTRAS, *filter(None, outputs)])
        raise SettingsError(f"With this model, --extra takes {known} or none, not {unknown[0]!r}.")
