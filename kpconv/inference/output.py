"""What a prediction writes into a user's file."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.config import Config
from kpconv.data.labels import class_codes
from kpconv.errors import DataError, SettingsError
from kpconv.inference.engine import Mosaic
from kpconv.inference.labelling import Labelling
from kpconv.io.additions import Additions
from kpconv.io.formats import check_into, check_output, write_with_additions

_EXTRAS = ("preds", "confidence", "probabilities")
_UNCLASSIFIED, _NOISE_CLASSES = (0, 1), ("low_noise", "high_noise")

CodeChanges = Counter[tuple[int, int]]  # the points that went from each old code to each new one


@dataclass(frozen=True)
class Output:
    extra: Sequence[str] = _EXTRAS[:2]
    into: str | None = None
    keep: Sequence[int] | None = None
    margin = 0

    def __post_init__(self) -> None:
        if unknown := [name for name in self.extra if name not in _EXTRAS]:
            raise SettingsError(f"--extra takes {', '.join(_EXTRAS)} or none, not {unknown[0]!r}.")
        if self.into is None and self.keep is not None:
            raise SettingsError("--keep needs --into.")
        if self.into is None and not self.extra:
            raise SettingsError("With --extra none and no --into, nothing would be written.")
        if self.into is not None and self.into.lower() in (*"xyz", *_EXTRAS):
            raise SettingsError(f"--into cannot be {self.into!r}.")

    def check(self, path: Path, out: Path, config: Config) -> None:
        """Refuse, before any work, what could not be written."""
        if path.exists() and out.exists() and path.samefile(out):
            raise DataError(f"{out} is the input. Choose another name for the output.")
        check_output(out)
        if self.into is not None:
            check_into(path, out, self.into, class_codes(config))

    def files(self, out: Path) -> list[Path]:
        return [out]

    def writer(self, mosaic: Mosaic) -> Callable[[Labelling, Path, Path], CodeChanges]:
        return self.write

    def write(self, labelling: Labelling, path: Path, out: Path) -> CodeChanges:
        changes: CodeChanges = Counter()
        write_with_additions(
            path, labelling.task.config.columns, out, self._additions(labelling, changes)
        )
        return changes

    def _additions(self, labelling: Labelling, changes: CodeChanges) -> Additions:
        """As the writer asks for `into`, `changes` counts what happens to it."""
        config = labelling.task.config

        def fields(points: slice) -> dict[str, np.ndarray]:
            prediction = labelling.prediction(points)
            every = {
                "preds": {"preds": prediction.labels},
                "confidence": {"confidence": prediction.confidence},
                "probabilities": dict(
                    zip(_probability_names(config), prediction.probabilities.T, strict=True)
                ),
            }
            return {n: v for name in _EXTRAS if name in self.extra for n, v in every[name].items()}

        def merge(old: np.ndarray | None, points: slice) -> np.ndarray:
            prediction = labelling.prediction(points)
            if old is None:
                return prediction.labels
            is_kept = kept_codes(old, config, self.keep) | (prediction.confidence == 0)
            new = np.where(is_kept, old, prediction.labels)
            changes.update(count_changes(old, new))
            return new

        return Additions(fields, config.classes, self.into, merge)


def kept_codes(codes: np.ndarray, config: Config, keep: Sequence[int] | None) -> np.ndarray:
    """By default, those that the model does not cover, and the noise that a supplier has found."""
    if keep is not None:
        return np.isin(codes, keep)
    covered = [c for name, own in config.classes.items() for c in own if name not in _NOISE_CLASSES]
    return ~np.isin(codes, [*covered, *_UNCLASSIFIED])


def count_changes(old: np.ndarray, new: np.ndarray) -> CodeChanges:
    if old.dtype == new.dtype == np.uint8:  # As in LAS. Counting is much faster than sorting.
        counts = np.bincount(old.astype(np.intp) * 256 + new)
        return Counter({divmod(int(pair), 256): int(counts[pair]) for pair in counts.nonzero()[0]})
    pairs, counts = np.unique(np.nan_to_num(old) + 1j * np.nan_to_num(new), return_counts=True)
    return Counter({(int(p.real), int(p.imag)): int(n) for p, n in zip(pairs, counts, strict=True)})


def _probability_names(config: Config) -> list[str]:
    """Plain and short enough for any format; by code if that would make two the same."""
    names = [re.sub(r"\W", "_", name, flags=re.ASCII)[:20] for name in config.classes]
    distinct = len({name.lower() for name in names}) == len(names)
    return [f"prob_{name}" for name in (names if distinct else class_codes(config).tolist())]
