"""From a source of points to batches, through cells, crops and features."""
