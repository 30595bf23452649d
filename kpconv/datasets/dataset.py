"""What the trainer and the tester ask of a data set, and how a published one answers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import numpy as np

from kpconv.config import Config
from kpconv.data.source import Source, sources_of_files
from kpconv.errors import DataError, SettingsError
from kpconv.io.disk import row_slices
from kpconv.io.files import write_atomically
from kpconv.io.finding import find_clouds
from kpconv.settings import Splitting
from kpconv.specs import overlay

Split = Literal["train", "val", "test"]


class Dataset(Protocol):
    """A `split` of None is the one that a finished model is scored on."""

    def sources(self, config: Config, split: Split | None) -> list[Source]: ...

    def describe(self, config: Config, split: Split | None) -> str: ...

    def at(self, paths: list[str], config: Config) -> list[Source]:
        """The labelled files in `paths`, whatever their split."""

    def is_root(self, paths: list[str], config: Config) -> bool:
        """Whether `paths` names a whole data set, with splits of its own."""

    def propose(self, config: Config) -> Config:
        """Fill in what was not given and does not need crops to measure."""


Splits = dict[Split, list[Source]]

RIGID_ENCODER = ["simple", "resnetb"] + ["resnetb_strided", "resnetb", "resnetb"] * 4
DEFORMABLE_ENCODER = RIGID_ENCODER[:-5] + [
    block.replace("resnetb", "resnetb_deformable") for block in RIGID_ENCODER[-5:]
]
DECODER = ["nearest_upsample", "unary"] * 4

# What the recipes of the KPConv paper's code have in common.
PUBLISHED = {
    "architecture": RIGID_ENCODER + DECODER,
    "width": 128,
    "features": ["one"],
    "crop_shape": "sphere",
    "sampling": "potentials",
    "turn_grids": True,
    "class_weights": "none",
    "optimizer": "sgd",
    "learning_rate": 1e-2,
    "momentum": 0.98,
    "weight_decay": 1e-3,
    "warmup": 0,
    "tenfold_decay_epochs": 150,
    "batch_norm_momentum": 0.02,
    "epochs": 500,
    "steps_per_epoch": 500,
    "val_steps": 50,
    "test_protocol": "original",
}


def numbered(names: str, first_code: int = 0) -> dict[str, list[int]]:
    return {name: [code] for code, name in enumerate(names.split(), first_code)}


def parse_rows(
    content: Path | IO[bytes] | list[str], file: Path, columns: int, delimiter: str | None = None
) -> np.ndarray:
    """A text file of numbers with no header."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An empty file is no rows.
            rows = np.loadtxt(content, delimiter=delimiter, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise DataError(f"{file} must hold rows of {columns} numbers: {error}") from None
    if len(rows) and rows.shape[1] != columns:
        raise DataError(f"{file} must hold rows of {columns} numbers, not {rows.shape[1]}.")
    return rows.reshape(-1, columns)


def submit_lines(name: str, folder: Path, codes: np.ndarray) -> Path:
    with write_atomically(folder / f"{name}.txt") as stream:
        for rows in row_slices(len(codes)):
            stream.write("".join(f"{code}\n" for code in codes[rows].tolist()).encode())
    return folder / f"{name}.txt"


def split_by_name(
    sources: Sequence[Source], splitting: Splitting, part: Callable[[Source], str] | None = None
) -> Splits:
    """`part` gives what `held_out` calls a source, if that is not its own name."""
    splits: Splits = {"train": [], "val": [], "test": []}
    for source in sources:
        held_out = (part(source) if part else source.name) in splitting.held_out
        splits["test" if not source.labelled else "val" if held_out else "train"].append(source)
    return splits


@dataclass(frozen=True)
class Benchmark:
    name: str
    home: str  # where to get it
    layout: str  # the files expected below its root
    recipe: dict[str, Any]
    find: Callable[[Path, Config], Splits]  # gives no sources where the layout is missing
    # The classes, where the data set's own files or other settings decide them.
    read_classes: Callable[[Path, Config], dict[str, list[int]]] | None = None
    # Defaults that depend on which copy of it is there.
    read_settings: Callable[[Path, Config], dict[str, Any]] | None = None
    folds: Sequence[str] = ()  # the parts that cross-validation holds out in turn
    # What is validated on instead, in a partial copy that lacks the usual held-out part.
    stand_in: Callable[[Path, Config], str | None] | None = None
    scored_split: Split = "val"

    def root(self, config: Config) -> Path:
        if len(config.train_data) > 1 or config.val_data:
            raise DataError(
                f"{self.name} is read from one root folder. The setting held_out chooses its "
                "validation part."
            )
        return Path(config.train_data[0] if config.train_data else f"datasets/{self.name}")

    def sources(self, config: Config, split: Split | None) -> list[Source]:
        root, split = self.root(config), split or self.scored_split
        splits = self.find(root, config) if root.is_dir() else {}
        if any(splits.values()) and (split == "train" or not splits.get(split)):
            self._check_held_out(root, config)
        if splits.get(split):
            return splits[split]
        part = {"train": "training", "val": "validation", "test": "test"}[split]
        if split == "val" and config.held_out:
            part += f" ({', '.join(config.held_out)})"
        problem = f"has no {part} data" if any(splits.values()) else "was not found"
        can_use_val = split == "test" and splits.get("val")
        instead = " test_models.py --split val scores the validation data." if can_use_val else ""
        raise DataError(
            f"{self.name} {problem} in {root}. Get it from {self.home} and lay it out there as\n"
            f"    {self.layout}\nor name another folder with --data.{instead}"
        )

    def _check_held_out(self, root: Path, config: Config) -> None:
        """A misspelt part would be trained on. A partial copy may lack the recipe's own."""

        def validated(*parts: str) -> list[str]:
            return [s.name for s in self.find(root, config.replace(held_out=parts))["val"]]

        usual = self.recipe.get("held_out", [])
        for part in config.held_out:
            if part not in usual and validated(part) in ([], validated(f"no {part}")):
                example = f", as in held_out={','.join(usual)}" if usual else ""
                raise SettingsError(
                    f"held_out names {part!r}, which is no part of {self.name} in {root}. It takes "
                    f"the names of the parts to validate on{example}. A run holds out one fold."
                )

    def at(self, paths: list[str], config: Config) -> list[Source]:
        return sources_of_files(find_clouds(paths), config.columns)

    def is_root(self, paths: list[str], config: Config) -> bool:
        if len(paths) != 1 or Path(paths[0]).is_file():
            return False
        return not Path(paths[0]).exists() or any(self.find(Path(paths[0]), config).values())

    def propose(self, config: Config) -> Config:
        given = config.model_dump(exclude_unset=True)
        located = {"dataset": self.name, "train_data": self.root(config)}
        config = Config(**overlay(self.recipe, given | located))
        if self.read_settings is not None:
            found = self.read_settings(self.root(config), config)
            config = config.replace(**{n: value for n, value in found.items() if n not in given})
        if self.read_classes is not None and "classes" not in given:
            config = config.replace(classes=self.read_classes(self.root(config), config))
        return config

    def describe(self, config: Config, split: Split | None) -> str:
        split = split or self.scored_split
        held_out = ", ".join(config.held_out) if split == "val" else ""
        if self.stand_in is not None and split == "val":
            held_out = self.stand_in(self.root(config), config) or held_out
        return f"{self.name}'s {held_out or f'{split} split'}"
