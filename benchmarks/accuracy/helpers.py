"""Data preparation and scores that several accuracy benchmarks use."""

import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.common import CARCINOMA_ANNOTATIONS, CARCINOMA_SLIDE
from napari_srma import evaluate, open_slide, segment
from napari_srma.core.grid import Grid
from napari_srma.datasets.augmentation.stain import INVERSE_STAIN_MATRIX, apply_stain_matrix

# Rows are the new optical densities of haematoxylin, eosin and the residual.
STAIN_MATRICES = {
    "pink": [[0.17, 0.22, 0.12], [0.25, 1.9, 0.6], [-0.33, -0.08, 0.94]],
    "teal": [[1.25, 0.55, 0.45], [0.25, 0.35, 0.1], [-0.2, -0.05, 0.55]],
    "brown": [[0.14, 0.24, 0.33], [0.03, 0.3, 0.25], [-0.1, -0.03, 0.3]],
}
_TILE_PX = 512
_TILE_SHAPE = _TILE_PX, _TILE_PX


def restain_slide(slide_path: Path, stain: str, output_directory: Path) -> Path:
    """Write a copy of the slide with `STAIN_MATRICES[stain]`, and return its path."""
    matrix = INVERSE_STAIN_MATRIX @ STAIN_MATRICES[stain]
    output_path = output_directory / f"{stain}.tiff"
    with open_slide(slide_path) as slide:
        width, height = slide.size
        tiles = (
            apply_stain_matrix(slide.read(Grid(x, y, step=1, shape=_TILE_SHAPE)), matrix)
            for y in range(0, height, _TILE_PX)
            for x in range(0, width, _TILE_PX)
        )
        tifffile.imwrite(
            output_path,
            tiles,
            shape=(height, width, 3),
            dtype=np.uint8,
            tile=_TILE_SHAPE,
            compression="jpeg",
            resolution=(1e4 / slide.mpp,) * 2,
            resolutionunit="centimeter",
            metadata=None,
        )
    return output_path


def compute_kappa(
    data_directory: Path, slide_path: Path, model: str | Path = "colorectal"
) -> float:
    """Return the kappa of `model` on a copy of the carcinoma slide."""
    result = segment(slide_path, model=model, allow_unsuitable=True)
    evaluation = evaluate(result, data_directory / CARCINOMA_ANNOTATIONS)
    return evaluation.pooled_scores.confusion.kappa


@cache
def compute_original_kappa(data_directory: Path) -> float:
    return compute_kappa(data_directory, data_directory / CARCINOMA_SLIDE)


def compute_tumour_fraction(slide_path: Path, model: str | Path) -> float:
    return segment(
        slide_path, model=model, allow_unsuitable=True
    ).labels.compute_tissue_fractions()["TUM"]


def format_tumour_fraction(image_paths: list[Path], mpp: float, model: str) -> str:
    label_maps = [
        segment(path, mpp=mpp, model=model, allow_unsuitable=True).labels for path in image_paths
    ]
    tumour_mm2 = sum(labels.area_mm2()["TUM"] for labels in label_maps)
    tissue_mm2 = sum(labels.compute_tissue_mm2() for labels in label_maps)
    return f"{tumour_mm2 / tissue_mm2:.2%} of the tissue in {len(image_paths)} images"


def group_glas_by_grade(data_directory: Path, output_directory: Path) -> dict[str, list[Path]]:
    """Extract GlaS, and return its test images as healthy, adenomatous and malignant."""
    with zipfile.ZipFile(data_directory / "glas.zip") as archive:
        archive.extractall(output_directory)
    lines = (output_directory / "glas/Grade.csv").read_text().splitlines()
    rows = [line.split(",") for line in lines[1:]]
    grade_by_stem = {row[0].strip(): row[-1].strip() for row in rows}
    paths_by_grade: dict[str, list[Path]] = {}
    for path in sorted(output_directory.glob("glas/test/images/*/*")):
        grade = "malignant" if path.parent.name == "malignant" else grade_by_stem[path.stem]
        paths_by_grade.setdefault(grade, []).append(path)
    return paths_by_grade
