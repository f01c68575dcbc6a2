import numpy as np
import pytest
from support.builders import make_background, make_texture

from napari_srma import InputError, open_slide
from napari_srma.slides.tissue_detection import detect_tissue


def detect_tissue_mask(rgb, mpp=4):
    slide = open_slide(rgb, mpp)
    return detect_tissue(slide, slide.grid(16)).mask


def fade_image(rgb):
    return (255 - 0.3 * (255 - rgb)).astype(np.uint8)


def make_fat_texture():
    rgb = make_background(200, 200)
    rgb[::24] = rgb[:, ::24] = (205, 180, 200)
    return rgb


@pytest.mark.parametrize("transform", [np.asarray, fade_image])
@pytest.mark.parametrize(
    "tissue",
    [make_texture(200, 200), make_fat_texture(), np.full((200, 200, 3), (205, 200, 222))],
    ids=["dense", "fat", "mucin"],
)
def test_tissue_is_kept_and_glass_skipped(tissue, transform):
    rgb = make_background(600, 600)
    rgb[200:400, 200:400] = tissue
    mask = detect_tissue_mask(transform(rgb))
    assert mask[52:98, 52:98].all()
    assert not mask[:40].any()


def test_faint_specks_on_glass_are_not_joined_into_tissue():
    rgb = make_background(600, 600)
    rgb[200:400, 200:400] = make_texture(200, 200)
    for offset in (0, 1):
        rgb[offset:120:28, offset::28] = 233
    assert not detect_tissue_mask(rgb)[:40].any()


@pytest.mark.parametrize(
    "ink", [(40, 140, 80), (30, 60, 170), (0, 0, 255), (25, 25, 28), (90, 90, 90)]
)
def test_pen_strokes_are_excluded(ink):
    rgb = make_background(600, 600)
    rgb[100:300, 100:300] = make_texture(200, 200)
    rgb[:, 260:340] = ink
    mask = detect_tissue_mask(rgb)
    assert not mask[:, 65:85].any()
    assert not mask[100:].any()
    assert mask[25:75, 25:60].all()


def test_tissue_stained_as_blue_as_ink_is_kept():
    rgb = make_background(600, 600)
    rgb[100:500, 100:500] = 90, 170, 220
    rgb[100:500:4, 100:500] = rgb[101:500:4, 100:500] = 20, 60, 140
    assert detect_tissue_mask(rgb)[25:125, 25:125].all()


def test_fluorescence_stored_as_rgb_is_rejected():
    rgb = np.zeros((400, 400, 3), np.uint8)
    rgb[100:300, 100:300] = make_texture(200, 200) // (1, 4, 1)
    with pytest.raises(InputError, match="fluorescence"):
        detect_tissue_mask(rgb)


def test_black_padding_around_a_scan_is_not_fluorescence():
    rgb = np.zeros((800, 800, 3), np.uint8)
    rgb[:400, :400] = make_background(400, 400)
    rgb[100:300, 100:300] = make_texture(200, 200)
    mask = detect_tissue_mask(rgb)
    assert mask[25:75, 25:75].all()
    assert not mask[100:].any()


def test_real_ink_is_excluded(unpack_dataset):
    slide = open_slide(unpack_dataset("formats") / "slides/plain_jpeg/slide_with_ink.jpeg", mpp=2)
    tissue = detect_tissue(slide, slide.grid(16))
    red, _, blue = tissue.colours.astype(int).transpose(2, 0, 1)
    assert tissue.mask[(blue - red > 50) & (red < 60)].mean() < 0.02
    assert tissue.mask[red - blue > 20].mean() > 0.98


def test_real_tissue_is_neither_ink_nor_fluorescence(unpack_dataset):
    directories = [
        *unpack_dataset("kather16").glob("0[1-6]*"),
        *unpack_dataset("ebhi").glob("train/images/*"),
    ]
    for directory in directories:
        mpp = 1.2 if "ebhi" in directory.parts else 0.495
        slides = [open_slide(path, mpp) for path in sorted(directory.iterdir())[::5]]
        assert (
            np.mean([detect_tissue(slide, slide.grid(16)).mask.mean() for slide in slides]) > 0.98
        ), directory
