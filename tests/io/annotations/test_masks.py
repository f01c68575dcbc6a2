import json

import numpy as np
import pytest
import tifffile
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from support.builders import make_segmentation, make_texture, write_tiff

from napari_srma import InputError, evaluate, export
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.io.exports.rasters import build_palette

# Tumour in a corner, stroma along the bottom and fat elsewhere.
LABELS = np.full((20, 30), 9, np.uint8)
LABELS[2:8, 3:15], LABELS[14:] = 1, 2


def upsample(values, factor=8):
    return values.repeat(factor, 0).repeat(factor, 1)


def make_palette_image(values, colours):
    image = Image.fromarray(values)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


@pytest.mark.parametrize("suffix", [".geojson", ".ome.tif", ".png"])
@given(
    arrays(
        np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 10)
    ),
    st.floats(0.2, 2.4),
)
def test_an_exported_map_imports_as_the_same_map(tmp_path_factory, suffix, values, mpp):
    assume(values.any())
    result, path = make_segmentation(values, mpp), tmp_path_factory.mktemp("x") / f"a{suffix}"
    export(result, path)
    truth = read_ground_truth(path).sample_on_grid(result.record, result.labels.grid, None)
    assert (
        np.array([0, *map(COLORECTAL_CLASSES.get_label_value, truth.names)])[truth.values] == values
    ).all()


TUMOUR_MASK = upsample(LABELS == 1)
TUMOUR_BYTES = TUMOUR_MASK.astype(np.uint8)
BINARY_MASK_WRITERS = {
    "ones.png": lambda path: Image.fromarray(TUMOUR_BYTES).save(path),
    "white.PNG": lambda path: Image.fromarray(TUMOUR_BYTES * 255).save(path),
    "bit.png": lambda path: Image.fromarray(TUMOUR_MASK).save(path),
    "deep.png": lambda path: Image.fromarray(TUMOUR_MASK.astype(np.uint16)).save(path),
    "rgba.png": lambda path: Image.fromarray(
        np.dstack([TUMOUR_BYTES * 0 + 255] * 3 + [TUMOUR_BYTES * 255])
    ).save(path),
    "palette.png": lambda path: make_palette_image(TUMOUR_BYTES, [(0, 0, 0), (128, 0, 0)]).save(
        path
    ),
    "palette.bmp": lambda path: make_palette_image(TUMOUR_BYTES, [(0, 0, 0), (128, 0, 0)]).save(
        path
    ),
    "blurred.png": lambda path: (
        Image.fromarray(TUMOUR_BYTES * 255).resize((701, 467), Image.Resampling.BICUBIC).save(path)
    ),
    "a.jpg": lambda path: (
        Image.fromarray(TUMOUR_BYTES * 255).resize((315, 210)).save(path, quality=60)
    ),
    "coarse.png": lambda path: Image.fromarray(LABELS == 1).save(path),
    "bit.tif": lambda path: tifffile.imwrite(path, TUMOUR_MASK),
    "float.tif": lambda path: tifffile.imwrite(path, TUMOUR_MASK.astype(np.float32)),
    "strips.tif": lambda path: tifffile.imwrite(
        path, TUMOUR_BYTES, rowsperstrip=7, compression="zlib"
    ),
    "pyramid.tif": lambda path: write_tiff(
        path, upsample(TUMOUR_BYTES, 4), levels=(1, 4, 16), compression="lzw"
    ),
    "jpeg.tif": lambda path: write_tiff(path, upsample(TUMOUR_BYTES * 255, 3)),
}


@pytest.mark.parametrize("name", BINARY_MASK_WRITERS)
def test_binary_masks_are_read_in_every_encoding(tmp_path, name):
    BINARY_MASK_WRITERS[name](tmp_path / name)
    scores = evaluate(make_segmentation(LABELS), tmp_path / name).as_dict()
    assert scores["confusion"] == {"not TUM": {"not TUM": 528}, "TUM": {"TUM": 72}}
    assert (scores["kappa"], scores["pxap"]) == (1, 1)


PALETTE = build_palette(COLORECTAL_CLASSES)
COLOUR_MASK_WRITERS = {
    "rgb.png": lambda path: Image.fromarray(PALETTE[upsample(LABELS)]).save(path),
    "rgb.jpg": lambda path: Image.fromarray(PALETTE[upsample(LABELS, 13)]).save(path, quality=80),
    "palette.png": lambda path: make_palette_image(10 - upsample(LABELS), PALETTE[::-1]).save(path),
    "palette.tif": lambda path: make_palette_image(upsample(LABELS), PALETTE).save(path),
    "planes.tif": lambda path: tifffile.imwrite(
        path, PALETTE[LABELS].transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
}


@pytest.mark.parametrize("name", COLOUR_MASK_WRITERS)
def test_class_colours_are_matched_to_classes(tmp_path, name):
    COLOUR_MASK_WRITERS[name](tmp_path / name)
    scores = evaluate(make_segmentation(LABELS), tmp_path / name).as_dict()
    assert scores["confusion"] == {"TUM": {"TUM": 72}, "STR": {"STR": 180}, "ADI": {"ADI": 348}}


def test_grey_values_are_never_matched_by_index(tmp_path):
    Image.fromarray(LABELS).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="'1', '2', '9'"):
        evaluate(make_segmentation(LABELS), tmp_path / "a.png")
    scores = evaluate(
        make_segmentation(LABELS),
        tmp_path / "a.png",
        matches={"1": "TUM"},
        mask_codes={"2": "mostly_stroma"},
    )
    assert scores.matches == {"1": "TUM", "mostly_stroma": "STR", "9": None}


def test_match_for_value_one_applies_to_binary_mask(tmp_path):
    Image.fromarray((LABELS == 2).astype(np.uint8)).save(tmp_path / "a.png")
    scores = evaluate(make_segmentation(LABELS), tmp_path / "a.png", matches={"1": "stroma"})
    assert (set(scores.matches.values()), scores.pooled_scores.confusion.kappa) == (
        {"STR", "not STR"},
        1,
    )


def test_mask_of_uncropped_frame_is_aligned(tmp_path):
    frame = np.zeros((60, 40), bool)
    frame[30:50, 5:35] = LABELS == 1
    Image.fromarray(frame).save(tmp_path / "a.png")
    result = make_segmentation(LABELS, scan_offset=(160, 960), uncropped_size=(1280, 1920))
    assert evaluate(result, tmp_path / "a.png").pooled_scores.confusion.kappa == 1


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (TUMOUR_BYTES[:100], "not the shape"),
        (make_texture(200, 300), "looks like a photograph"),
        (np.random.default_rng(0).random((20, 30), np.float32), "heatmap"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, pixels, cause):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match=cause):
        evaluate(make_segmentation(LABELS), tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.jpg", "white.PNG", "strips.tif"])
def test_truncated_mask_is_rejected(tmp_path, name):
    path = tmp_path / name
    BINARY_MASK_WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match=name):
        evaluate(make_segmentation(LABELS), path)


@pytest.mark.parametrize(
    ("pattern", "classes"),
    [
        ("TCGA*", ["1", "2", "3", "7", "13", "18"]),
        ("hsn*", ["#000080", "#039BE5"]),
        ("luna*", ["mask background", "mask foreground"]),
    ],
)
def test_real_masks_list_expected_classes(run_cli, unpack_dataset, pattern, classes):
    [path] = (unpack_dataset("formats") / "annotations/masks").glob(pattern)
    assert json.loads(run_cli("info", path, "--json").out)["classes"] == classes


def test_real_mask_code_table_is_read(run_cli, unpack_dataset):
    path = unpack_dataset("formats") / "annotations/masks/sample_GTcodes.csv"
    assert "mostly_tumor" in json.loads(run_cli("info", path, "--json").out)["classes"]
