"""Trains on S3DIS with the recipe of KPConvX-L, which docs/benchmarks.md gives. See --help."""

from kpconv.cli.scripts import train_benchmark

if __name__ == "__main__":
    train_benchmark("S3DIS_large")
