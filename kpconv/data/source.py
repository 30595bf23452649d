"""Where points come from, and their coordinates as metres."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.errors import DataError
from kpconv.features.table import find_feature
from kpconv.io.formats import read_chunks
from kpconv.settings import CellSettings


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
    # Given a folder and each point's predicted code, writes the file that a server takes.
    submit: Callable[[Path, np.ndarray], Path] | None = None
    footprint: Footprint | None = None

    @classmethod
    def of_file(cls, path: Path, name: str | None = None, columns: Sequence[str] = ()) -> "Source":
        return cls(
            name or path.stem, (path,), lambda: read_chunks(path, columns), ",".join(columns)
        )

    def for_labelling(self, settings: CellSettings, also: Sequence[str] = ()) -> "Source":
        """Of one file: a copy that decodes only what the model reads, and `also` those fields."""
        needed = [field for name in settings.features for field in find_feature(name).fields]
        needed += ["classification", "withheld", *settings.batch_fields, *also]
        return replace(self, read=lambda: read_chunks(self.files[0], settings.columns, needed))

    def positions(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each part's place among the points, and its coordinates as the file has them."""
        done = 0
        for cloud in self.read():
            yield slice(done, done := done + len(cloud)), cloud.xyz

    @classmethod
    def of_cloud(cls, cloud: Cloud) -> "Source":
        return cls(cloud.name, (), lambda: [cloud], cached=False)


def sources_of_files(paths: Sequence[Path], columns: Sequence[str]) -> list[Source]:
    """Named after their files, with a number where two files share a name."""
    stems = [path.stem for path in paths]
    counts = Counter(stems)
    return [
        Source.of_file(path, stem if counts[stem] == 1 else f"{stem}_{number}", columns)
        for number, (path, stem) in enumerate(zip(paths, stems, strict=True))
    ]


def sources_of_clouds(clouds: Sequence[Cloud], split: str) -> list[Source]:
    """Each is taken from the sequence when it is needed, and is cached by its content."""

    def source(number: int) -> Source:
        cloud = clouds[number]
        if not isinstance(cloud, Cloud):
            raise DataError(f"{split}[{number}] is a {type(cloud).__name__}, not a kpconv.Cloud.")
        arrays = [cloud.xyz, *cloud.fields.values()]
        facts = list(cloud.fields), [(a.dtype, a.shape) for a in arrays], cloud.units, cloud.crs
        ours = cloud.predicted_fields, cloud._overwritten, cloud._height_unit
        digest = hashlib.sha256(repr([facts, cloud.las_codes, ours]).encode())
        for array in arrays:
            digest.update(array.tobytes())
        return Source(f"{split}_{number}", (), lambda: [clouds[number]], digest.hexdigest())

    if isinstance(clouds, Cloud | str | Path) or not hasattr(clouds, "__getitem__"):
        raise DataError(f"{split} must be a sequence of Clouds, not a {type(clouds).__name__}.")
    if len(clouds) == 0:
        raise DataError(f"{split} holds no cloud.")
    return [source(number) for number in range(len(clouds))]
