"""Where points come from, and their coordinates as metres."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.features.table import find_feature
from kpconv.io.formats import read_chunks


@dataclass(frozen=True, eq=False)
class Footprint:
    """Where a file lies among those that are labelled with it."""

    box: np.ndarray  # (2, 2) in metres: the lowest and highest x and y, with the halo
    points: int
    neighbors: tuple["Source", ...]  # the files that lend it a halo
    overlaps: bool  # whether another file covers the same land, as a separate scene
    system: object  # equal for files whose coordinates compare


@dataclass(frozen=True)
class Source:
    """One cloud of a data set: a tile, an area, a scan or a shape."""

    name: str
    files: tuple[Path, ...]  # A change to one of them outdates what was cached.
    read: Callable[[], Iterable[Cloud]]  # its points, in one part or several
    variant: str = ""  # tells apart two readings of the same files
    # More points of the same scene: the network sees them, but they get no label.
    halo: Callable[[], Iterable[Cloud]] = tuple
    cached: bool = True  # False for what is quick to read and too numerous to store again
    labelled: bool = True  # False in a benchmark's hidden test set
    # Given a folder and each point's predicted code, writes what the benchmark's server takes.
    submit: Callable[[Path, np.ndarray], None] | None = None
    footprint: Footprint | None = None

    @classmethod
    def of_file(cls, path: Path, name: str | None = None, columns: Sequence[str] = ()) -> "Source":
        return cls(
            name or path.stem, (path,), lambda: read_chunks(path, columns), ",".join(columns)
        )

    def for_labelling(self, config: Config) -> "Source":
        """Of one file: a copy that decodes only what the model reads."""
        needed = [field for name in config.features for field in find_feature(name).fields]
        needed += ["classification", "withheld"]
        return replace(self, read=lambda: read_chunks(self.files[0], config.columns, needed))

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
