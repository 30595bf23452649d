"""What the trainer and the tester ask of a data set."""

from typing import Literal, Protocol

from kpconv.config import Config
from kpconv.data._source import Source

Split = Literal["train", "val", "test"]


class Dataset(Protocol):
    def sources(self, config: Config, split: Split) -> list[Source]: ...

    def at(self, paths: list[str], config: Config) -> list[Source]:
        """What `kpconv test MODEL PATH...` scores."""

    def propose(self, config: Config) -> Config:
        """Fill in what was not given and does not need crops to measure."""

    def describe_validation(self, config: Config) -> str: ...
