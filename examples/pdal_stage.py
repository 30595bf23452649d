"""kpconv as a stage of a PDAL pipeline: it fills Classification and HeightAboveGround.

pdal_stage.json is the pipeline, and docs/python.md has the command.
"""

import numpy as np

import kpconv
from kpconv.products import heights_above_ground


def classify(ins, outs):
    """PDAL's filters.python calls it with all the points, as an array for each dimension."""
    fields = {name: ins[name] for name in ("Intensity", "ReturnNumber", "NumberOfReturns")}
    xyz = np.column_stack([ins["X"], ins["Y"], ins["Z"]])
    # PDAL puts the points' coordinate system among the globals. It gives their units.
    cloud = kpconv.Cloud(xyz, fields, crs=globals().get("spatialreference", {}).get("wkt") or None)
    labels = kpconv.Predictor("asprs").predict(cloud).labels
    outs["Classification"] = labels
    outs["HeightAboveGround"] = heights_above_ground(cloud, labels).astype(np.float64)
    return True
