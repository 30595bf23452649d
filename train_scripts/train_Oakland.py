"""Trains on Oakland with our recipe, which docs/benchmarks.md gives. See --help."""

from kpconv.cli.scripts import train_benchmark

if __name__ == "__main__":
    train_benchmark("Oakland")
