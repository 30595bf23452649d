"""The mistakes a user can mend. Each message names the cause and, if it can, the remedy."""

__all__ = ["DataError", "KPConvError", "ModelError", "SettingsError"]


class KPConvError(Exception):
    """The base of the errors below. The command line prints it and exits with status 2."""


class DataError(KPConvError, ValueError):
    """A cloud or a file cannot be read, used or written."""


class SettingsError(KPConvError, ValueError):
    """A setting is unknown or has a value that cannot work."""


class ModelError(KPConvError):
    """A checkpoint or a run folder cannot be opened or continued."""
