"""The scores on a tissue model's card."""

import argparse
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accuracy.helpers import (
    compute_kappa,
    compute_tumour_fraction,
    format_tumour_fraction,
    group_glas_by_grade,
)
from benchmarks.common import CARCINOMA_SLIDE, GLAS_MPP, LIPOMA_SLIDE, print_result
from napari_srma import evaluate, open_slide, segment, validate
from recipes.colorectal.repositories import RECIPE_DIRECTORY

VALIDATION_CARCINOMA = "extramuralvenousinvasion__HE"
INFLAMED_SLIDE = "celiac-disease__HE"
TUMOUR_FREE_SLIDES = [INFLAMED_SLIDE, "melanosiscoli__HE", "anthracosis__HE"]
BIOPSY_MPP = 1.2
"""The estimated resolution of both EBHI-Seg and the Polito tiles."""


def print_point_scores(name: str, confusion: dict[str, dict[str, int]]) -> None:
    correct_count = sum(row.get(label, 0) for label, row in confusion.items())
    accuracy = correct_count / sum(sum(row.values()) for row in confusion.values())
    stroma, tumour = Counter(confusion["STR+CSTR"]), Counter(confusion["TUM"])
    muscle_count = sum(count for label, count in stroma.items() if "MUS" in label)
    print_result(
        name,
        f"accuracy {accuracy:.3f}, stroma called muscle {muscle_count / stroma.total():.1%}, "
        f"tumour found {tumour['TUM'] / tumour.total():.0%}",
    )


def score_validation_slides(directory: Path, model: str) -> None:
    pooled: dict[str, Counter[str]] = {}
    for name in (VALIDATION_CARCINOMA, *TUMOUR_FREE_SLIDES):
        result = segment(directory / f"{name}.tiff", model=model)
        confusion = evaluate(result, directory / f"{name}.geojson").as_dict()["confusion"]
        for label, row in confusion.items():
            pooled.setdefault(label, Counter()).update(row)
        if name == VALIDATION_CARCINOMA:
            first_points = evaluate(result, RECIPE_DIRECTORY / "points" / f"{name}.geojson")
            print_point_scores("Validation carcinoma, points/", first_points.as_dict()["confusion"])
            print_point_scores("Validation carcinoma, with the added points", confusion)
        else:
            fraction = result.labels.compute_tissue_fractions()["TUM"]
            print_result(f"False tumour on {name}", f"{fraction:.2%}")
    print_point_scores("All points of the four validation slides", pooled)


def score_orientations(slide_path: Path, model: str) -> None:
    with open_slide(slide_path) as slide:
        rgb, mpp = slide.read(slide.grid(slide.mpp)), slide.mpp
    fractions = []
    for image in (rgb, rgb[::-1]):
        for turn_count in range(4):
            oriented = np.ascontiguousarray(np.rot90(image, turn_count))
            labels = segment(oriented, mpp=mpp, model=model).labels
            fractions.append(list(labels.compute_tissue_fractions().values()))
    largest_change = 100 * np.ptp(fractions, axis=0).max()
    print_result(
        "Largest change of a class over eight orientations", f"{largest_change:.1f} points"
    )


def score_polito(directory: Path, model: str) -> None:
    """Segment each diagnosis as one square mosaic of its tiles."""
    for label_directory in sorted(directory.iterdir()):
        tiles = [Image.open(path).convert("RGB") for path in sorted(label_directory.iterdir())]
        side = math.isqrt(len(tiles))
        mosaic = np.vstack([np.hstack(tiles[row * side : (row + 1) * side]) for row in range(side)])
        areas = segment(mosaic, mpp=BIOPSY_MPP, model=model).labels.area_mm2()
        fraction = areas["TUM"] / (areas["TUM"] + areas["NORM"])
        print_result(f"Polito {label_directory.name}: epithelium called tumour", f"{fraction:.1%}")


def score_test_sets(data_directory: Path, test_directory: Path, model: str) -> None:
    for name, mpp in (("crc7k", 0.5), ("kather16", 0.495), ("ebhi", BIOPSY_MPP)):
        scores = validate(test_directory / name, model=model, mpp=mpp)
        summary = f"accuracy {scores.accuracy:.3f}, weighted F1 {scores.weighted_f1:.3f}"
        print_result(f"{name}, {scores.images} images", f"{summary}\n    {scores.confusion}")
    benign_paths = sorted(test_directory.glob("ebhi/images/benign/*"))
    print_result(
        "Tumour in benign EBHI-Seg", format_tumour_fraction(benign_paths, BIOPSY_MPP, model)
    )
    score_polito(test_directory / "polito", model)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for grade, paths in group_glas_by_grade(data_directory, Path(temporary_directory)).items():
            print_result(f"Tumour in GlaS, {grade}", format_tumour_fraction(paths, GLAS_MPP, model))
    kappa = compute_kappa(data_directory, data_directory / CARCINOMA_SLIDE, model)
    print_result("Kappa on the mucinous carcinoma's 17 regions", f"{kappa:.3f}")
    fraction = compute_tumour_fraction(data_directory / LIPOMA_SLIDE, model)
    print_result("False tumour on the lipoma", f"{fraction:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("corpus_directory", type=Path, help="the output of build_data.py")
    parser.add_argument("model", nargs="?", default="colorectal")
    arguments = parser.parse_args()
    slide_directory = arguments.corpus_directory / "valid/slides"
    score_validation_slides(slide_directory, arguments.model)
    score_orientations(slide_directory / f"{INFLAMED_SLIDE}.tiff", arguments.model)
    score_test_sets(arguments.data_directory, arguments.corpus_directory / "test", arguments.model)
