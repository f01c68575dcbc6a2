import json
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from PIL import ExifTags, Image, ImageOps
from support import vendor_files as files
from support.builders import TISSUE_RGB, make_background, make_marker_image, write_tiff
from support.vendor_files import compute_read_error, make_tissue

from napari_srma import evaluate, open_slide, segment
from napari_srma.workflows.info import describe_file

RGB = make_tissue(96, 160)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 15, 16])
@pytest.mark.parametrize("stated_bits", [None, 16, "true"])
def test_sample_depth_is_inferred(tmp_path, bits, stated_bits):
    samples = (RGB * ((2**bits - 1) / 255)).round().astype(np.uint16)
    stated_bits = bits if stated_bits == "true" else stated_bits
    metadata = {"SignificantBits": stated_bits} if stated_bits else {}
    path = files.write_ome_tiff(tmp_path / "a.ome.tif", [(samples, 0.5, metadata)])
    assert compute_read_error(open_slide(path), RGB) == 0


def test_stated_depth_keeps_a_dark_image_dark_unless_the_samples_exceed_it(tmp_path):
    for name, shift, expected in [("dark", 2, RGB >> 2), ("shifted", 8, RGB)]:
        images = [(RGB.astype(np.uint16) << shift, 0.5, {"SignificantBits": 12})]
        path = files.write_ome_tiff(tmp_path / f"{name}.ome.tif", images)
        assert compute_read_error(open_slide(path), expected) == 0


def test_fill_value_and_dark_tiles_do_not_change_the_depth(tmp_path):
    expected = RGB.copy()
    expected[:64, :64] //= 4
    samples = expected.astype(np.uint16) << 4
    samples[:, 128:], expected[:, 128:] = 65535, 255
    files.write_pages(tmp_path / "a.tif", [(samples, 0.5, {})])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    for path in tmp_path.iterdir():
        assert compute_read_error(open_slide(path), expected) == 0


@pytest.mark.parametrize("white", [1, 255, 4095, 65535])
def test_float_range_is_inferred(tmp_path, white):
    samples = (RGB * (white / 255)).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb")
    for source in (samples, tmp_path / "a.tif"):
        assert compute_read_error(open_slide(source), RGB) == 0


def test_unused_fourth_sample_is_ignored(tmp_path):
    rgba = np.dstack([RGB, np.zeros_like(RGB[..., 0])])
    Image.fromarray(rgba).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "alpha.tif", rgba, extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "other.tif", RGB[..., [0, 1, 2, 0]], extrasamples=["unspecified"])
    for source in (rgba, *tmp_path.iterdir()):
        assert compute_read_error(open_slide(source), RGB) == 0


def test_premultiplied_alpha_is_composited_over_white(tmp_path):
    rgba = np.array([[(0, 0, 0, 0), (50, 20, 60, 128)]], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", rgba, photometric="rgb", extrasamples=["assocalpha"])
    expected = np.array([[(255, 255, 255), (177, 147, 187)]], np.uint8)
    assert compute_read_error(open_slide(tmp_path / "a.tif"), expected) == 0


@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", "tiff_lzw"), ("CMYK", "jpeg"), ("P", "raw")]
)
def test_cmyk_and_palette_tiffs_are_read(tmp_path, mode, compression):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(image.convert("RGB"))
    tolerance = 4 if compression == "jpeg" else 0
    assert compute_read_error(open_slide(tmp_path / "a.tif"), expected) <= tolerance


def test_palette_tiff_with_few_colours_is_described_as_a_mask(tmp_path):
    image = Image.fromarray(np.eye(40, dtype=np.uint8))
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.save(tmp_path / "a.tif")
    assert describe_file(tmp_path / "a.tif")["kind"] == "mask"


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_orientation_tag_is_applied(tmp_path, orientation, suffix):
    image, path = Image.fromarray(make_tissue(72, 600)), tmp_path / f"a{suffix}"
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=image.getexif(), **{"quality": 98} if suffix == ".jpg" else {})
    expected, slide = np.asarray(ImageOps.exif_transpose(image)), open_slide(path)
    assert max(compute_read_error(slide, expected, step) for step in (1, 4)) < 4


@pytest.mark.parametrize("pixel_scale", [(1, 2), (2, 1)])
def test_non_square_pixels_give_true_areas_and_the_files_coordinates(
    tmp_path, dark_model, pixel_scale
):
    x_scale, y_scale = pixel_scale
    stored = make_marker_image()[::y_scale, ::x_scale]
    path = write_tiff(tmp_path / "a.tif", stored, resolution=(1e4 / x_scale, 1e4 / y_scale))
    assert open_slide(path, mpp=1).size == open_slide(path).size
    result = segment(path, tmp_path / "out", model=dark_model)
    assert result.labels.area_mm2()["TUM"] == pytest.approx(0.1792, rel=0.05)

    features = json.loads((tmp_path / "out/annotations.geojson").read_text())["features"]
    [tumour] = [item for item in features if item["properties"]["classification"]["name"] == "TUM"]
    expected_bounds = np.divide((320, 160, 800, 960), pixel_scale * 2)
    assert shapely.geometry.shape(tumour["geometry"]).bounds == pytest.approx(
        expected_bounds, abs=16
    )

    Image.fromarray((stored[..., 1] < 150).astype(np.uint8) * 255).save(tmp_path / "mask.png")
    for truth_path in (tmp_path / "out/annotations.geojson", tmp_path / "mask.png"):
        assert evaluate(result, truth_path).pooled_scores.confusion.accuracy > 0.95


def test_memory_is_bounded_with_tissue_in_opposite_corners(tmp_path, dark_model):
    """The slide has 200,000 × 100,000 px, which is 60 GB."""
    tile_px, corner_px, height, width = 512, 4096, 102_400, 204_800

    def generate_tiles(step):
        side = corner_px // step
        for top in range(0, height // step, tile_px):
            for left in range(0, width // step, tile_px):
                bottom, right = height // step - side - top, width // step - side - left
                if max(top, left) < side or max(bottom, right) < tile_px:
                    tile = make_background(tile_px, tile_px)
                    if max(top, left) < side:
                        tile[: side - top, : side - left] = TISSUE_RGB
                    else:
                        tile[max(bottom, 0) :, max(right, 0) :] = TISSUE_RGB
                    yield tile
                else:
                    yield None

    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in (1, 8, 32):
            shape, tile = (height // step, width // step, 3), (tile_px, tile_px)
            options = {"compression": "jpeg", "subfiletype": int(step > 1), "metadata": None}
            tiff.write(generate_tiles(step), shape=shape, dtype="u1", tile=tile, **options)
    tracemalloc.start()
    try:
        result = segment(tmp_path / "a.tif", tmp_path / "out", model=dark_model, mpp=0.25)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.labels.area_mm2()["TUM"] == pytest.approx(2 * 1.024**2, rel=0.04)
    assert peak_bytes < 2**30
