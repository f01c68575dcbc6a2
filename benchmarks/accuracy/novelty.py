"""The tissue that the bundled model marks as unfamiliar, and its error there. Arguments: DATA"""

import time
from pathlib import Path

import cv2
import numpy as np
import skimage.data

from benchmarks.common import (
    CARCINOMA_ANNOTATIONS,
    CARCINOMA_SLIDE,
    LIPOMA_SLIDE,
    get_data_directory,
    print_result,
)
from napari_srma import embed, open_slide
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.geometry import rasterise_geometry
from napari_srma.core.grid import Window
from napari_srma.io.annotations.reader import read_outlines

MPP = 1.6


def benchmark_slides(data_directory: Path) -> None:
    start_time = time.perf_counter()
    embedding = embed(data_directory / CARCINOMA_SLIDE)
    seconds = time.perf_counter() - start_time
    print_result("Carcinoma slide", f"{embedding.novel_fraction:.1%}, in {seconds:.0f} s")
    error_masks, novelty_masks = [], []
    for region in read_outlines(data_directory / CARCINOMA_ANNOTATIONS).regions:
        in_region = rasterise_geometry(region.geometry, embedding.grid)[embedding.tissue_mask]
        true_code = COLORECTAL_CLASSES.find_class(region.name).code
        error_masks.append(embedding.slide.labels[in_region] != true_code)
        novelty_masks.append(embedding.novelty[embedding.tissue_mask][in_region] > 1)
    is_error, is_novel = np.concatenate(error_masks), np.concatenate(novelty_masks)
    for name, mask in {"marked": is_novel, "unmarked": ~is_novel}.items():
        print_result(
            f"  Error rate of {name} tiles", f"{is_error[mask].mean():.1%} of {mask.sum()}"
        )
    lipoma_embedding = embed(data_directory / LIPOMA_SLIDE, points=5)
    print_result("Lipoma slide", f"{lipoma_embedding.novel_fraction:.1%}")


def benchmark_artefacts(data_directory: Path) -> None:
    with open_slide(data_directory / CARCINOMA_SLIDE) as slide:
        rgb, second_section = (
            slide.read(slide.grid(MPP).crop_to_window(Window(top, 1000, top + 800, 1800)))
            for top in (5000, 3000)
        )
    images = {
        "Another part of the carcinoma slide, 1.6 mm²": rgb,
        "  out of focus (5 µm)": cv2.GaussianBlur(rgb, (0, 0), 3),
        "  under a second section, as in a fold": (rgb * (second_section / 255)).astype(np.uint8),
        "  under red ink": (rgb * [0.9, 0.25, 0.3]).astype(np.uint8),
        "Immunohistochemistry": cv2.resize(skimage.data.immunohistochemistry(), (256, 256)),
    }
    for name, image in images.items():
        print_result(name, f"{embed(image, mpp=MPP, points=5).novel_fraction:.1%}")


if __name__ == "__main__":
    benchmark_slides(get_data_directory())
    benchmark_artefacts(get_data_directory())
