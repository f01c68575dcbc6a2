"""Importing, drawing and editing 5,000 polygons of 33 vertices on a slide of 250 mm².

python -m benchmarks.performance.annotations

Times exclude napari's texture upload.
"""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely

from benchmarks.common import print_result
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.gui.layers.annotations.renderer import AnnotationRenderer
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.annotations.outlines import Region
from napari_srma.io.annotations.reader import read_outlines
from napari_srma.io.exports.segmentation import export_annotations
from napari_srma.workflows.annotations.editing import paint_region, snap_regions

FRAME = SlideFrame(slide="slide", slide_size=(40_000, 25_000))


def time_call[T](name: str, call: Callable[[], T]) -> T:
    start_time = time.process_time()
    result = call()
    print_result(name, f"{(time.process_time() - start_time) * 1000:.0f} ms of CPU")
    return result


def main() -> None:
    centres = np.mgrid[200:40_000:400, 250:25_000:500].reshape(2, -1).T
    discs = shapely.buffer(shapely.points(centres), 150)
    names = np.resize(["Tumor", "Stroma", "Necrosis"], len(discs)).tolist()
    annotations = Annotations(snap_regions(list(map(Region, names, discs))))
    with TemporaryDirectory() as directory:
        path = Path(directory, "annotations.geojson")
        time_call("Export", lambda: export_annotations(annotations, path, FRAME))
        time_call("Import", lambda: snap_regions(read_outlines(path).regions))
    stroke = shapely.LineString([(1000, 1000), (5000, 3000)]).buffer(100)
    time_call("A brush stroke", lambda: paint_region(annotations.regions, stroke, "Tumor"))
    renderer = time_call(
        "Updating the layer", lambda: AnnotationRenderer(FRAME, annotations, COLORECTAL_CLASSES)
    )
    time_call("Drawing the whole slide", lambda: renderer.render_view(Grid(0, 0, 25, (1000, 1600))))
    time_call("Drawing a field at 10×", lambda: renderer.render_view(Grid(0, 0, 2, (1000, 1600))))


if __name__ == "__main__":
    main()
