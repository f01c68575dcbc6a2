import math

import numpy as np
import pytest
import shapely
import torch
from support.builders import (
    TISSUE_RGB,
    corrupt_tile,
    make_background,
    make_texture,
    write_darkness_model,
    write_tiff,
)

from napari_srma import Cancelled, InputError, Progress, open_slide, segment
from napari_srma.core.classes import COLORECTAL_CLASSES, NOT_ANALYSED
from napari_srma.core.grid import Window
from napari_srma.inference.model_cache import clear_predictor_cache, load_predictor
from napari_srma.inference.pipeline import (
    create_map_grid,
    predict_slide,
    prefetch_pixels,
    prepare_slide,
)
from napari_srma.inference.predictors.base import SegmentationTask
from napari_srma.inference.predictors.dense import DensePredictor
from napari_srma.inference.tile_planning import plan_tiles
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.registry import find_model
from napari_srma.models.spec import DenseSpec, read_spec
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide

MPP = read_spec(find_model("colorectal")).mpp


@pytest.mark.parametrize("blocks", [(1, 1, 1), (2, 1, 2), (2, 2, 2)])
def test_receptive_field_is_within_margin(blocks):
    torch.manual_seed(0)
    network = DenseNetwork(
        DenseSpec(classes=COLORECTAL_CLASSES, mpp=2.0, patch_px=56, blocks=blocks)
    ).eval()
    rgb = (255 * torch.rand(1, 400, 400, 3)).requires_grad_()
    network(rgb)[..., 24:26, 24:26].sum().backward()
    receptive_field = Window.from_mask(rgb.grad[0].abs().sum(-1).numpy() > 0)
    assert (
        receptive_field.clip_to(Window(192, 192, 208, 208).expand_by(network.margin_px))
        == receptive_field
    )


def test_scores_are_independent_of_tile_size():
    rgb = make_texture(1001, 1203)
    single_tile, multi_tile = (
        segment(rgb, mpp=0.965 * MPP, tile_px=side, device="cpu") for side in (2048, 300)
    )
    assert np.abs(single_tile.scores.values.astype(int) - multi_tile.scores.values).max() <= 2
    assert np.mean(single_tile.labels.values == multi_tile.labels.values) > 0.999


def test_region_scores_match_whole_slide_scores():
    rgb = make_texture(900, 900)
    slide_result = segment(rgb, mpp=MPP)
    region_result = segment(rgb, mpp=MPP, region=shapely.box(200, 328, 440, 600))
    region_mask = region_result.labels.values != NOT_ANALYSED
    assert Window.from_mask(region_mask) == (41, 25, 75, 55)
    assert (
        np.abs(slide_result.scores.values.astype(int) - region_result.scores.values)[
            :, region_mask
        ].max()
        <= 2
    )
    assert sum(region_result.labels.area_mm2().values()) == pytest.approx(
        240 * 272 * (MPP / 1000) ** 2
    )


def test_plan_tiles_covers_mask_and_starts_at_priority_window():
    tissue_mask = np.zeros((900, 900), bool)
    tissue_mask[:300, :300] = tissue_mask[700:, 700:] = True
    priority_window = Window(800, 800, 840, 840)
    tiles = plan_tiles(tissue_mask, 160, 16, priority_window)
    coverage_counts = np.zeros(tissue_mask.shape)
    for tile in tiles:
        coverage_counts[tile.slices] += 1
    assert (coverage_counts == tissue_mask).all()
    assert tiles[0].clip_to(priority_window).size


def test_last_tiles_are_split_so_that_workers_finish_together():
    tiles = plan_tiles(np.ones((384, 3 * 384), bool), 384, 16, None, worker_count=2)
    loads = [0, 0]
    for tile in tiles:
        loads[np.argmin(loads)] += tile.size
    assert sum(loads) == 3 * 384**2
    assert max(loads) < 1.1 * min(loads)


def test_prefetched_pixels_are_not_read_again(monkeypatch):
    slide, spec = open_slide(make_texture(600, 600), MPP), read_spec(find_model("colorectal"))
    prepared = prepare_slide(slide, create_map_grid(slide, spec), None, Progress())
    prefetch_pixels(prepared, spec, 3072, should_stop=lambda: False)
    predictor = load_predictor("colorectal", spec, SegmentationTask(), "cpu")
    monkeypatch.delattr(Slide, "read")
    assert predict_slide(prepared, predictor, tile_px=3072, progress=Progress()).values.any()


@pytest.mark.parametrize("max_pixel_count", [600**2, 0])
def test_tiles_are_split_on_gpu_out_of_memory(monkeypatch, max_pixel_count):
    rgb, predict = make_texture(800, 800), DensePredictor.predict_and_describe
    expected = segment(rgb, mpp=MPP).scores.values

    def predict_with_memory_limit(self, pixels, *arguments):
        if pixels[..., 0].size > max_pixel_count:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return predict(self, pixels, *arguments)

    monkeypatch.setattr(DensePredictor, "predict_and_describe", predict_with_memory_limit)
    if max_pixel_count:
        assert np.abs(segment(rgb, mpp=MPP).scores.values.astype(int) - expected).max() <= 2
    else:
        with pytest.raises(InputError, match="too little free memory"):
            segment(rgb, mpp=MPP)


def test_half_precision_matches_single_precision(monkeypatch, request):
    rgb = make_texture(128, 128)
    options = {"mpp": MPP, "device": "cpu", "precision": "float"}
    expected = segment(rgb, **options).scores.values
    monkeypatch.setattr("napari_srma.inference.precision.get_float_precision", lambda _: "float16")
    clear_predictor_cache()
    request.addfinalizer(clear_predictor_cache)
    result = segment(rgb, **options)
    assert result.record.precision == "float16"
    assert np.abs(result.scores.values.astype(int) - expected).max() <= 4


def test_gpu_shape_padding_does_not_change_scores(monkeypatch):
    rgb, options = make_texture(420, 610), {"mpp": MPP, "tile_px": 200, "device": "cpu"}
    expected = segment(rgb, **options).scores.values
    monkeypatch.setattr("napari_srma.inference.engine.TiledEngine._is_on_cpu", False)
    assert np.abs(segment(rgb, **options).scores.values.astype(int) - expected).max() <= 1


def test_corrupt_tile_is_excluded_from_analysis(tmp_path, dark_model):
    path = write_tiff(tmp_path / "a.tif", make_texture(1024, 1024))
    corrupt_tile(path, 6)
    result = segment(path, model=dark_model, tile_px=200)
    unanalysed_mask = result.labels.values == NOT_ANALYSED
    assert (Window.from_mask(unanalysed_mask), unanalysed_mask.sum()) == ((16, 32, 32, 48), 256)
    assert result.record.unreadable_tiles == ((512, 256, 768, 512),)
    assert "1 corrupt tile" in result.record.unreadable_tiles_warning


def test_cancellation_writes_no_files(marker_slide_path, tmp_path):
    progress = Progress(lambda state: state.stage == "Segmenting" and state.cancel())
    with pytest.raises(Cancelled):
        segment(marker_slide_path, tmp_path / "out" / "marker", progress=progress)
    assert not list((tmp_path / "out").iterdir())


def test_glass_is_labelled_without_a_background_class(marker_slide_path, tmp_path):
    model = write_darkness_model(tmp_path / "m.safetensors", ("nerve", "STR"))
    areas = segment(marker_slide_path, model=model).labels.area_mm2()
    assert list(areas) == ["nerve", "STR", "BACK"]
    assert areas["nerve"] == pytest.approx(0.1792, rel=0.05)


def test_large_slide_is_read_only_in_tissue_regions(dark_model):
    class SparseLevel:
        """200,000 × 100,000 px, with tissue in two opposite corners."""

        def __init__(self, step):
            self.step, self.shape, self.pixels_read = step, (100_000 // step, 200_000 // step, 3), 0

        def __getitem__(self, key):
            rows, columns = (
                np.arange(length)[axis_slice] * self.step
                for length, axis_slice in zip(self.shape, key[:2], strict=False)
            )
            rgb = make_background(len(rows), len(columns))
            rgb[np.ix_(rows < 4000, columns < 4000)] = rgb[
                np.ix_(rows >= 96_000, columns >= 196_000)
            ] = TISSUE_RGB
            self.pixels_read += len(rows) * len(columns)
            return rgb

    pyramid = [SparseLevel(step) for step in (1, 8, 32)]
    slide = Slide("huge", ArrayBackend("huge", pyramid), Resolution(0.25))
    result = segment(slide, model=dark_model)
    assert result.labels.area_mm2()["TUM"] == pytest.approx(2, rel=0.04)
    assert pyramid[0].pixels_read == 0
    assert pyramid[1].pixels_read < 0.02 * math.prod(pyramid[1].shape[:2])


def test_image_smaller_than_a_tile_is_segmented(dark_model):
    result = segment(open_slide(make_texture(9, 30), 1), model=dark_model)
    assert result.labels.values.tolist() == [[1, 1]]
