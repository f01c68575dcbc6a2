import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image, ImageCms
from support.builders import (
    BACKGROUND_RGB,
    TISSUE_RGB,
    corrupt_tile,
    make_background,
    make_texture,
    write_tiff,
)

from napari_srma import InputError, open_slide
from napari_srma.core.errors import MissingResolutionError
from napari_srma.core.grid import Grid, Window
from napari_srma.slides.backends.openslide import OpenSlideBackend
from napari_srma.slides.backends.tiff import TiffBackend
from napari_srma.slides.slide import Slide
from napari_srma.study.discovery import find_slides


def read_whole_slide(slide, step=1, unreadable=None):
    return slide.read(Grid.from_slide_size(slide.size, step), unreadable)


def compute_mean_difference(actual, expected):
    return np.abs(actual.astype(np.int16) - expected).mean()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zlib"},
        {"compression": "lzw", "tile": None, "rowsperstrip": 7},
        {"compression": None, "tile": None},
        {"compression": "jpeg", "tile": None, "rowsperstrip": 32},
        {"compression": "jpeg", "subsampling": (1, 1)},
        {"compression": "jpeg", "subsampling": (2, 2)},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
        {"compression": "jpeg2000"},
    ],
)
def test_tiff_layouts_keep_their_colours(tmp_path, options):
    rgb = make_texture(300, 517)
    with open_slide(write_tiff(tmp_path / "a.tif", rgb, **options)) as slide:
        assert compute_mean_difference(read_whole_slide(slide), rgb) < 3
        assert (
            compute_mean_difference(
                read_whole_slide(slide, 4), read_whole_slide(open_slide(rgb), 4)
            )
            < 6
        )


@pytest.mark.parametrize("resolutions", [6, 1])
def test_jpeg2000_is_decoded_at_reduced_size_without_a_shift(tmp_path, monkeypatch, resolutions):
    wave = 128 + 100 * np.sin(np.arange(512) / 8)
    rgb = np.dstack(np.broadcast_arrays(wave, wave[:, None], 200)).astype(np.uint8)
    options = {"compression": "jpeg2000", "compressionargs": {"resolutions": resolutions}}
    monkeypatch.delattr(TiffBackend, "_decode_segment")
    with open_slide(write_tiff(tmp_path / "a.tif", rgb, **options)) as slide:
        actual = read_whole_slide(slide, 6.4)
    assert compute_mean_difference(actual, read_whole_slide(open_slide(rgb), 6.4)) < 1.5


def test_ycbcr_without_jpeg_keeps_its_colours(tmp_path):
    rgb = make_texture(64, 80)
    ycbcr = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    tifffile.imwrite(tmp_path / "a.tif", ycbcr, photometric="ycbcr", subsampling=(1, 1))
    assert compute_mean_difference(read_whole_slide(open_slide(tmp_path / "a.tif")), rgb) < 2


def test_sixteen_bit_and_planar_tiffs_are_read_as_rgb(tmp_path):
    rgb = make_texture(90, 120)
    planes = rgb.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "deep.tif", rgb.astype(np.uint16) * 257)
    tifffile.imwrite(tmp_path / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    metadata = {"axes": "CYX", "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}
    tifffile.imwrite(tmp_path / "c.ome.tif", planes, photometric="minisblack", metadata=metadata)
    for path in tmp_path.iterdir():
        assert (read_whole_slide(open_slide(path)) == rgb).all()
    assert open_slide(tmp_path / "c.ome.tif").mpp == 0.25


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_pixels_and_resolution_are_read(tmp_path, zarr_format):
    rgb = make_texture(90, 120)
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=zarr_format)
    group["0"] = rgb.transpose(2, 0, 1)
    axes = [{"name": "c"}, *({"name": name, "unit": "millimeter"} for name in "yx")]
    scale = [{"type": "scale", "scale": [1, 0.0005, 0.0005]}]
    ome = {
        "multiscales": [
            {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": scale}]}
        ]
    }
    group.attrs.update({"ome": ome} if zarr_format == 3 else ome)
    slide = open_slide(tmp_path / "a.zarr")
    assert slide.mpp == pytest.approx(0.5)
    assert (read_whole_slide(slide) == rgb).all()


def test_zarr_with_pickle_codec_is_rejected(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.create_array("0", shape=(3, 8, 8), dtype="u1", compressors={"id": "pickle"})
    group.attrs["multiscales"] = [{"axes": list("cyx"), "datasets": [{"path": "0"}]}]
    # zarr may reject the codec itself, before our own check does.
    with pytest.raises(InputError, match=r"a\.zarr is (stored as pickles|a directory, but not)"):
        open_slide(tmp_path / "a.zarr")


def test_dicom_series_is_listed_once_beside_other_slides(unpack_dataset):
    directory = unpack_dataset("formats") / "slides/synthetic_openslide"
    assert [path.suffix for path in find_slides([directory])] == [".tiff", ".dcm"]


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.bmp", "png-in-disguise.svs"])
def test_plain_images_are_detected_by_content_and_have_no_resolution(tmp_path, name):
    Image.fromarray(make_texture(60, 80)).save(tmp_path / name, "PNG" if "svs" in name else None)
    slide = open_slide(tmp_path / name)
    assert compute_mean_difference(read_whole_slide(slide), make_texture(60, 80)) < 5
    with pytest.raises(MissingResolutionError, match="µm per pixel") as raised:
        _ = slide.mpp
    assert raised.value.setting == "mpp"


def test_missing_resolution_can_be_overridden(tmp_path):
    path = write_tiff(tmp_path / "a.tif", make_background(64, 64), mpp=None)
    assert open_slide(path).resolution.mpp is None
    assert open_slide(path, mpp=0.3).mpp == 0.3


def test_print_resolution_is_rejected(tmp_path):
    path = write_tiff(
        tmp_path / "a.tif", make_background(64, 64), resolution=(72, 72), resolutionunit="inch"
    )
    with pytest.raises(InputError, match=r"352\.8 µm/px .* not plausible"):
        _ = open_slide(path).mpp


@pytest.mark.parametrize("mpp_text", ["0.2431", "0,2431"])
def test_vendor_metadata_overrides_tiff_tags(tmp_path, mpp_text):
    description = f"Aperio Image Library\n64x64|AppMag = 40|MPP = {mpp_text}|Date = 1"
    path = write_tiff(tmp_path / "a.svs", make_background(64, 64), mpp=1, description=description)
    assert open_slide(path).mpp == 0.2431


@pytest.mark.parametrize("mpp", [0, -1, 5000, float("nan")])
def test_implausible_mpp_override_is_rejected(mpp):
    with pytest.raises(InputError, match="not a plausible"):
        open_slide(make_background(8, 8), mpp)


@pytest.mark.parametrize("step", [1, 3.97, 7.5, 16, 17.3])
@pytest.mark.parametrize("through_openslide", [False, True])
def test_far_corner_marker_keeps_its_position_on_rounded_levels(tmp_path, step, through_openslide):
    rgb = make_background(3001, 4099)
    rgb[2816:2944, 3904:4032] = TISSUE_RGB
    path = write_tiff(tmp_path / "a.tif", rgb, levels=(1, 4, 16))
    slide = Slide("a", OpenSlideBackend(path)) if through_openslide else open_slide(path)
    grid = Grid(3800, 2700, step, (int(290 / step),) * 2)
    weight = np.clip(BACKGROUND_RGB[1] - 10 - slide.read(grid)[..., 1].astype(float), 0, None)
    centre = [(weight * axis).sum() / weight.sum() for axis in grid.get_cell_centres()]
    # OpenSlide itself derives a level's scale from its rounded size.
    assert centre == pytest.approx((3968, 2880), abs=step / 2 + 1 if through_openslide else 1)


def test_cropped_read_equals_crop_of_full_read():
    slide, grid = open_slide(make_texture(400, 500)), Grid(0, 0, 3.968, (101, 126))
    window = Window(37, 50, 101, 126)
    expected = slide.read(grid)[window.slices].astype(int)
    assert np.abs(slide.read(grid.crop_to_window(window)) - expected).max() <= 1


def test_transparency_turns_white(tmp_path):
    rgba = np.zeros((10, 20, 4), np.uint8)
    rgba[:, 10:, 3] = 128
    Image.fromarray(rgba).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", rgba)
    for path in tmp_path.iterdir():
        assert read_whole_slide(open_slide(path))[0, [0, 15], 0].tolist() == [255, 127]


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = (
        profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    )
    rgb = np.full((32, 32, 3), (200, 90, 40), np.uint8)
    untagged_path = write_tiff(tmp_path / "a.tif", rgb, compression=None)
    tagged_path = write_tiff(tmp_path / "b.tif", rgb, compression=None, iccprofile=swapped_profile)
    assert compute_mean_difference(read_whole_slide(open_slide(untagged_path)), rgb) == 0
    assert compute_mean_difference(read_whole_slide(open_slide(tagged_path)), rgb[..., ::-1]) < 1


# OpenSlide itself decodes a half-zeroed tile without an error.
@pytest.mark.parametrize(
    ("through_openslide", "intact_byte_count"), [(False, 0), (False, 1500), (True, 0)]
)
def test_corrupt_tile_does_not_affect_other_tiles(tmp_path, through_openslide, intact_byte_count):
    rgb = make_texture(768, 768)
    path = write_tiff(tmp_path / "a.tif", rgb)
    corrupt_tile(path, 1, intact_byte_count)
    slide = Slide("a", OpenSlideBackend(path)) if through_openslide else open_slide(path)
    unreadable = []
    assert compute_mean_difference(read_whole_slide(slide, 1, unreadable)[256:], rgb[256:]) < 3
    assert unreadable == [(256, 0, 512, 256)]


def test_scan_bounds_crop_the_slide_as_qupath_does(tmp_path, monkeypatch):
    rgb = make_background(3600, 1800)
    rgb[3100:3200, 1050:1250] = TISSUE_RGB
    bounds = {"x": 1000, "y": 3000, "width": 700, "height": 500}
    get_properties = openslide.OpenSlide.properties.fget
    bounds_properties = {f"openslide.bounds-{name}": str(value) for name, value in bounds.items()}
    monkeypatch.setattr(
        openslide.OpenSlide,
        "properties",
        property(lambda handle: {**get_properties(handle), **bounds_properties}),
    )
    slide = Slide("a", OpenSlideBackend(write_tiff(tmp_path / "a.tif", rgb)))
    assert (slide.size, slide.frame.scan_offset) == ((700, 500), (1000, 3000))
    assert Window.from_mask(read_whole_slide(slide)[..., 1] < 150) == (100, 50, 200, 250)


def test_label_and_macro_images_are_not_pyramid_levels(unpack_dataset):
    slide = open_slide(unpack_dataset("formats") / "slides/aperio/CMU-1-Small-Region.svs")
    assert all(level.downsample[0] in (1, 2, 4, 8) for level in slide.backend.levels)


@pytest.mark.parametrize(
    ("name", "size", "mpp"),
    [
        ("aperio/CMU-1-Small-Region.svs", (2220, 2967), 0.499),
        ("aperio/tcga-cr-7395-01a-01-ts1.svs", (4443, 3567), None),
        ("dicom/camelyon_jpeg", (1152, 700), 28.969),
        ("ome_tiff/OS-1-detail.ome.tif", (1101, 1101), 0.2271),
        ("ome_zarr/CMU-1-Small-Region.ome.zarr", (2220, 2967), 0.499),
        ("plain_jpeg/slide_with_ink.jpeg", (5600, 1000), None),
        ("synthetic_openslide/boxes.tiff", (300, 250), None),
        ("synthetic_openslide/boxes_0.dcm", (16, 16), 0.499),
        ("zeiss/Fluorescence_RGB.czi", (275, 272), None),
    ],
)
def test_real_slides_match_reference_readers(unpack_dataset, name, size, mpp):
    path, unreadable = unpack_dataset("formats") / "slides" / name, []
    with open_slide(path) as slide:
        assert (slide.size, slide.resolution.mpp) == (size, mpp and pytest.approx(mpp, rel=1e-3))
        rgb = read_whole_slide(slide, 1, unreadable)
    assert not unreadable
    if path.suffix == ".svs":
        reference = openslide.OpenSlide(path).read_region((0, 0), 0, size).convert("RGB")
        assert compute_mean_difference(rgb, np.asarray(reference)) < 0.5
    elif "OS-1" in name:
        assert compute_mean_difference(rgb, tifffile.imread(path)) < 0.5


def test_real_vsi_preview_is_rejected(unpack_dataset):
    with pytest.raises(InputError, match="only a preview"):
        open_slide(unpack_dataset("formats") / "slides/olympus/vsi-ets-test-jpg2k.vsi")
