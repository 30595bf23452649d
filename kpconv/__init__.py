"""Point-cloud segmentation with kernel point convolution."""
