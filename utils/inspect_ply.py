"""Prints what a prediction holds, and draws it. See --help."""

from kpconv.cli.scripts import inspect_ply

if __name__ == "__main__":
    inspect_ply()
