"""Scores of a model on labelled clouds, and the files of a benchmark's test."""
