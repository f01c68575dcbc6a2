"""The time that `evaluate` takes, on a real slide and a large synthetic one. Arguments: DATA"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image

from benchmarks.common import (
    CARCINOMA_ANNOTATIONS,
    CARCINOMA_SLIDE,
    get_data_directory,
    print_result,
    run_command,
)
from napari_srma import evaluate, save_result, segment
from napari_srma.core.grid import Grid
from napari_srma.core.maps import LabelMap, ScoreMap, Segmentation

LARGE_SLIDE_SIZE = 200_000, 100_000
CELL_UM = 16
POLYGON_COUNT = 5000
VERTEX_COUNT = 200


def repeat_result(result: Segmentation, mpp: float) -> Segmentation:
    """Return `result` repeated to fill a slide of `LARGE_SLIDE_SIZE` at `mpp`."""
    grid = Grid.from_slide_size(LARGE_SLIDE_SIZE, CELL_UM / mpp, mpp)
    classes = result.labels.classes
    row_count, column_count = result.labels.grid.shape
    indices = np.ix_(np.arange(grid.shape[0]) % row_count, np.arange(grid.shape[1]) % column_count)
    label_values = result.labels.values[indices]
    return Segmentation(
        labels=LabelMap(grid, classes, label_values),
        predicted=label_values,
        scores=ScoreMap(grid, classes, result.scores.values[:, *indices]),
        record=result.record.model_copy(update={"slide_size": LARGE_SLIDE_SIZE, "mpp": mpp}),
    )


def write_random_polygons(path: Path, class_codes: list[str]) -> None:
    """Write irregular polygons that cover about half of the large slide, as GeoJSON."""
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    features = []
    for centre in rng.uniform((0, 0), LARGE_SLIDE_SIZE, (POLYGON_COUNT, 2)):
        radii = rng.uniform(300, 1500) * rng.uniform(0.85, 1.15, (VERTEX_COUNT, 1))
        polygon = shapely.Polygon((centre + radii * directions).round(2))
        properties = {"classification": {"name": rng.choice(class_codes)}}
        features.append({"geometry": polygon.__geo_interface__, "properties": properties})
    path.write_text(json.dumps({"features": features}))


def benchmark_command(name: str, result_directory: Path, truth_path: Path) -> None:
    seconds, peak_gb = run_command("evaluate", result_directory, "--truth", truth_path, "--json")
    print_result(f"Command, {name}", f"{seconds:.1f} s, {peak_gb:.2f} GB")


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    truth_path, result_directory = data_directory / CARCINOMA_ANNOTATIONS, output_directory / "real"
    result = segment(data_directory / CARCINOMA_SLIDE, result_directory)
    start_time = time.perf_counter()
    evaluate(result, truth_path).as_dict()
    print_result("API, carcinoma slide, 17 regions", f"{time.perf_counter() - start_time:.2f} s")
    benchmark_command("carcinoma slide, 17 regions", result_directory, truth_path)

    tumour_mask = Image.fromarray((result.labels.values == 1).view(np.uint8))
    tumour_mask = tumour_mask.resize(result.record.slide_size, Image.Resampling.NEAREST)
    png_path, tiff_path = output_directory / "mask.png", output_directory / "mask.tif"
    tumour_mask.save(png_path, compress_level=1)
    tifffile.imwrite(tiff_path, np.asarray(tumour_mask), tile=(512, 512), compression="zlib")
    for path in (png_path, tiff_path):
        benchmark_command(f"carcinoma slide, full-resolution {path.name}", result_directory, path)

    truth_path, result_directory = output_directory / "large.geojson", output_directory / "large"
    write_random_polygons(truth_path, result.labels.classes.codes)
    for mpp in (0.25, 0.5):
        save_result(repeat_result(result, mpp), result_directory, overwrite=True)
        name = f"200,000 × 100,000 px at {mpp} µm/px, {POLYGON_COUNT:,} polygons"
        benchmark_command(name, result_directory, truth_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(get_data_directory(), Path(temporary_directory))
