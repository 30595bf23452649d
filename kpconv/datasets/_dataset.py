"""What the trainer and the tester ask of a data set."""

from typing import Literal, Protocol

from kpconv.config import Config
from kpconv.data._source import Source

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
