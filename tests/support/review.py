"""Small studies for tests of the slide list. Imports no Qt."""

from napari_srma import cohort
from napari_srma.study.study import Study
from support.builders import TISSUE_RGB, make_background, write_tiff


def write_slides(directory, count):
    """Write a.tiff, b.tiff and so on, each with more tissue than the one before."""
    directory.mkdir()
    for index, stem in enumerate("abcde"[:count]):
        rgb = make_background(384, 512)
        rgb[64:320, 64 : 192 + 64 * index] = TISSUE_RGB
        write_tiff(directory / f"{stem}.tiff", rgb)
    return directory


def create_study(parent_directory, model, count):
    """Segment `count` slides from slides/ into study/, both in `parent_directory`."""
    slide_directory = write_slides(parent_directory / "slides", count)
    cohort(slide_directory, parent_directory / "study", model=model)
    return Study(parent_directory / "study")
