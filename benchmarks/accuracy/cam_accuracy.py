"""The scores on the heatmap models' card, at the default threshold."""

import argparse
import tempfile
import zipfile
from collections.abc import Sequence
from functools import reduce
from operator import add
from pathlib import Path
from typing import TypedDict

from benchmarks.accuracy.tissue_model import TUMOUR_FREE_SLIDES, VALIDATION_CARCINOMA
from benchmarks.common import CAM_MODELS, GLAS_MPP, print_result
from napari_srma import cam, validate
from napari_srma.core.settings import DEFAULT_THRESHOLD
from recipes.cams.slide_scores import (
    compute_marked_fractions,
    compute_point_curve,
    compute_point_heatmaps,
)


class SlideScores(TypedDict):
    pxap: float
    """On the points of all validation slides."""
    carcinoma_pxap: float
    tumour_marked: float
    other_points_marked: float
    false_tumour: dict[str, float]
    """The marked fraction of each tumour-free slide's tissue."""


def score_heatmap_model(slide_directory: Path, model: str | Path) -> SlideScores:
    carcinoma_path = slide_directory / f"{VALIDATION_CARCINOMA}.tiff"
    [heatmap] = compute_point_heatmaps(carcinoma_path, [model])
    curves, false_tumour = [compute_point_curve(heatmap, carcinoma_path)], {}
    for name in TUMOUR_FREE_SLIDES:
        slide_path = slide_directory / f"{name}.tiff"
        [heatmap] = cam(slide_path, models=[model])
        curves.append(compute_point_curve(heatmap, slide_path))
        false_tumour[name] = heatmap.marked_share(DEFAULT_THRESHOLD)
    pooled_curve = reduce(add, curves)
    tumour_marked, other_points_marked = compute_marked_fractions(pooled_curve, DEFAULT_THRESHOLD)
    return SlideScores(
        pxap=pooled_curve.pxap,
        carcinoma_pxap=curves[0].pxap,
        tumour_marked=tumour_marked,
        other_points_marked=other_points_marked,
        false_tumour=false_tumour,
    )


def print_slide_scores(slide_directory: Path, model: str) -> None:
    scores = score_heatmap_model(slide_directory, model)
    print_result(
        "  Validation points: PxAP",
        f"{scores['pxap']:.3f}; on the carcinoma alone {scores['carcinoma_pxap']:.3f}",
    )
    print_result(
        "  Marked: tumour points, other points",
        f"{scores['tumour_marked']:.1%}, {scores['other_points_marked']:.1%}",
    )
    for name, fraction in scores["false_tumour"].items():
        print_result(f"  Marked: {name}", f"{fraction:.2%}")


def print_glas_verdicts(glas_directory: Path, splits: Sequence[str], model: str) -> None:
    for label in ("malignant", "benign"):
        paths = [
            path for split in splits for path in glas_directory.glob(f"{split}/images/{label}/*")
        ]
        found_count = sum(
            cam(path, mpp=GLAS_MPP, models=[model], allow_unsuitable=True)[0].verdict.found
            for path in paths
        )
        print_result(f"  GlaS, {label}: found in", f"{found_count} of {len(paths)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("corpus_directory", type=Path, help="the output of build_data.py")
    parser.add_argument("models", nargs="*", default=CAM_MODELS, help="names or files")
    parser.add_argument(
        "--test", action="store_true", help="score the test splits of EBHI-Seg and GlaS"
    )
    arguments = parser.parse_args()
    ebhi_split, glas_splits = "valid", ["train", "valid"]
    if arguments.test:
        ebhi_split, glas_splits = "test", ["test"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        with zipfile.ZipFile(arguments.data_directory / "glas.zip") as archive:
            archive.extractall(temporary_directory)
        for model in arguments.models:
            print(model)
            print_slide_scores(arguments.corpus_directory / "valid/slides", model)
            scores = validate(arguments.corpus_directory / ebhi_split / "ebhi", model=model)
            print_result(
                f"  EBHI-Seg, {ebhi_split} split",
                f"PxAP {scores.pxap:.3f}, balanced accuracy {scores.balanced_accuracy:.3f}",
            )
            print_glas_verdicts(Path(temporary_directory, "glas"), glas_splits, model)


if __name__ == "__main__":
    main()
