"""Draws surveys.png from the delivery of one tile: python docs/surveys.py TILE.laz"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from matplotlib.figure import Figure

from kpconv.report.survey import PALETTE, hillshade

with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, "-m", "kpconv", "deliver", sys.argv[1], "--out", folder]
    subprocess.run([*command, "--resolution", "1", "--keep", "none"], check=True)
    rasters = []
    for kind in ("dtm", ".kpconv", "chm"):
        with rasterio.open(next(Path(folder, kind).glob("*.tif"))) as tiff:
            rasters.append(tiff.read(1, masked=True))

dtm, codes, chm = rasters
figure = Figure(figsize=(13, 3.6), layout="constrained")
terrain, classes, canopy = panels = figure.subplots(1, 3)
terrain.imshow(hillshade(dtm.filled(np.nan), 1), cmap="gray", vmin=0, vmax=1)
classes.imshow(PALETTE[codes.filled(0)])
figure.colorbar(canopy.imshow(chm, cmap="Greens"), label="m", shrink=0.7)
for axes, title in zip(panels, ("Terrain", "Classes", "Canopy height"), strict=True):
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
