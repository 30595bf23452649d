"""The clouds of a split, subsampled once and opened on demand."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from kpconv._progress import progress
from kpconv.config import Config
from kpconv.data._cache import Arrays, ensure_entry, entry_path, open_entry
from kpconv.data._cells import Cells
from kpconv.data._channels import channel_slices
from kpconv.data._source import Source
from kpconv.data._subsampling import Census, subsample_source

_log = logging.getLogger(__name__)

_OPEN_AT_ONCE = 16
_DECIDING_SETTINGS = {"label_field", "unit", "feature_scaling", "cell_size", "normalize_shapes"}


class CloudSet:
    def __init__(self, sources: Sequence[Source], config: Config) -> None:
        self.sources, self._config = sources, config
        settings = [
            config.model_dump(mode="json", include=_DECIDING_SETTINGS),
            list(config.classes.values()),
            list(channel_slices(config)),
            config.augment_returns_drop > 0,
        ]
        self._paths = [entry_path(source, settings) for source in sources]
        self._open = functools.lru_cache(_OPEN_AT_ONCE)(self._load)
        censuses = []
        with progress("Subsampling") as report:
            for source, path in zip(sources, self._paths, strict=True):
                censuses.append(
                    Census(**ensure_entry(path, functools.partial(self._build, source)))
                )
                report(len(censuses) / len(sources), source.name)

        self.sizes = np.array([census.cells for census in censuses])
        self.densities = [census.density for census in censuses if census.cells]
        self.class_cells = np.array([census.class_cells for census in censuses])  # (clouds, C)
        self.class_points = np.sum([census.class_points for census in censuses], axis=0)  # (C,)
        self.unlisted = sum((Counter(dict(c.unlisted)) for c in censuses), Counter[int]())

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, cloud: int) -> Cells:
        return self._open(int(cloud))

    def _build(self, source: Source) -> tuple[dict, Arrays]:
        cells, census = subsample_source(source, self._config, labelled=True)
        return asdict(census), vars(cells) if source.cached else {}

    def _load(self, cloud: int) -> Cells:
        source, path = self.sources[cloud], self._paths[cloud]
        if not source.cached:
            return subsample_source(source, self._config, labelled=True)[0]
        if not path.exists():  # The cache was cleared during the run.
            ensure_entry(path, functools.partial(self._build, source))
        return Cells(**open_entry(path)[1])


def report_unlisted(unlisted: Counter[int], where: str) -> None:
    if unlisted:
        counts = ", ".join(f"{code} ({count:,} points)" for code, count in sorted(unlisted.items()))
        _log.info("Ignored in the %s, since no class lists them: codes %s.", where, counts)
