"""Label and score maps as OME-TIFF and PNG, with one pixel for each grid cell."""

import hashlib
import json
import math
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, PngImagePlugin

from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.grid import Grid
from napari_srma.core.maps import LabelMap, ScoreMap
from napari_srma.core.text import replace_control_characters

_TILE_PX = 256


def _get_label_names(classes: ClassSet) -> dict[int, str]:
    return {NOT_ANALYSED: "not analysed"} | dict(enumerate(classes.codes, start=1))


def build_palette(classes: ClassSet) -> np.ndarray:
    """Return uint8 RGB for each label value, shape `(len(classes) + 1, 3)`."""
    return np.array([(0, 0, 0), *(tissue_class.colour for tissue_class in classes)], np.uint8)


def _write_pyramid(path: Path, values: np.ndarray, grid: Grid, metadata: dict[str, Any]) -> None:
    sublevel_count = max(math.ceil(math.log2(max(grid.shape) / _TILE_PX)), 1)
    # A UUID derived from the content makes the output reproducible byte for byte.
    content_id = uuid.UUID(bytes=hashlib.sha256(np.ascontiguousarray(values).data).digest()[:16])
    metadata |= {
        "PhysicalSizeX": grid.cell_um,
        "PhysicalSizeY": grid.cell_um,
        "UUID": content_id.urn,
    }
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for level in range(sublevel_count + 1):
            step = 2**level
            tiff.write(
                values[..., ::step, ::step],
                photometric="minisblack",
                tile=(_TILE_PX, _TILE_PX),
                compression="zlib",
                compressionargs={"level": 3},
                resolution=(1e4 / (grid.cell_um * step),) * 2,
                resolutionunit="centimeter",
                subifds=None if level else sublevel_count,
                subfiletype=1 if level else 0,
                metadata=None if level else metadata,
            )


def write_label_tiff(path: Path, labels: LabelMap) -> None:
    names = _get_label_names(labels.classes)
    metadata = {
        "axes": "YX",
        "Name": "labels",
        "Description": json.dumps({"classes": names}),
        "MapAnnotation": {
            str(value): replace_control_characters(code) for value, code in names.items()
        },
    }
    _write_pyramid(path, labels.values, labels.grid, metadata)


def write_score_tiff(path: Path, scores: ScoreMap) -> None:
    channel_names = list(map(replace_control_characters, scores.classes.codes))
    metadata = {"axes": "CYX", "Name": "scores", "Channel": {"Name": channel_names}}
    _write_pyramid(path, scores.values, scores.grid, metadata)


def write_label_png(path: Path, labels: LabelMap) -> None:
    image = Image.fromarray(labels.values)
    image.putpalette(build_palette(labels.classes).tobytes())
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Description", json.dumps({"classes": _get_label_names(labels.classes)}))
    image.save(path, "PNG", pnginfo=png_info, dpi=(25400 / labels.grid.cell_um,) * 2, bits=8)
