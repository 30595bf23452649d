"""Predicting many files."""

from collections.abc import Sequence
from pathlib import Path

from kpconv.errors import DataError
from kpconv.io._formats import find_clouds


def pair_outputs(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """The output of each input file. In an output folder, a folder's files keep their layout."""
    if len(paths) == 1 and not paths[0].is_dir() and out.suffix and not out.is_dir():
        return {find_clouds(paths)[0]: out}
    outputs: dict[Path, Path] = {}
    for path in paths:
        for file in find_clouds([path]):
            outputs[file] = out / (file.relative_to(path) if path.is_dir() else file.name)

    inputs = {file.resolve() for file in outputs}
    written: dict[Path, Path] = {}
    for file, output in outputs.items():
        if output.resolve() in inputs:
            raise DataError(f"{output} is an input. Choose another folder for the output.")
        if (other := written.setdefault(output, file)) != file:
            raise DataError(f"{other} and {file} would both be written to {output}.")
    return outputs
