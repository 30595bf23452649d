"""The `kpconv` command: arguments and printing only. Heavy imports wait until a command runs."""

from kpconv.cli._app import main

__all__ = ["main"]
