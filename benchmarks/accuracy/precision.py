"""Agreement of the default precision with float, on one square of tissue from each slide.

Set ONEDNN_MAX_CPU_ISA=AVX2 to measure a processor without VNNI.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from scipy.ndimage import uniform_filter

from benchmarks.common import print_result
from napari_srma import cam, open_slide, segment
from napari_srma.models.registry import load_model_spec
from napari_srma.models.spec import DEFAULT_MODEL
from napari_srma.slides.slide import Slide

OVERVIEW_CELL_UM = 100
MAX_STAINED_GREEN = 215


def find_tissue_square(slide: Slide, side_mm: float) -> shapely.Geometry:
    """Return the square of `side_mm` with the most stained area, in slide pixels."""
    grid = slide.grid(OVERVIEW_CELL_UM)
    is_stained = slide.read(grid)[..., 1] < MAX_STAINED_GREEN
    side_cells = round(side_mm * 1000 / OVERVIEW_CELL_UM)
    fractions = uniform_filter(is_stained.astype(float), side_cells, mode="constant")
    row, column = np.unravel_index(fractions.argmax(), fractions.shape)
    centre = shapely.Point(column * grid.step, row * grid.step)
    return centre.buffer(side_cells * grid.step / 2, cap_style="square")


def compare_precisions(
    slide: Slide, region: shapely.Geometry, model: str
) -> tuple[str, np.ndarray]:
    """Return the default precision, and whether each tissue map pixel equals that of float."""
    options = {"region": region, "device": "cpu", "allow_unsuitable": True}
    if load_model_spec(model).segments_tissue:
        run = partial(segment, slide, model=model, **options)
        actual, expected = run(), run(precision="float")
    else:
        run = partial(cam, slide, models=[model], **options)
        actual, expected = (
            heatmap.thresholded(0.5) for [heatmap] in (run(), run(precision="float"))
        )
    is_equal = actual.labels.values == expected.labels.values
    return actual.record.precision, is_equal[expected.labels.tissue_mask]


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--side-mm", type=float, default=3)
    arguments = parser.parse_args()
    for model in arguments.models:
        agreements = []
        for path in arguments.slides:
            with open_slide(path) as slide:
                region = find_tissue_square(slide, arguments.side_mm)
                precision, is_equal = compare_precisions(slide, region, model)
            agreements.append(is_equal)
            print_result(f"  {path.stem}", f"{is_equal.mean():.2%}")
        print_result(f"{Path(model).stem}, {precision}", f"{np.concatenate(agreements).mean():.2%}")


if __name__ == "__main__":
    run_benchmark()
