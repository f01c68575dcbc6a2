import cv2
import numpy as np
import pytest
import skimage.data
from support.tissue import DAB, EOSIN, HAEMATOXYLIN, make_section

from napari_srma import open_slide
from napari_srma.analysis.quality.colour import check_colours


def check_image(rgb, mpp=12.8):
    return check_colours(open_slide(np.ascontiguousarray(rgb), mpp))


def test_neutral_he_is_unchanged():
    check = check_image(make_section())
    assert (check.gains, check.mismatch) == (None, None)


@pytest.mark.parametrize("lamp", [(1, 0.9, 0.7), (0.8, 0.9, 1), (0.75, 0.75, 0.75)])
@pytest.mark.parametrize("has_white_fill", [False, True])
def test_cast_is_inverted(lamp, has_white_fill):
    rgb = (make_section() * lamp).astype(np.uint8)
    if has_white_fill:
        rgb[:, :60] = 255
    check = check_image(rgb)
    assert check.mismatch is None
    assert np.multiply(check.gains, lamp) == pytest.approx([1, 1, 1], abs=0.025)


def test_pale_pink_fluid_is_not_taken_for_glass():
    rgb = make_section()[100:300, 100:300].copy()
    rgb[:50, :50] = 240, 205, 230
    assert check_image(rgb).gains is None


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda rgb: rgb[..., [1, 1, 1]], "grey"),
        (lambda rgb: rgb[..., ::-1], "BGR"),
        (lambda rgb: cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]], "YCbCr values"),
        (lambda rgb: cv2.cvtColor(rgb[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), "decoded as YCbCr"),
        (lambda _: make_section(stains=(DAB, HAEMATOXYLIN)), "immunostain"),
        (lambda _: skimage.data.astronaut(), "colours of H&E"),
    ],
)
def test_other_images_are_named(convert, cause):
    mismatch = check_image(convert(make_section())).mismatch
    assert cause in mismatch.cause
    assert mismatch.is_certain


@pytest.mark.parametrize("eosin_fraction", [0, 0.05, 0.1, 0.2, 0.4])
def test_faded_eosin_is_never_refused(eosin_fraction):
    rgb = make_section(stains=(HAEMATOXYLIN, np.multiply(EOSIN, eosin_fraction)))
    mismatch = check_image(rgb).mismatch
    assert mismatch is None or not mismatch.is_certain
    assert eosin_fraction > 0 or "almost no eosin" in mismatch.cause


@pytest.mark.parametrize(("stain", "is_he"), [(EOSIN, True), (DAB, False)])
def test_green_lamp_is_recognised_in_lumina(stain, is_he):
    rgb = make_section(stains=(HAEMATOXYLIN, stain))[100:300, 100:300].copy()
    rgb[::7, ::7] = 243
    lamp = 0.55, 0.8, 0.55
    check = check_image((rgb * lamp).astype(np.uint8), mpp=6.4)
    assert (check.mismatch is None) == is_he
    assert not is_he or np.multiply(check.gains, lamp) == pytest.approx([1, 1, 1], abs=0.06)


def test_biopsy_inside_more_ink_than_tissue_is_he():
    rgb = np.pad(make_section(120), [(140, 140), (140, 140), (0, 0)], "edge")
    cv2.circle(rgb, (200, 200), 130, (40, 140, 80), 50)
    assert check_image(rgb).mismatch is None


def test_biopsy_beside_the_shadow_of_a_coverslip_is_he():
    rgb = np.pad(make_section(60), [(170, 170), (170, 170), (0, 0)], "edge")
    rgb[:100] = np.linspace(150, 205, 100)[:, None, None]
    assert check_image(rgb, mpp=40).mismatch is None
