"""Masks whose header or name changes what their pixels mean."""

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from support.builders import make_segmentation

from napari_srma import InputError, evaluate
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.datasets.tiles.discovery import match_annotation_files
from napari_srma.io.annotations.class_table import read_mask_codes
from napari_srma.io.annotations.reader import read_ground_truth

LABELS = np.full((20, 30), 9, np.uint8)
LABELS[2:8, 3:15], LABELS[14:18, 5:25] = 1, 2
RESULT = make_segmentation(LABELS)
STEP = int(RESULT.labels.grid.step)
TUMOUR, STROMA = LABELS == 1, LABELS == 2
TUMOUR_BYTES, STROMA_BYTES = TUMOUR * np.uint8(255), STROMA * np.uint8(255)
ZEROS = np.zeros_like(LABELS)
INDICES = np.where(LABELS == 9, 0, LABELS).astype(np.uint8)


def read_masks(path, frame=RESULT.record):
    truth = read_ground_truth(path).sample_on_grid(frame, RESULT.labels.grid, None)
    return {name: truth.values == value for value, name in enumerate(truth.names, start=1)}


def save_palette_image(path, indices, colours, **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    image.save(path, **options)


def save_channels(path, *channels):
    Image.fromarray(np.dstack(channels)).save(path)


BINARY_WRITERS = {
    "min-is-white.tif": lambda path: tifffile.imwrite(
        path, ~TUMOUR_BYTES, photometric="miniswhite"
    ),
    "min-is-white-16.tif": lambda path: tifffile.imwrite(
        path, ~TUMOUR * np.uint16(65535), photometric="miniswhite"
    ),
    "min-is-white-bit.tif": lambda path: tifffile.imwrite(
        path, ~TUMOUR, photometric="miniswhite", software="Scanner", metadata=None
    ),
    "min-is-white-bool.tif": lambda path: tifffile.imwrite(path, ~TUMOUR, photometric="miniswhite"),
    "min-is-white-labels.tif": lambda path: tifffile.imwrite(
        path, TUMOUR.view(np.uint8), photometric="miniswhite"
    ),
    "imagej-inverting-lut.tif": lambda path: tifffile.imwrite(
        path, TUMOUR_BYTES, photometric="miniswhite", description="ImageJ=1.54f\n", metadata=None
    ),
    "white-first.png": lambda path: save_palette_image(path, ~TUMOUR, [(255,) * 3, (0,) * 3]),
    "qupath-black.png": lambda path: save_palette_image(path, TUMOUR, [(255,) * 3, (0,) * 3]),
    "black-paint.png": lambda path: save_channels(path, ZEROS, ZEROS, ZEROS, TUMOUR_BYTES),
    "black-paint.tif": lambda path: save_channels(path, ZEROS, ZEROS, ZEROS, TUMOUR_BYTES),
    "soft-paint.png": lambda path: save_channels(path, ZEROS, TUMOUR_BYTES // 2 + STROMA),
    "hidden-white.png": lambda path: save_channels(path, ~TUMOUR_BYTES, TUMOUR_BYTES),
    "palette-paint.png": lambda path: save_palette_image(
        path, ~TUMOUR, [(0,) * 3] * 2, transparency=1
    ),
    "unused-alpha.png": lambda path: save_channels(path, *[TUMOUR_BYTES] * 3, ZEROS),
}


@pytest.mark.parametrize("name", BINARY_WRITERS)
def test_foreground_is_found_in_every_polarity(tmp_path, name):
    BINARY_WRITERS[name](tmp_path / name)
    expected = {"mask background": ~TUMOUR, "mask foreground": TUMOUR}
    np.testing.assert_equal(read_masks(tmp_path / name), expected)


def test_black_on_white_mask_gets_a_hint(tmp_path):
    Image.fromarray(~TUMOUR_BYTES).save(tmp_path / "a.png")
    assert "may be inverted" in evaluate(RESULT, tmp_path / "a.png").notes[0]


def test_black_beside_other_paint_is_a_class(tmp_path):
    save_channels(tmp_path / "a.png", STROMA_BYTES, ZEROS, ZEROS, TUMOUR_BYTES | STROMA_BYTES)
    np.testing.assert_equal(read_masks(tmp_path / "a.png"), {"#000000": TUMOUR, "#FF0000": STROMA})


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize("colour", [(200, 0, 0), COLORECTAL_CLASSES.members[0].colour])
def test_palette_indices_with_one_colour_are_two_classes(tmp_path, suffix, colour):
    save_palette_image(tmp_path / f"a{suffix}", INDICES, [(255,) * 3, colour, colour])
    np.testing.assert_equal(read_masks(tmp_path / f"a{suffix}"), {"1": TUMOUR, "2": STROMA})


CHANNELS = np.stack([TUMOUR_BYTES, STROMA_BYTES])
CHANNEL_WRITERS = {
    "interleaved.tif": lambda path: tifffile.imwrite(
        path, np.dstack(CHANNELS), photometric="minisblack", planarconfig="contig"
    ),
    "planar.tif": lambda path: tifffile.imwrite(
        path, CHANNELS // 255, photometric="minisblack", planarconfig="separate"
    ),
    "six.tif": lambda path: tifffile.imwrite(
        path, np.dstack([*CHANNELS, *[ZEROS] * 4]), photometric="minisblack", planarconfig="contig"
    ),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, CHANNELS, imagej=True, metadata={"axes": "CYX"}
    ),
    "grey-and-alpha.png": lambda path: save_channels(path, *CHANNELS),
}


@pytest.mark.parametrize("name", CHANNEL_WRITERS)
def test_each_channel_is_a_class(tmp_path, name):
    CHANNEL_WRITERS[name](tmp_path / name)
    np.testing.assert_equal(read_masks(tmp_path / name), {"channel 1": TUMOUR, "channel 2": STROMA})


def test_fourth_class_channel_is_not_alpha(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([TUMOUR_BYTES, ZEROS, ZEROS, STROMA_BYTES]))
    expected = {"channel 1": TUMOUR, "channel 4": STROMA}
    np.testing.assert_equal(read_masks(tmp_path / "a.tif"), expected)


def test_ome_channels_are_named_and_the_smaller_has_precedence(tmp_path):
    channels = np.stack([~ZEROS, TUMOUR_BYTES, TUMOUR_BYTES | STROMA_BYTES])
    metadata = {"axes": "CYX", "Channel": {"Name": ["*Background*", "Tumor", "Stroma"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", channels, photometric="minisblack", metadata=metadata)
    np.testing.assert_equal(read_masks(tmp_path / "a.ome.tif"), {"Tumor": TUMOUR, "Stroma": STROMA})


@pytest.mark.parametrize(("axes", "cause"), [("CYX", "more than two values"), ("ZYX", "a stack")])
def test_probability_channels_and_stacks_are_rejected(tmp_path, axes, cause):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack([LABELS, LABELS]), metadata={"axes": axes})
    with pytest.raises(InputError, match=cause):
        read_masks(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(TUMOUR_BYTES.T if orientation > 4 else TUMOUR_BYTES).save(
        tmp_path / "a.png", exif=exif
    )
    with Image.open(tmp_path / "a.png") as image:
        expected = np.asarray(ImageOps.exif_transpose(image)) > 0
    np.testing.assert_equal(read_masks(tmp_path / "a.png")["mask foreground"], expected)


@pytest.mark.parametrize(
    ("pattern", "downsample"),
    [
        ("a [d=4,x={x},y={y},w={w},h={h}].png", 4),
        ("a [d=2.66667,x={x},y={y},w={w},h={h},z=2]-labelled.tif", 8),
        ("a [x={x},y={y},w={w},h={h}].png", 1),
        ("a_Tumor_(4.00,{x},{y},{w},{h})-mask.png", 4),
        ("a_left-{x}_top-{y}_mag-BASE.png", 1),
        ("a_left-{x}_top-{y}_bottom-{bottom}_right-{right}.png", 4),
    ],
)
def test_region_mask_is_placed_by_its_name(tmp_path, pattern, downsample):
    x, y, width, height = 2 * STEP, STEP, 15 * STEP, 10 * STEP  # The slide's own aspect ratio.
    name = pattern.format(x=x, y=y, w=width, h=height, right=x + width, bottom=y + height)
    size = width // downsample, height // downsample
    image = Image.fromarray(TUMOUR_BYTES[1:11, 2:17]).resize(size, Image.Resampling.NEAREST)
    image.save(tmp_path / name)
    confusion = evaluate(RESULT, tmp_path / name).as_dict()["confusion"]
    assert confusion == {"not TUM": {"not TUM": 78}, "TUM": {"TUM": 72}}


def test_region_mask_is_paired_with_its_slide_or_its_tile(tmp_path):
    masks = [tmp_path / f"{stem} [d=4,x=0,y=0,w=9,h=9].png" for stem in "ab"]
    slides = [tmp_path / "a.svs", masks[1].with_suffix(".tif")]
    for path in (*masks, *slides):
        path.touch()
    assert match_annotation_files(tmp_path, slides) == {slides[0]: masks[:1], slides[1]: masks[1:]}


def test_mask_of_an_exported_tile_covers_that_tile(tmp_path):
    stem = "a [d=4,x=9000,y=9000,w=300,h=200]"
    Image.fromarray(TUMOUR_BYTES).save(tmp_path / f"{stem}.png")
    frame = RESULT.record.model_copy(update={"slide": f"{stem}.tif"})
    np.testing.assert_equal(read_masks(tmp_path / f"{stem}.png", frame)["mask foreground"], TUMOUR)


@pytest.mark.parametrize(
    ("region", "cause"),
    [("x=9000,y=0,w=300,h=200", "no map pixel"), ("x=0,y=0,w=300,h=300", "region in its name")],
)
def test_impossible_region_is_rejected(tmp_path, region, cause):
    Image.fromarray(TUMOUR_BYTES).save(tmp_path / f"a [{region}].png")
    with pytest.raises(InputError, match=cause):
        read_masks(tmp_path / f"a [{region}].png")


def test_mask_code_names_the_foreground_value(tmp_path):
    Image.fromarray(STROMA_BYTES).save(tmp_path / "a.png")
    scores = evaluate(RESULT, tmp_path / "a.png", mask_codes={"1": "tumor", "255": "stroma"})
    assert scores.as_dict()["confusion"] == {"STR": {"STR": 80}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "group,GT_code\ntumor,1\nnécrose,2\n",
        "sep=;\r\ngroup;GT_code\r\ntumor;1,0\r\nnécrose;2\r\n;\r\n",
        '"Codes, March";;\n\n;GT code;Group\n;01;tumor\n;2.0;nécrose\nChecked twice\n',
        "Codes\nGT_code\tgroup\n1\ttumor\n2\tnécrose",
    ],
    ids=["plain", "sep", "title", "tabs"],
)
def test_mask_codes_are_read_as_spreadsheets_save_them(tmp_path, text, encoding):
    (tmp_path / "codes.csv").write_bytes(text.encode(encoding))
    assert read_mask_codes(tmp_path / "codes.csv") == {"1": "tumor", "2": "nécrose"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,value\ntumor,1", "no line names the columns"),
        ("group,GT_code\ntumor,1.5", "line 2 has the GT_code '1.5'"),
        ("group,GT_code\ntumor,1\nstroma,1", "line 3 repeats the GT_code 1 of 'tumor'"),
    ],
)
def test_invalid_mask_codes_are_rejected_with_the_line(tmp_path, text, cause):
    (tmp_path / "codes.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_mask_codes(tmp_path / "codes.csv")
