"""Small annotated slides with known classes."""

import json

import numpy as np
import shapely

from support.builders import make_background, make_texture, write_tiff


def make_fibres(height, width):
    """Pink horizontal stripes, which stand for stroma."""
    stripes = 25 * np.sin(np.arange(height) / 1.5)[:, None, None]
    return np.broadcast_to(np.add(stripes, (225, 140, 190)), (height, width, 3)).astype(np.uint8)


def write_annotations(path, regions):
    """Write QuPath GeoJSON from (name, (left, top, right, bottom)) pairs."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(*box)),
            "properties": {"classification": {"name": name}},
        }
        for name, box in regions
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_slide(directory, name, regions=None, seed=0, mpp=2):
    """Write 640 × 480 px: tumour up to x 256, stroma up to x 512, and then glass."""
    directory.mkdir(parents=True, exist_ok=True)
    rgb = make_background(480, 640)
    rgb[:, :256], rgb[:, 256:512] = make_texture(480, 256, seed), make_fibres(480, 256)
    if regions is not None:
        write_annotations(directory / f"{name}.geojson", regions)
    return write_tiff(directory / f"{name}.tiff", rgb, mpp)


TOP_REGIONS = [("Tumor", (0, 0, 256, 224)), ("Stroma", (256, 0, 512, 224))]
BOTTOM_REGIONS = [("Tumor", (32, 288, 224, 448)), ("Stroma", (288, 288, 480, 448))]
