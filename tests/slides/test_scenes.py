import json

import numpy as np
import pytest
import tifffile
from support import vendor_files as files
from support.builders import TISSUE_RGB, make_background
from support.study import read_table_rows
from support.vendor_files import blur_image, compute_read_error, downsample_image, make_tissue

from napari_srma import InputError, Study, open_slide
from napari_srma.slides.fingerprint import compute_file_fingerprint
from napari_srma.slides.reader import list_scenes

FIRST, SECOND = make_tissue(256, 320, 1), make_tissue(300, 400, 2)
SAME_SIZE, HALF_SIZE = make_tissue(256, 320, 3), make_tissue(128, 160, 4)
OVERVIEW, LABEL = make_tissue(500, 700, 5), make_tissue(90, 70, 6)
REDUCED = {"subfiletype": 1}
STACK = np.array([blur_image(FIRST, sigma) for sigma in (3, 2, 1.2, 0, 1.2)])


def assert_scenes_equal(path, expected_images):
    scene_paths = list_scenes(path)
    assert len(scene_paths) == len(expected_images)
    for scene_path, expected in zip(scene_paths, expected_images, strict=True):
        with open_slide(scene_path) as slide:
            assert slide.mpp == pytest.approx(0.5)
            assert compute_read_error(slide, expected) == 0
            assert compute_read_error(slide, expected, step=2) < 2


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ([(FIRST, 0.5, {}), (SECOND, 0.5, {})], [FIRST, SECOND]),
        ([(FIRST, 0.5, {}), (SAME_SIZE, 0.5, {})], [FIRST, SAME_SIZE]),
        ([(FIRST, 0.5, {}), (HALF_SIZE, 0.5, {})], [FIRST, HALF_SIZE]),
        ([(FIRST, 0.5, {}), (downsample_image(FIRST, 2), 0.5, {})], [FIRST]),
        ([(OVERVIEW, 8, {}), (FIRST, 0.5, {}), (LABEL, None, {})], [FIRST]),
        ([(OVERVIEW, 16, {}), (FIRST, 0.5, {})], [FIRST]),
        ([(OVERVIEW, None, {"tile": None}), (FIRST, 0.5, {})], [FIRST]),
        ([(OVERVIEW, 0.5, {"description": "macro"}), (FIRST, 0.5, {})], [FIRST]),
        ([(FIRST, 0.5, {}), (SECOND[..., 0], 0.5, {})], [FIRST]),
        (
            [
                (FIRST, 0.5, {}),
                (SAME_SIZE, 0.5, {}),
                (downsample_image(SAME_SIZE, 2), 1, REDUCED),
                (downsample_image(FIRST, 2), 1, REDUCED),
            ],
            [FIRST, SAME_SIZE],
        ),
        ([(plane, 0.5, {}) for plane in STACK], [FIRST]),
    ],
    ids=[
        "sizes differ",
        "same size",
        "half size",
        "unflagged level",
        "larger overview",
        "very coarse overview",
        "untiled overview",
        "named overview",
        "mask",
        "two pyramids",
        "focal planes",
    ],
)
def test_tiff_pages_are_grouped_into_scenes(tmp_path, pages, expected):
    assert_scenes_equal(files.write_pages(tmp_path / "a.tif", pages), expected)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([(FIRST, 0.5, {}), (SECOND, 0.5, {})], [FIRST, SECOND]),
        ([(OVERVIEW, 4, {}), (FIRST, 0.5, {})], [FIRST]),
        ([(OVERVIEW, None, {"Name": "macro image"}), (FIRST, 0.5, {})], [FIRST]),
        ([(FIRST, 0.5, {"Name": "label_study #1"}), (LABEL, None, {"Name": "label"})], [FIRST]),
        ([(FIRST, 0.5, {}), (downsample_image(FIRST, 2), 1, {})], [FIRST]),
        ([(np.array([FIRST, SAME_SIZE]), 0.5, {"axes": "TYXS"})], [FIRST, SAME_SIZE]),
        ([(STACK, 0.5, {"axes": "ZYXS"}), (SECOND, 0.5, {})], [FIRST, SECOND]),
    ],
    ids=["two", "overview", "macro", "file name", "flattened levels", "time", "focal planes"],
)
def test_ome_images_are_grouped_into_scenes(tmp_path, images, expected):
    assert_scenes_equal(files.write_ome_tiff(tmp_path / "a.ome.tif", images), expected)


def test_zarr_series_are_scenes(tmp_path):
    images = [(OVERVIEW[None], None, "macro image"), (STACK, 0.5, ""), (SECOND[None], 0.5, "")]
    assert_scenes_equal(files.write_ome_zarr(tmp_path / "a.zarr", images), [FIRST, SECOND])


def test_czi_scenes_have_their_own_origin_and_focus(tmp_path):
    subblocks = [(plane, 1, {"X": -900, "Y": 70, "Z": z}) for z, plane in enumerate(STACK)]
    path = files.write_czi(tmp_path / "a.czi", [*subblocks, (SECOND, 1, {"X": 5000, "S": 1})])
    assert_scenes_equal(path, [FIRST, SECOND])
    # Version 0.4.0 gave the file's fingerprint to both scenes on one canvas.
    fingerprints = {open_slide(scene).fingerprint for scene in list_scenes(path)}
    assert len(fingerprints - {compute_file_fingerprint(path)}) == 2


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (STACK.transpose(3, 0, 1, 2), {"photometric": "minisblack", "axes": "CZYX", "ome": True}),
        (STACK.transpose(0, 3, 1, 2), {"planarconfig": "separate", "axes": "ZSYX", "ome": True}),
        (STACK, {"axes": "ZYXS", "imagej": True}),
        (STACK, {"axes": "ZYXS", "volumetric": True, "tile": (1, 64, 64)}),
    ],
)
def test_sharpest_focal_plane_is_read(tmp_path, pixels, options):
    options = {"photometric": "rgb"} | options
    tifffile.imwrite(tmp_path / "a.tif", pixels, metadata={"axes": options.pop("axes")}, **options)
    assert compute_read_error(open_slide(tmp_path / "a.tif"), FIRST) == 0


def test_noise_does_not_pass_for_focus(tmp_path):
    noise = np.random.default_rng(0).normal(0, 8, FIRST.shape)
    noisy = (blur_image(FIRST, 3) + noise).clip(0, 255).astype(np.uint8)
    images = [(np.array([noisy, FIRST]), 0.5, {"axes": "ZYXS"})]
    assert_scenes_equal(files.write_ome_tiff(tmp_path / "a.ome.tif", images), [FIRST])


def test_overview_of_a_fluorescence_scan_is_not_opened(tmp_path):
    path = files.write_pages(tmp_path / "a.tif", [(OVERVIEW, 8, {}), (FIRST[..., 0], 0.5, {})])
    with pytest.raises(InputError, match="fluorescence"):
        open_slide(path)


def test_scene_must_be_chosen_and_the_largest_keeps_the_file_fingerprint(tmp_path):
    path = files.write_pages(tmp_path / "a.tif", [(FIRST, 0.5, {}), (SECOND, 0.5, {})])
    with pytest.raises(InputError, match=r"2 scenes.*a\.tif#scene-1 to a\.tif#scene-2"):
        open_slide(path)
    with pytest.raises(InputError, match="no scene 3"):
        open_slide(f"{path}#scene-3")
    first, second = (open_slide(scene).fingerprint for scene in list_scenes(path))
    assert first != second == compute_file_fingerprint(path)


def test_scene_without_a_resolution_is_not_dropped(tmp_path):
    path = files.write_pages(tmp_path / "a.tif", [(SECOND, 0.5, {}), (FIRST, None, {})])
    assert [open_slide(scene).resolution.mpp for scene in list_scenes(path)] == [0.5, None]


def write_two_scenes(path, tissue_widths):
    path.parent.mkdir(exist_ok=True)
    images = [(make_background(384, 512), 1, {}) for _ in tissue_widths]
    for (rgb, *_), width in zip(images, tissue_widths, strict=True):
        rgb[64:320, 64 : 64 + width] = TISSUE_RGB
    return files.write_ome_tiff(path, images)


def test_one_scene_of_a_file_with_the_longest_name_is_segmented(tmp_path, run_cli, dark_model):
    path = write_two_scenes(tmp_path / f"{'a' * 251}.tif", (128, 256))
    options = "--out", tmp_path / "out", "--model", dark_model
    assert run_cli("segment", f"{path}#scene-2", *options).status == 0
    assert [path.parent.name for path in tmp_path.glob("out/*/*/summary.json")] == ["scene-2"]
    assert run_cli("segment", path, *options).status == 0
    assert len(read_table_rows(tmp_path / "out")) == 2


def test_each_scene_has_a_directory_and_a_row(tmp_path, run_cli, dark_model):
    path, output_directory = write_two_scenes(tmp_path / "p1/a.tif", (128, 256)), tmp_path / "out"
    options = "--out", output_directory, "--model", dark_model
    assert run_cli("segment", path, *options).status == 0
    for name, width in {"a/scene-1": 128, "a/scene-2": 256}.items():
        summary = json.loads((output_directory / name / "summary.json").read_text())
        assert summary["area_mm2"]["TUM"] == pytest.approx(width * 256e-6, rel=0.1)
    assert len(json.loads(run_cli("info", path, "--json").out)["scenes"]) == 2

    # The file moves, and another of the same name joins the study.
    path.parent.rename(tmp_path / "moved")
    other_path = write_two_scenes(tmp_path / "p2/a.tif", (192, 320))
    assert run_cli("segment", tmp_path / "moved", other_path, *options).status == 0
    rows = read_table_rows(output_directory)
    assert [row["status"] for row in rows.values()] == ["done"] * 4
    assert len({name.split("/")[0] for name in rows}) == 2
    assert not Study(output_directory).list_missing_slides()
    assert Study.find_for_result(output_directory / "a/scene-2").directory == output_directory

    (output_directory / ".study/index.sqlite").unlink()
    directories = {row.directory for row in Study(output_directory).list_rows()}
    assert directories == {output_directory / name for name in rows}
