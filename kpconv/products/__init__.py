"""What a survey delivers: classified points with their heights, rasters, and their accuracy."""
