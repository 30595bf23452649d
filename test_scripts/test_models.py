"""Scores trained models, ours or the original's, and writes their predictions. See --help."""

from kpconv.cli.scripts import score_models

if __name__ == "__main__":
    score_models()
