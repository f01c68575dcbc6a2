"""The quality check on slides that it must pass, and on slides that it must refuse or flag.

CORPUS holds the directories valid/slides, out-of-scope and test/polito, at any depth.
"""

import argparse
import logging
import math
import pkgutil
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import cv2
import numpy as np
import shapely
import torch
from PIL import Image

from benchmarks.common import CARCINOMA_SLIDE, GLAS_MPP, LIPOMA_SLIDE, print_result
from napari_srma import InputError, open_slide, segment
from napari_srma.analysis.quality.masks import CELL_UM
from napari_srma.core.quality import format_artefact_areas
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide
from napari_srma.slides.tissue_detection import get_cached_grid
from napari_srma.workflows.segment import load_tissue_predictor
from napari_srma.workflows.settings import SegmentSettings

COPY_MPP, MAX_MPP, POLITO_MPP = 1.6, 2.0, 1.2
BLUR_UM = 5
MOSAIC_UM = 2200
SAMPLE_SIDE_UM = 1600
CHECK_FUNCTIONS = [
    "napari_srma.inference.quality_check.check_colours",
    "napari_srma.inference.quality_check.QualityCheck.assess_run",
    "napari_srma.inference.engine.measure_detail",
    "torch.Tensor.mean",  # In a tissue model, only the pooling of descriptors calls it.
]


class Case(NamedTuple):
    name: str
    slide: Slide
    expects_ok: bool
    region: shapely.Geometry | None = None


def sample_tissue(slide: Slide, max_mm2: float) -> shapely.Geometry | None:
    """Return evenly spaced squares with tissue that cover `max_mm2`, or None for all tissue."""
    grid = slide.grid(SAMPLE_SIDE_UM)
    green = slide.read(grid.subdivide_cells(8))[..., 1]
    fractions = cv2.resize(np.float32(green < 225), grid.shape[::-1], interpolation=cv2.INTER_AREA)
    corners = grid.to_slide(np.argwhere(fractions > 0.25)[:, ::-1])
    if len(corners) * grid.cell_mm2 <= max_mm2:
        return None
    indices = np.linspace(0, len(corners) - 1, math.ceil(max_mm2 / grid.cell_mm2), dtype=int)
    boxes = shapely.box(*corners[indices].T, *(corners[indices] + grid.step).T)
    return shapely.union_all(boxes)


def list_copies(path: Path) -> Iterator[tuple[str, Slide]]:
    """Yield the slide's faulty copies. Their metadata does not reveal the fault."""
    with open_slide(path) as slide:
        rgb = slide.read(slide.grid(COPY_MPP))
    grey = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    yield "  grey", open_slide(grey, COPY_MPP)
    blurred = cv2.GaussianBlur(rgb, (0, 0), BLUR_UM / COPY_MPP)
    yield f"  blurred by {BLUR_UM} µm", open_slide(blurred, COPY_MPP)
    for factor in (0.5, 2):
        slide = open_slide(path)
        mpp = min(slide.mpp * factor, MAX_MPP)  # A coarser slide is refused before any check.
        slide.resolution = slide.backend.resolution = Resolution(mpp, "the file")
        yield f"  stated at {mpp:.2f} µm/px", slide


def build_mosaic(files: list, mpp: float) -> Slide:
    images = [np.array(Image.open(file)) for file in files]
    side = min(min(image.shape[:2]) for image in images)
    count = round(MOSAIC_UM / mpp / side)
    indices = np.random.default_rng(0).permutation(len(files))
    tiles = [images[index][:side, :side] for index in np.resize(indices, count**2)]
    return open_slide(np.vstack([np.hstack(tiles[row::count]) for row in range(count)]), mpp)


def list_cases(data: Path, corpus: Path, max_copy_mm2: float) -> Iterator[Case]:
    for path in sorted(corpus.glob("**/out-of-scope/*.tiff")):
        yield Case(path.stem, open_slide(path), False)
    with zipfile.ZipFile(data / "glas.zip") as archive:
        for label in ("benign", "malignant"):
            names = [name for name in archive.namelist() if f"test/images/{label}/" in name]
            files = [archive.open(name) for name in names if not name.endswith("/")]
            yield Case(f"GlaS mosaic, {label}", build_mosaic(files, GLAS_MPP), True)
    for directory in sorted(corpus.glob("**/test/polito/*/")):
        mosaic = build_mosaic(sorted(directory.iterdir()), POLITO_MPP)
        yield Case(f"Polito mosaic, {directory.name}", mosaic, True)
    for name in (LIPOMA_SLIDE, CARCINOMA_SLIDE):
        yield Case(Path(name).stem, open_slide(data / name), True)
    for path in sorted(corpus.glob("**/valid/slides/*.tiff"), key=lambda path: path.stat().st_size):
        yield Case(path.stem, open_slide(path), True)
        # The limits widen on less tissue, so a sample makes a fault no easier to find.
        for name, copy in list_copies(path):
            yield Case(name, copy, False, sample_tissue(copy, max_copy_mm2))


def time_functions(exit_stack: ExitStack, seconds: Counter) -> None:
    """Add the CPU time of each of `CHECK_FUNCTIONS` to `seconds`."""

    def wrap_function(name: str, function: Callable) -> Callable:
        def run_timed(*arguments: object, **options: object) -> object:
            start_time = time.thread_time()
            result = function(*arguments, **options)
            seconds[name] += time.thread_time() - start_time
            return result

        return run_timed

    for name in CHECK_FUNCTIONS:
        exit_stack.enter_context(patch(name, wrap_function(name, pkgutil.resolve_name(name))))


def run_case(case: Case, model: str) -> tuple[bool, str]:
    """Return whether the status is "ok", and a description of the outcome."""
    seconds: Counter[str] = Counter()
    with case.slide, ExitStack() as exit_stack:
        time_functions(exit_stack, seconds)
        start_time = time.process_time()
        if grid := get_cached_grid(case.slide, CELL_UM):  # Tissue detection needs this read.
            case.slide.read_cached(grid)
        try:
            result = segment(case.slide, region=case.region, model=model)
        except InputError as error:
            return False, f"refused: {error}"
        time_fraction = seconds.total() / (time.process_time() - start_time)
    quality, tissue_mm2 = result.record.quality, result.labels.compute_tissue_mm2()
    artefacts = format_artefact_areas(quality.artefact_mm2) or "no artefact"
    details = f"{tissue_mm2:.1f} mm², {artefacts}; check {time_fraction:.1%} of the CPU time"
    return quality.status == "ok", " ".join([f"{quality.status} ({details})", *quality.reasons])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="colorectal")
    parser.add_argument(
        "--max-copy-mm2", type=float, default=25, help="The area of a faulty copy to analyse."
    )
    arguments = parser.parse_args()
    logging.basicConfig(stream=sys.stdout, format="    %(message)s")
    logging.getLogger("napari_srma.inference.quality_check").setLevel(logging.INFO)
    cv2.setNumThreads(1)
    torch.set_num_threads(1)  # So that a thread's CPU time covers all of a function's work.
    load_tissue_predictor(SegmentSettings(model=arguments.model))
    failure_count = 0
    for case in list_cases(arguments.data, arguments.corpus, arguments.max_copy_mm2):
        is_ok, outcome = run_case(case, arguments.model)
        failure_count += is_ok != case.expects_ok
        print_result(case.name, outcome if is_ok == case.expects_ok else f"WRONG: {outcome}")
    print_result("Wrong outcomes", str(failure_count))


if __name__ == "__main__":
    main()
