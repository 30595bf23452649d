"""Every setting of a run, validated before any work starts."""

from typing import Any, Self

import pydantic

from kpconv.settings import Batching, Splitting, Training
from kpconv.settings.stored import from_stored
from kpconv.settings.training import Facts

__all__ = ["Config"]


class Config(Facts, Training, Batching, Splitting):
    """The settings of a run, checked when they are made and immutable afterwards.

    `kpconv.prepare` proposes from the data those of the first two groups that were not given.

    Args:
        **settings: Any of those in docs/settings.md. Lengths are metres unless it says cells.
            The content of a run's settings.yaml serves as it is.

    Raises:
        SettingsError: A name is unknown, or a value cannot work, alone or with the others.
    """

    def __init__(self, /, **settings: Any) -> None:
        if "format_version" in settings:
            settings = from_stored(settings, "The settings file")
        super().__init__(**settings)

    @pydantic.model_validator(mode="after")
    def _check_class_weights(self) -> Self:
        weights = self.class_weights
        if isinstance(weights, list) and self.classes and len(weights) != len(self.classes):
            raise ValueError(
                f"class_weights has {len(weights)} values for {len(self.classes)} classes."
            )
        if isinstance(weights, list) and not any(weights):
            raise ValueError("class_weights needs a value above zero.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_rehearsal(self) -> Self:
        if self.rehearse and self.instances:
            raise ValueError("rehearse adds crops that have no instances. Set rehearse=false.")
        return self
