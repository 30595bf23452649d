"""Draws objects.png from the delivery of one tile: python docs/objects.py TILE.laz"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import shapely
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image

from kpconv.io.geopackage import read_shapes
from kpconv.report.survey import hillshade

STYLES = {"trees": ("#1b7f2a", 0.5), "water": ("#1464d2", 1.8), "buildings": ("#d8281e", 1.3)}

axes = Figure(figsize=(7, 7)).add_axes((0, 0, 1, 1))
with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, "-m", "kpconv", "deliver", sys.argv[1], "--out", folder]
    subprocess.run([*command, "--keep", "none"], check=True)
    with rasterio.open(next(Path(folder, "dsm").glob("*.tif"))) as tiff:
        shade = hillshade(tiff.read(1, masked=True).filled(np.nan), tiff.res[0])
        left, bottom, right, top = tiff.bounds
    axes.imshow(shade, cmap="gray", vmin=-1.2, vmax=1, extent=(left, right, bottom, top))
    for layer, (color, width) in STYLES.items():
        rings = shapely.get_rings(read_shapes(Path(folder, "objects.gpkg"), layer)[0])
        lines = list(map(shapely.get_coordinates, rings))
        axes.add_collection(LineCollection(lines, colors=color, linewidths=width))
axes.set_axis_off()
axes.figure.savefig(drawn := io.BytesIO(), dpi=110, bbox_inches="tight", pad_inches=0)
few_colors = Image.open(drawn).convert("RGB").quantize(48, Image.Quantize.FASTOCTREE)
few_colors.save(Path(__file__).with_suffix(".png"), optimize=True)
