"""Where points come from."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.io._formats import read_chunks


@dataclass(frozen=True)
class Source:
    """One cloud of a data set: a tile, an area, a scan or a shape."""

    name: str
    files: tuple[Path, ...]  # A change to one of them outdates what was cached.
    read: Callable[[], Iterable[Cloud]]  # its points, in one part or several
    variant: str = ""  # tells apart two readings of the same files
    # Points that surround the source's own: the network sees them, but they get no label.
    context: Callable[[], Iterable[Cloud]] = tuple
    cached: bool = True  # False for what is quick to read and too numerous to store again
    labelled: bool = True  # False in a benchmark's hidden test set
    # Given a folder and each point's predicted code, writes what the benchmark's server takes.
    submit: Callable[[Path, np.ndarray], None] | None = None

    @classmethod
    def of_file(cls, path: Path, name: str | None = None, columns: Sequence[str] = ()) -> "Source":
        return cls(
            name or path.stem, (path,), lambda: read_chunks(path, columns), ",".join(columns)
        )

    @classmethod
    def of_cloud(cls, cloud: Cloud) -> "Source":
        return cls(cloud.name, (), lambda: [cloud], cached=False)


def sources_of_files(paths: Sequence[Path], columns: Sequence[str]) -> list[Source]:
    """Named after their files, with a number where two files share a name."""
    counts = Counter(path.stem for path in paths)
    return [
        Source.of_file(
            path, path.stem if counts[path.stem] == 1 else f"{path.stem}_{number}", columns
        )
        for number, path in enumerate(paths)
    ]
