import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.annotated_slides import TOP_REGIONS, write_annotations, write_slide
from support.builders import corrupt_tile, make_texture, save_images

from napari_srma import InputError, Progress, Source
from napari_srma.core.classes import ClassSet
from napari_srma.datasets.tiles.cache import SMALL_REGION_FLAG, UNLABELLED
from napari_srma.datasets.tiles.labels import build_label_table, list_label_names
from napari_srma.datasets.tiles.pool import TilePool
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.datasets.tiles.sources import cache_tile_sets, list_labelled_data
from napari_srma.datasets.tiles.split import choose_held_out_slides

CLASSES = ClassSet.from_names(["TUM", "STR", "MUS"])


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "slides"


@pytest.fixture
def cache_tiles(directory, tmp_path):
    """Cells are 16 µm, so a label pixel is 4 px of a 2 µm/px slide, and a tile 384 px."""

    def cache(**options):
        data = list_labelled_data([Source(folder=directory, **options)])
        return cache_tile_sets(
            data, cell_um=16, patch_um=112, cache_directory=tmp_path / "cache", progress=Progress()
        )

    return cache


def get_allowed_codes(tile_set, x, y):
    _, values = tile_set.read_tile(0)
    allowed = build_label_table(tile_set, CLASSES)[values[y // 4, x // 4]]
    return "+".join(np.compress(allowed, CLASSES.codes))


def create_pool(sampler, count=40):
    rng = np.random.default_rng(0)
    errors = sampler.create_prior_errors()
    return TilePool(
        sampler, sampler.draw_regions(rng, count, errors), torch.device("cpu"), Progress()
    )


def test_smaller_region_wins_and_unannotated_tissue_is_unlabelled(directory, cache_tiles):
    regions = [
        ("MUS", (40, 40, 64, 64)),
        ("TUM+STR", (0, 0, 200, 200)),
        ("Ignore*", (0, 300, 99, 380)),
    ]
    write_slide(directory, "a", [*regions, ("Unclassified", (0, 0, 380, 290))])
    [tile_set] = cache_tiles()
    points = [(50, 50), (150, 150), (250, 250), (300, 350), (50, 350)]
    expected = ["MUS", "TUM+STR", "TUM+STR+MUS", "TUM+STR+MUS", ""]
    assert [get_allowed_codes(tile_set, x, y) for x, y in points] == expected
    assert list_label_names([tile_set]) == {"MUS", "TUM+STR"}
    values = tile_set.read_tile(0)[1]
    assert (values[12, 12] > SMALL_REGION_FLAG, values[40, 40] > SMALL_REGION_FLAG) == (True, False)


def test_free_of_removes_the_class_from_the_whole_slide(directory, cache_tiles):
    write_slide(directory, "Colitis 1", [("TUM+STR", (0, 0, 99, 99))])
    write_slide(directory, "colitis [2]", seed=1)
    first, second = cache_tiles(free_of={"tumour": ["colitis 1.tiff", "colitis [2]"]})
    assert [get_allowed_codes(first, 50, 50), get_allowed_codes(first, 200, 200)] == [
        "STR",
        "STR+MUS",
    ]
    assert get_allowed_codes(second, 50, 50) == "STR+MUS"


def test_contradictory_or_mistyped_declarations_are_refused(directory, cache_tiles):
    write_slide(directory, "a", TOP_REGIONS)
    with pytest.raises(InputError, match="declared free of TUM, but has a region named 'Tumor'"):
        TileSampler(cache_tiles(free_of={"TUM": ["a*"]}), CLASSES, uses_unlabelled=False)
    with pytest.raises(InputError, match="is named 'b'"):
        cache_tiles(free_of={"TUM": ["b"]})


def test_unknown_annotation_name_is_refused_until_matched(directory, cache_tiles):
    write_slide(directory, "a", [("Layer 1", (0, 0, 99, 99))])
    with pytest.raises(InputError, match=r"'Layer 1' on a\.tiff"):
        get_allowed_codes(cache_tiles()[0], 50, 50)
    assert get_allowed_codes(cache_tiles(matches={"layer 1": "muscle"})[0], 50, 50) == "MUS"


@pytest.mark.parametrize("mask_name", ["a.png", "a_mask.tif", "A.tiff.png"])
def test_mask_beside_a_slide_is_its_annotation(directory, cache_tiles, mask_name):
    write_slide(directory, "a")
    Image.fromarray((np.indices((120, 160))[1] < 64) * np.uint8(255)).save(directory / mask_name)
    [tile_set] = cache_tiles()
    assert [get_allowed_codes(tile_set, x, 50) for x in (250, 262)] == ["TUM", "STR+MUS"]


def test_two_annotation_files_for_one_slide_are_refused(directory, cache_tiles):
    write_slide(directory, "a", TOP_REGIONS)
    write_annotations(directory / "a.tiff.json", TOP_REGIONS)
    with pytest.raises(InputError, match="ambiguous"):
        cache_tiles()


def test_edited_annotations_replace_the_cached_labels(directory, cache_tiles):
    write_slide(directory, "a", TOP_REGIONS)
    assert get_allowed_codes(cache_tiles()[0], 50, 50) == "TUM"
    write_annotations(directory / "a.geojson", [("MUS", (0, 0, 99, 99))])
    assert get_allowed_codes(cache_tiles()[0], 50, 50) == "MUS"


def test_corrupt_tile_is_refused_instead_of_learnt_as_glass(directory, cache_tiles):
    corrupt_tile(write_slide(directory, "a", TOP_REGIONS), 0)
    with pytest.raises(InputError, match=r"a\.tiff cannot be decoded"):
        cache_tiles()[0].read_tile(0)


def test_mpp_of_patches_does_not_override_a_slide(directory, tmp_path):
    write_slide(directory, "a", TOP_REGIONS, mpp=2)
    write_slide(directory, "b", TOP_REGIONS, mpp=None)
    save_images(directory / "exports", [make_texture(64, 64)])
    source = Source(folder=directory, mpp=0.5)
    assert [slide.mpp for slide in list_labelled_data([source]).slides] == [0.5, 0.5]
    save_images(directory / "muscle", [make_texture(64, 64)])
    data = list_labelled_data([source])
    assert [slide.mpp for slide in data.slides] == [2, 0.5]
    assert [patch.label for patch in data.patch_sources[0][1]] == ["muscle"]


def test_masks_and_centres_limit_the_label_of_a_patch(directory, cache_tiles):
    save_images(directory / "images/TUM", [make_texture(384, 384)])
    save_images(directory / "masks/TUM", [np.indices((384, 384))[1] < 192])
    [tile_set] = cache_tiles(mpp=2, labelled_centre=0.5, outside_mask={"TUM": "not MUS"})
    assert tile_set.read_tile(0)[1][[2, 2], [2, -2]].tolist() == [UNLABELLED, UNLABELLED]
    assert [get_allowed_codes(tile_set, x, 192) for x in (150, 250)] == ["TUM", "TUM+STR"]


def test_sampling_balances_classes_and_slides(directory, cache_tiles):
    write_slide(directory, "large", [("TUM", (0, 0, 384, 384))])
    write_slide(directory, "small", [("TUM", (0, 0, 96, 96)), ("STR", (280, 0, 330, 50))], seed=1)
    sampler = TileSampler(cache_tiles(), CLASSES, uses_unlabelled=False)
    indices = sampler.draw_regions(np.random.default_rng(0), 600, sampler.create_prior_errors())
    _, counts = np.unique(sampler.regions[indices][["tile_set", "label_value"]], return_counts=True)
    # Sixteen times the area is drawn twice as often, and the one small STR region half the time.
    assert counts.tolist() == pytest.approx([200, 100, 300], abs=1)


def test_views_keep_pixels_and_labels_aligned(directory, cache_tiles):
    write_slide(directory, "a", [("TUM", (0, 0, 256, 480)), ("STR", (256, 0, 512, 480))])
    sampler = TileSampler(cache_tiles(density=(1, 1)), CLASSES, uses_unlabelled=False)
    pool, rng = create_pool(sampler), np.random.default_rng(0)
    pool.draw_centres(rng, sampler.create_prior_errors())
    margins = []
    for _ in range(30):
        views = pool.draw_views(rng, 1, 192)  # A single view is never a mosaic.
        brightness = torch.nn.functional.avg_pool2d(views.rgb.float().mean(dim=3), 8)[0]
        is_tumour, is_stroma, is_unlabelled = views.allowed[0]
        tumour, stroma = (
            brightness[is_tumour & ~is_unlabelled],
            brightness[is_stroma & ~is_unlabelled],
        )
        if min(len(tumour), len(stroma)) > 50:
            margins.append(stroma.quantile(0.1) - tumour.quantile(0.9))
    assert len(margins) >= 5
    assert np.median(margins) > 0


def test_views_are_cut_where_the_teacher_finds_an_absent_class(directory, cache_tiles):
    write_slide(directory, "a")
    sampler = TileSampler(cache_tiles(free_of={"TUM": ["a"]}), CLASSES, uses_unlabelled=False)
    pool, rng = create_pool(sampler), np.random.default_rng(0)

    def predict_tumour_in_a_corner(rgb):
        probabilities = torch.zeros(len(rgb), 3, 48, 48)
        probabilities[:, 0, 8:16, 8:16] = 1
        probabilities[:, 1] = 1 - probabilities[:, 0]
        return probabilities

    pool.apply_teacher(predict_tumour_in_a_corner)
    errors = pool.draw_centres(rng, sampler.create_prior_errors())
    assert errors[0] == pytest.approx(64 / 48**2)
    views = pool.draw_views(rng, 64, 64)
    assert views.targets[:, 0].mean() > 10 * 64 / 48**2


def test_split_keeps_copies_together_and_rare_classes_in_training(directory, cache_tiles):
    for seed in range(4):
        write_slide(directory, f"common{seed}", TOP_REGIONS, seed=seed)
        for suffix in (".tiff", ".geojson"):
            shutil.copy(directory / f"common{seed}{suffix}", directory / f"copy{seed}{suffix}")
    write_slide(directory, "rare", [("MUS", (0, 0, 99, 99))], seed=9)
    tile_sets = cache_tiles()
    for seed in range(8):
        held_out = sorted(choose_held_out_slides(tile_sets, CLASSES, 0.2, seed))
        assert held_out in ([0, 4], [1, 5], [2, 6], [3, 7])
