"""Teaching: the errors that ten strokes remove, and what the saved model does to other slides.

python -m benchmarks.accuracy.teaching DATA CORPUS [--model MODEL] [--stains [STAIN ...]]

CORPUS is the output of recipes/colorectal/build_data.py. It also times `measure`.
"""

import argparse
import json
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import shapely
import torch

from benchmarks.accuracy.helpers import STAIN_MATRICES, restain_slide
from benchmarks.common import CARCINOMA_ANNOTATIONS, CARCINOMA_SLIDE, print_result
from napari_srma import Progress, evaluate, measure, segment, teach
from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.analysis.measurement.stroma_fields import StromaFieldAnalyser
from napari_srma.core.maps import Segmentation
from napari_srma.inference.segmenter import Segmenter
from napari_srma.models.serialization import load_model
from napari_srma.training.refit import get_classifier_parameters
from napari_srma.workflows.teach import RefitResult

STROKE_COUNT, STROKE_UM = 10, (300, 50)
COARSE_STROKE_COUNT, COARSE_STROKE_UM = 7, (1000, 250)
CROP_PX = 3500
CROPS = {
    "colitis": ("train/slides/BS29__HE", "NORM"),
    "ulcer": ("train/slides/reactive-atypia__HE", "STR+CSTR+DEB"),
    "adenoma": ("train/slides/tubularadenoma__tubular-adenoma-with-stalk", "TUM"),
    "second carcinoma": ("valid/slides/extramuralvenousinvasion__HE", "TUM"),
}
"""Each slide, and the label whose regions the crop is centred on."""
TUMOUR_FREE = {"colitis", "ulcer"}


def find_crop(annotation_path: Path, label: str) -> shapely.Geometry:
    """Return the square around one region of `label` that holds the most of that label."""
    regions = [
        shapely.make_valid(shapely.geometry.shape(feature["geometry"]))
        for feature in json.loads(annotation_path.read_bytes())["features"]
        if feature["properties"]["classification"]["name"] == label
    ]
    squares = [region.centroid.buffer(CROP_PX / 2).envelope for region in regions]
    return max(
        squares, key=lambda square: shapely.area(shapely.intersection(regions, square)).sum()
    )


def rasterise_true_tumour(result: Segmentation, truth_path: Path) -> np.ndarray:
    comparison = evaluate(result, truth_path).comparison
    return comparison.true_indices == list(comparison.names).index("TUM")


def draw_strokes(
    start_mask: np.ndarray, count: int, size_um: tuple[int, int], cell_um: float
) -> np.ndarray:
    rng, canvas = np.random.default_rng(0), np.zeros(start_mask.shape, np.uint8)
    length, width = np.divide(size_um, cell_um)
    for row, column in rng.choice(np.argwhere(start_mask), count):
        angle = rng.uniform(0, 2 * np.pi)
        offset = length / 2 * np.array([np.cos(angle), np.sin(angle)])
        ends = [((column, row) + sign * offset).astype(int).tolist() for sign in (-1, 1)]
        cv2.line(canvas, *ends, color=1, thickness=round(width))
    return canvas > 0


def teach_strokes(result: Segmentation, mask: np.ndarray, code: str) -> RefitResult:
    label_value = np.uint8(result.labels.classes.get_label_value(code))
    values = np.where(mask & result.labels.tissue_mask, label_value, result.predicted)
    return teach(replace(result, labels=replace(result.labels, values=values)))


def compute_tumour_fraction(result: Segmentation, model_path: Path) -> float:
    """Map the features of `result` with another classifier, as `segment` would."""
    model, features = load_model(model_path), result.features
    classes, progress = model.spec.classes, Progress()
    segmenter = Segmenter(result.labels.grid, result.region_mask, features.tissue_mask, classes)
    parameters = get_classifier_parameters(model.network, len(classes))
    segmenter.classify_features(features, parameters, progress)
    segmenter.smooth_labels(features.colours, torch.device("cpu"), progress)
    return segmenter.labels.get_class_mask("TUM")[result.labels.tissue_mask].sum() / (
        result.labels.tissue_mask.sum()
    )


def print_effect_on_others(refit: RefitResult, others: dict[str, Segmentation], path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        refit.save_model(path, overwrite=True)
    for name, result in others.items():
        before = result.labels.compute_tissue_fractions()["TUM"]
        after = compute_tumour_fraction(result, path)
        is_false = name in TUMOUR_FREE
        change = (
            f"{100 * (after - before):+.2f} points" if is_false else f"{after / before - 1:+.1%}"
        )
        print_result(f"  Saved model, tumour in {name}", f"{before:.2%} to {after:.2%}: {change}")
    print(" ", *refit.changes.categories, refit.changes.classes, refit.outcome, flush=True)


def benchmark_strokes(
    name: str, result: Segmentation, truth_path: Path | None
) -> RefitResult | None:
    """Correct missed tumour, or false tumour if there is no `truth_path`."""
    tumour_value = result.labels.classes.get_label_value("TUM")
    mask = result.labels.tissue_mask
    if truth_path:
        mask = mask & rasterise_true_tumour(result, truth_path)

    def find_errors(labels: np.ndarray) -> np.ndarray:
        return mask & ((labels == tumour_value) != bool(truth_path))

    errors = find_errors(result.predicted)
    strokes = errors
    if errors.any():
        strokes = mask & draw_strokes(errors, STROKE_COUNT, STROKE_UM, result.labels.grid.cell_um)
    if np.count_nonzero(errors & ~strokes) < STROKE_COUNT:
        print_result(name, "too few errors to correct")
        return None
    scores = result.scores.values[:, strokes].sum(axis=1)
    scores[tumour_value - 1] = 0
    code = "TUM" if truth_path else result.labels.classes.codes[scores.argmax()]
    start_time = time.perf_counter()
    refit = teach_strokes(result, strokes, code)
    seconds = time.perf_counter() - start_time
    remaining = find_errors(refit.result.predicted)[~strokes].sum() / errors[~strokes].sum()
    print_result(
        f"{name}: {errors[mask].mean():.1%} wrong, painted as {code}",
        f"{1 - remaining:.0%} of the other errors removed in {seconds:.1f} s",
    )
    return refit


def benchmark_teaching(arguments: argparse.Namespace, directory: Path) -> None:
    options = {"model": arguments.model, "keep_features": True, "allow_unsuitable": True}
    carcinoma_path = arguments.data / CARCINOMA_SLIDE
    results = {"carcinoma": segment(carcinoma_path, **options)}
    truth_paths = {"carcinoma": arguments.data / CARCINOMA_ANNOTATIONS}
    for name, (stem, label) in CROPS.items():
        truth_paths[name] = arguments.corpus / f"{stem}.geojson"
        region = find_crop(truth_paths[name], label)
        results[name] = segment(arguments.corpus / f"{stem}.tiff", region=region, **options)

    def report_refit(name: str, refit: RefitResult | None) -> None:
        others = {other: result for other, result in results.items() if other != name}
        if refit:
            print_effect_on_others(refit, others, directory / "taught.safetensors")

    for name in ("colitis", "ulcer", "adenoma", "carcinoma"):
        truth_path = None if name in TUMOUR_FREE else truth_paths[name]
        report_refit(name, benchmark_strokes(name, results[name], truth_path))
    print("carcinoma: coarse strokes of tumour across mucin")
    labels = results["carcinoma"].labels
    mucin_mask = labels.get_class_mask("MUC") & measure(results["carcinoma"]).masks["tumour_bed"]
    strokes = draw_strokes(mucin_mask, COARSE_STROKE_COUNT, COARSE_STROKE_UM, labels.grid.cell_um)
    refit = teach_strokes(results["carcinoma"], strokes, "TUM")
    before, after = (
        measure(each).figures.zones["tumour_bed"].share["MUC"]
        for each in (results["carcinoma"], refit.result)
    )
    print_result("  Mucin in the bed", f"{before:.0%} to {after:.0%}")
    report_refit("carcinoma", refit)
    for stain in arguments.stains:
        result = segment(restain_slide(carcinoma_path, stain, directory), **options)
        report_refit(stain, benchmark_strokes(f"{stain} stain", result, truth_paths["carcinoma"]))
    benchmark_measurement(results["carcinoma"])


def benchmark_measurement(result: Segmentation) -> None:
    start_time = time.perf_counter()
    measurement = measure(result)
    print_result("All measurements", f"{time.perf_counter() - start_time:.2f} s")
    start_time = time.perf_counter()
    analyser = StromaFieldAnalyser(result.labels, MeasureSettings())
    analyser.find_hotspots(measurement.masks["tumour_bed"])
    print_result("Hotspot search", f"{time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="colorectal")
    parser.add_argument("--stains", nargs="*", choices=STAIN_MATRICES, default=list(STAIN_MATRICES))
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_teaching(parser.parse_args(), Path(temporary_directory))
