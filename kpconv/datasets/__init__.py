"""Which sources make up each split, for a user's files and for the benchmarks."""
