"""Corrections that version 0.4.0 stored for slides whose pixels it arranged differently."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from support.builders import make_texture, write_tiff
from support.vendor_files import write_czi

from napari_srma import load_result, segment
from napari_srma.core.classes import ClassSet
from napari_srma.core.corrections import Corrections
from napari_srma.core.grid import Grid
from napari_srma.io.results.corrections import write_corrections
from napari_srma.slides.fingerprint import compute_file_fingerprint


def write_legacy_corrections(directory, slide_path, mask, step):
    """Store `mask` as strokes of mucin, without the key that version 0.4.0 lacks."""
    slide_id = compute_file_fingerprint(slide_path)
    grid, classes = Grid(0, 0, step, mask.shape, 16 / step), ClassSet.from_names(["MUC"])
    directory.mkdir(exist_ok=True)
    path = directory / f"{slide_id}.tif"
    write_corrections(path, Corrections(grid, classes, mask.astype(np.uint8)), slide_id)
    metadata = json.loads(tifffile.tiffcomment(path))
    del metadata["is_in_file_frame"]
    tifffile.tiffcomment(path, json.dumps(metadata))


@pytest.fixture
def segment_in_study(run_cli, dark_model, tmp_path):
    def run_command(path, *options):
        (tmp_path / "slides").mkdir()
        shutil.copy(path, tmp_path / "slides")
        arguments = "segment", tmp_path / "slides", "--out", tmp_path / "out", "--model", dark_model
        assert run_cli(*arguments, *options).status == 0

    return run_command


@pytest.mark.parametrize("orientation", [3, 6, 7, 8])
def test_corrections_follow_the_exif_orientation(
    orientation, segment_in_study, dark_model, corrections_directory, tmp_path
):
    mask = np.zeros((8, 12), bool)
    mask[1:3, 2:7] = True
    image, mask_image = Image.fromarray(make_texture(64, 96)), Image.fromarray(mask)
    mask_image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.jpg", exif=mask_image.getexif())
    write_legacy_corrections(corrections_directory, tmp_path / "a.jpg", mask, step=8)
    expected = np.array(ImageOps.exif_transpose(mask_image))
    segment_in_study(tmp_path / "a.jpg", "--mpp", 2)
    assert np.array_equal(load_result(tmp_path / "out/a").labels.get_class_mask("MUC"), expected)
    rerun = segment(tmp_path / "a.jpg", tmp_path / "out/a", mpp=2, model=dark_model, overwrite=True)
    assert np.array_equal(rerun.labels.get_class_mask("MUC"), expected)


def test_corrections_follow_stretched_pixels(segment_in_study, corrections_directory, tmp_path):
    path = write_tiff(
        tmp_path / "a.tiff",
        make_texture(64, 96),
        mpp=None,
        resolution=(1e4, 1e4 / 2),
        resolutionunit="centimeter",
    )
    mask = np.zeros((4, 6), bool)
    mask[1, 2:5] = True
    write_legacy_corrections(corrections_directory, path, mask, step=16)
    segment_in_study(path)
    labels = load_result(tmp_path / "out/a").labels
    assert np.array_equal(labels.get_class_mask("MUC"), mask.repeat(2, axis=0))


def test_corrections_of_a_czi_canvas_reach_their_scenes(
    segment_in_study, corrections_directory, tmp_path
):
    positions = {"X": -900, "Y": 70}, {"X": -900 + 256, "Y": 70 + 64, "S": 1}
    subblocks = [(make_texture(128, 128), 1, position) for position in positions]
    path = write_czi(tmp_path / "a.czi", subblocks)
    mask = np.zeros((6, 12), bool)
    mask[3, 9:11] = True
    write_legacy_corrections(corrections_directory, path, mask, step=32)
    segment_in_study(path, "--workers", 1)
    first, second = (load_result(tmp_path / f"out/a/scene-{number}") for number in (1, 2))
    assert not first.is_edited
    assert np.array_equal(second.labels.get_class_mask("MUC"), mask[2:, 8:])
