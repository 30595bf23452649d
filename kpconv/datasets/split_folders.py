"""Folders named train, val and test within a user's data are its splits, at whatever depth."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kpconv.datasets.dataset import Split

SPLIT_OF_NAME: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_Names = tuple[str, ...]  # of folders, from the top down


class Place(NamedTuple):
    """Where a file lies below the folder that the user named."""

    split: Split | None
    folders: tuple[str, ...]  # from the top down, without that of its split


def places_of(files: Sequence[Path], paths: Sequence[str]) -> dict[Path, Place]:
    """Splits lie side by side, at one depth. A lone folder named `train` may be a class."""
    named, below = set(map(Path, paths)), defaultdict[Path, dict[_Names, _Names]](dict)
    for parts, file in {file.parts[:-1]: file for file in files}.items():
        top = next((folder for folder in file.parents if folder in named), file.parent)
        below[top][parts] = parts[len(top.parts) :]
    places = {}  # of each folder
    for group in below.values():
        depth = _depth_of_splits(set(group.values()))
        for parts, folders in group.items():
            split = None if depth is None else _split_at(folders, depth)
            rest = tuple(name for n, name in enumerate(folders) if not (split and n == depth))
            places[parts] = Place(split, rest)
    return {file: places[file.parts[:-1]] for file in files}


def _split_at(folders: tuple[str, ...], depth: int) -> Split | None:
    return SPLIT_OF_NAME.get(folders[depth].lower()) if depth < len(folders) else None


def _depth_of_splits(branches: set[tuple[str, ...]]) -> int | None:
    for depth in range(max(map(len, branches))):
        splits = {_split_at(folders, depth) for folders in branches}
        if "train" in splits and splits & {"val", "test"}:
            return depth
    return None
