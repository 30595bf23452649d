"""Private: from a source of points to batches, through cells, crops and features."""
