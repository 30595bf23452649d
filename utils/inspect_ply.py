"""Prints a prediction's class counts and scores, and draws it. See --help."""

from kpconv.cli._scripts import inspect_prediction

if __name__ == "__main__":
    inspect_prediction()
