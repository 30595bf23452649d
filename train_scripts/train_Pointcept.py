"""Trains on Pointcept's folders of .npy files, as docs/benchmarks.md describes. See --help."""

from kpconv.cli.scripts import train_benchmark

if __name__ == "__main__":
    train_benchmark("Pointcept")
