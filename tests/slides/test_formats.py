import errno
from functools import partial

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image
from pydicom import uid
from support import vendor_files as files
from support.builders import corrupt_tile
from support.vendor_files import compute_read_error, downsample_image, make_tissue, pad_to_tiles

from napari_srma import InputError, open_slide
from napari_srma.core.grid import Grid
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.backends.base import get_io_error_cause
from napari_srma.slides.backends.openslide import OpenSlideBackend
from napari_srma.slides.reader import list_scenes
from napari_srma.slides.slide import Slide
from napari_srma.study.discovery import find_slides

RGB = make_tissue(128, 192)
STEPS = (1, 2, 4, 8, 16)


def write_padded_dicom(directory, rgb):
    for step in STEPS:
        level = pad_to_tiles(downsample_image(rgb, step))
        encode = partial(files.encode_jpeg, subsampling="444")
        files.write_dicom_level(directory / f"IM{step:03}", [level], (0.5 * step,) * 2, encode)
    return directory


def write_padded_tiff(path, rgb, **options):
    pages = [(pad_to_tiles(downsample_image(rgb, step)), 0.5, options) for step in STEPS[1:]]
    return files.write_pages(path, [(rgb, 0.5, {}), *pages])


def write_padded_zarr(path, rgb):
    group, datasets = zarr.open_group(path, mode="w"), []
    for step in STEPS:
        group[str(step)] = pad_to_tiles(downsample_image(rgb, step))
        scale = [{"type": "scale", "scale": [0.5 * step, 0.5 * step, 1]}]
        datasets.append({"path": str(step), "coordinateTransformations": scale})
    group.attrs["multiscales"] = [{"axes": list("yxc"), "datasets": datasets}]
    return path


# A square's padded levels keep its shape, and 576 / 192 looks like a downsample of exactly 3.
@pytest.mark.parametrize("shape", [(448, 576), (576, 576)])
@pytest.mark.parametrize(
    "write",
    [
        write_padded_dicom,
        write_padded_zarr,
        write_padded_tiff,
        partial(write_padded_tiff, subfiletype=1),
    ],
)
def test_padded_levels_keep_their_position(tmp_path, shape, write):
    rgb = make_tissue(*shape)
    with open_slide(write(tmp_path / "a", rgb)) as slide:
        assert max(compute_read_error(slide, rgb, step) for step in STEPS) < 4
        assert shape[0] == shape[1] or (4, 4) in [
            level.downsample for level in slide.backend.levels
        ]


def test_directory_fingerprints_equal_those_of_the_uncorrected_pixels(tmp_path):
    directory = write_padded_dicom(tmp_path / "a", make_tissue(448, 576))
    uncorrected = Slide("a", OpenSlideBackend(directory / "IM001"))
    assert open_slide(directory).fingerprint == uncorrected.fingerprint
    padded_path = write_padded_zarr(tmp_path / "padded.zarr", RGB)
    levels = [pad_to_tiles(downsample_image(RGB, step)) for step in STEPS]
    assert open_slide(padded_path).fingerprint == Slide("a", ArrayBackend("a", levels)).fingerprint
    deep_path = files.write_ome_zarr(tmp_path / "a.zarr", [(RGB[None].astype("u2") << 4, 0.5, "")])
    assert open_slide(deep_path).fingerprint == open_slide(RGB >> 4).fingerprint


def encode_unmarked_jpeg(tile, colour_space):
    """Encode without subsampling, JFIF or Adobe marker, or telling component identifiers."""
    samples = np.asarray(Image.fromarray(tile).convert(colour_space))
    data = files.encode_jpeg(samples, colorspace="ycbcr", outcolorspace="ycbcr", subsampling="444")
    return data[:2] + data[data.index(b"\xff\xdb") :]


@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize(
    "encode",
    [
        files.encode_jpeg,
        partial(files.encode_jpeg, subsampling="444"),
        partial(files.encode_jpeg, outcolorspace="rgb"),
        partial(encode_unmarked_jpeg, colour_space="YCbCr"),
    ],
)
def test_dicom_colours_follow_the_frames_and_not_the_tag(tmp_path, encode, tag):
    path = files.write_dicom_level(
        tmp_path / "a", [RGB], encode=encode, PhotometricInterpretation=tag
    )
    assert compute_read_error(open_slide(path), RGB) < 4


@pytest.mark.parametrize("colour_space", ["RGB", "YCbCr"])
def test_unmarked_jpeg_tagged_rgb_keeps_its_colours(tmp_path, colour_space):
    encode, rgb = partial(encode_unmarked_jpeg, colour_space=colour_space), RGB[:64, :64].copy()
    files.write_dicom_level(
        tmp_path / "a.dcm", [rgb], encode=encode, PhotometricInterpretation="RGB"
    )
    options = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "tile": (64, 64)}
    tifffile.imwrite(
        tmp_path / "a.tif", iter([encode(rgb)]), shape=rgb.shape, dtype="u1", **options
    )
    for path in tmp_path.iterdir():
        assert compute_read_error(open_slide(path), rgb) < 4


def test_unreadable_dicom_profile_is_ignored(tmp_path):
    path = files.write_dicom_level(tmp_path / "a.dcm", [RGB], ICCProfile=bytes(128))
    assert compute_read_error(open_slide(path), RGB) < 4


@pytest.mark.parametrize("layout", ["TILED_FULL", "TILED_SPARSE", "one file each"])
def test_sharpest_dicom_plane_is_read(tmp_path, layout):
    planes = [files.blur_image(RGB, sigma) for sigma in (3, 0, 2, 4)]
    if layout.startswith("TILED"):
        files.write_dicom_level(tmp_path / "a.dcm", planes, DimensionOrganizationType=layout)
    else:
        for index, plane in enumerate(planes):
            files.write_dicom_level(tmp_path / f"{index}.dcm", [plane])
    assert find_slides([tmp_path]) == [tmp_path]
    assert compute_read_error(open_slide(tmp_path), RGB) < 4


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (RGB, {"encode": imagecodecs.jpegls_encode, "syntax": uid.JPEGLSLossless}),
        (
            RGB.astype("u2") << 4,
            {"encode": None, "syntax": uid.ExplicitVRLittleEndian, "BitsAllocated": 16},
        ),
    ],
)
def test_dicom_encodings_that_openslide_lacks_are_read(tmp_path, pixels, options):
    files.write_dicom_level(tmp_path / "a", [pixels], PhotometricInterpretation="RGB", **options)
    assert compute_read_error(open_slide(tmp_path), RGB) == 0


def test_dicom_slide_opens_beside_a_copy_and_a_damaged_file(tmp_path):
    data = files.write_dicom_level(tmp_path / "a.dcm", [RGB]).read_bytes()
    (tmp_path / "copy.dcm").write_bytes(data)
    (tmp_path / "other.dcm").write_bytes(data[:150])
    assert compute_read_error(open_slide(tmp_path / "a.dcm"), RGB) < 4


def test_dicom_spacing_lists_rows_first(tmp_path):
    slide = open_slide(files.write_dicom_level(tmp_path / "a.dcm", [RGB], (0.5, 1)))
    assert (slide.mpp, slide.size, slide.backend.objective.power) == (0.5, (192, 256), 20)


def test_planar_jpeg_levels_of_bio_formats_are_rgb(tmp_path):
    path, options = tmp_path / "a.ome.tif", {"compression": "jpeg", "tile": (64, 64)}
    with tifffile.TiffWriter(path) as tiff:
        for step, level_options in {1: {"subifds": 1}, 2: {"subfiletype": 1}}.items():
            planes = downsample_image(RGB, step).transpose(2, 0, 1)
            tiff.write(
                planes, photometric="rgb", planarconfig="separate", **options, **level_options
            )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for level in tiff.series[0].levels:
            level.keyframe.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.YCBCR)
    slide = open_slide(path)
    assert len(slide.backend.levels) == 2
    assert max(compute_read_error(slide, RGB, step) for step in (1, 2)) < 4


@pytest.mark.parametrize("is_jpeg_xr", [True, False])
@pytest.mark.parametrize("bits", [8, 12])
def test_czi_mosaic_is_read_with_white_gaps(tmp_path, is_jpeg_xr, bits):
    def convert_depth(rgb):
        return rgb if bits == 8 else rgb.astype("u2") << 4

    stored, expected = RGB.copy(), RGB.copy()
    stored[64:, 112:], expected[64:, 112:] = 0, 255
    subblocks = [
        (convert_depth(RGB[:, :112].copy()), 1, {"X": -1001, "Y": 33}),
        (convert_depth(RGB[:64, 96:].copy()), 1, {"X": -905, "Y": 33}),
        (convert_depth(downsample_image(stored, 2)), 2, {"X": -1001, "Y": 33}),
    ]
    with open_slide(files.write_czi(tmp_path / "a.czi", subblocks, is_jpeg_xr)) as slide:
        assert (slide.mpp, slide.backend.objective.power, len(slide.backend.levels)) == (0.5, 10, 2)
        assert [compute_read_error(slide, expected, step) for step in (1, 2)] == [0, 0]


def test_ventana_variant_is_read_unless_it_needs_stitching(tmp_path):
    rgb = RGB[:64, :128]
    slide = open_slide(files.write_ventana_bif(tmp_path / "a.bif", rgb, overlap_px=0))
    assert (slide.mpp, compute_read_error(slide, rgb)) == (0.465, 0)
    with pytest.raises(
        InputError, match=r"variant.*LEFT.*overlapping tiles.*Export it as OME-TIFF"
    ):
        open_slide(files.write_ventana_bif(tmp_path / "b.bif", rgb, overlap_px=12))


def test_leica_scans_at_different_magnifications_are_scenes(tmp_path):
    scans = [(RGB, 20), (make_tissue(100, 90, 1), 40)]
    scene_paths = list_scenes(files.write_leica_scn(tmp_path / "a.scn", scans))
    for scene_path, (rgb, objective) in zip(scene_paths, scans, strict=True):
        slide = open_slide(scene_path)
        assert (slide.mpp, compute_read_error(slide, rgb)) == (10 / objective, 0)


PHILIPS_DESCRIPTION = (
    '<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">'
    '<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">'
    '<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
    '<Attribute Name="DICOM_PIXEL_SPACING">"0.000243" "0.000243"</Attribute>'
    '<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>'
    '<DataObject ObjectType="PixelDataRepresentation">'
    '<Attribute Name="DICOM_PIXEL_SPACING">"0.000243" "0.000243"</Attribute>'
    "</DataObject></Array></Attribute></DataObject></Array></Attribute></DataObject>"
)
QPTIFF_DESCRIPTION = (
    '<?xml version="1.0"?><PerkinElmer-QPI-ImageDescription><Magnification>40</Magnification>'
    "<PixelSizeMicrons>0.243</PixelSizeMicrons></PerkinElmer-QPI-ImageDescription>"
)


@pytest.mark.parametrize(
    ("options", "expected_mpp_range"),
    [
        ({"description": PHILIPS_DESCRIPTION, "software": "Philips DP v1.0"}, None),
        ({"description": "Aperio Image Library\n|AppMag = 40|MPP = 0.243"}, (0.25, 0.25)),
        ({"description": QPTIFF_DESCRIPTION, "software": "PerkinElmer-QPI"}, (0.25, 0.25)),
    ],
)
def test_spacing_only_in_vendor_metadata_is_read(tmp_path, options, expected_mpp_range):
    slide = open_slide(files.write_pages(tmp_path / "a.tif", [(RGB, None, options)]))
    objective = slide.backend.objective
    assert slide.mpp == pytest.approx(0.243)
    assert (objective and objective.mpp_range) == expected_mpp_range


def test_refusals_state_the_cause_and_a_remedy(tmp_path):
    for name in ("lonely.mrxs", "partial.mrxs"):
        Image.fromarray(RGB).save(tmp_path / name, "JPEG")
    (tmp_path / "partial").mkdir()
    (tmp_path / "a.isyntax").write_bytes(b"<DataObject>")
    files.write_czi(tmp_path / "grey.czi", [(RGB[..., 0].copy(), 1, {})])
    data = files.write_czi(tmp_path / "cut.czi", [(RGB, 1, {})]).read_bytes()
    (tmp_path / "cut.czi").write_bytes(data[: len(data) // 2])
    files.write_dicom_level(tmp_path / "ct/a.dcm", [RGB], SOPClassUID=uid.CTImageStorage)
    files.write_dicom_level(
        tmp_path / "label/a.dcm", [RGB], ImageType=["ORIGINAL", "PRIMARY", "LABEL"]
    )
    data = files.write_dicom_level(tmp_path / "cut/a.dcm", [RGB, RGB]).read_bytes()
    (tmp_path / "cut/a.dcm").write_bytes(data[: len(data) // 2])
    for name, pattern in {
        "lonely.mrxs": "its directory 'lonely' is missing. Copy that",
        "partial.mrxs": "Slidedat.ini in its directory 'partial' is missing",
        "a.isyntax": "Philips iSyntax format.*Export it as OME-TIFF",
        "grey.czi": "greyscale.*fluorescence",
        "cut.czi": "truncated.*Copy it again",
        "ct": "not a whole-slide image",
        "label": "label or an overview.*Copy all files",
        "cut": "truncated.*Copy it again",
    }.items():
        with pytest.raises(InputError, match=pattern):
            open_slide(tmp_path / name)


def truncate_file(path):
    with path.open("rb+") as file:
        file.truncate(path.stat().st_size // 2)


def write_jpeg_tiff(path):
    return files.write_pages(path, [(RGB, 0.5, {"compression": "jpeg"})])


@pytest.mark.parametrize("write", [write_jpeg_tiff, partial(files.write_dicom_level, planes=[RGB])])
def test_failed_read_in_openslide_is_recognised_by_its_message(tmp_path, write):
    handle = openslide.OpenSlide(path := write(tmp_path / "a"))
    handle.read_region((0, 0), 0, (1, 1))
    truncate_file(path)
    with pytest.raises(openslide.OpenSlideError) as raised:
        handle.read_region((128, 64), 0, (64, 64))
    assert get_io_error_cause(raised.value).startswith("I/O error")


def test_corrupt_tile_in_openslide_is_not_an_io_error(tmp_path):
    corrupt_tile(path := write_jpeg_tiff(tmp_path / "a.tif"), 0)
    with pytest.raises(openslide.OpenSlideError) as raised:
        openslide.OpenSlide(path).read_region((0, 0), 0, (64, 64))
    assert get_io_error_cause(raised.value) is None


@pytest.mark.parametrize("damage", [truncate_file, lambda path: path.unlink()])
def test_file_lost_under_openslide_fails_the_read(tmp_path, damage):
    slide = Slide("a", OpenSlideBackend(path := write_jpeg_tiff(tmp_path / "a.tif")))
    damage(path)
    with pytest.raises(InputError, match=r"could not be read.*Check the disk"):
        slide.read(Grid(0, 0, 1, (128, 192)), [])


def test_io_error_while_sampling_the_bit_depth_is_not_skipped():
    class FailingArray(np.ndarray):
        def __getitem__(self, key):
            if key[1].start:
                raise OSError(errno.EIO, "Input/output error")
            return np.asarray(self)[key]

    slide = open_slide(np.ones((8, 2048, 3), np.uint16).view(FailingArray))
    with pytest.raises(InputError, match="Input/output error"):
        slide.read(Grid(0, 0, 1, (8, 8)))
