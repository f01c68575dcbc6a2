"""A map's outline layer and stroke filter, on a `ViewerModel` without a window."""

from dataclasses import replace

import numpy as np
import pytest
from napari.components import ViewerModel
from support.builders import make_segmentation
from support.session import open_blank_slide

from napari_srma.core.grid import Window
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.maps.early_slicing import slice_for_view
from napari_srma.gui.layers.maps.stroke_filter import PUT_BACK_LABEL
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.io.exports.map_rendering import render_map

PREDICTED_ROW = [1] * 6 + [2] * 6 + [10] * 4 + [0] * 4
"""Tumour, stroma, glass, an artefact over muscle, and two cells outside the region."""


@pytest.fixture
def context(scheduler, corrections_directory):
    context = ViewerContext(ViewerModel(), scheduler)
    segmentation = make_segmentation(np.tile(PREDICTED_ROW, (10, 1)))
    artefacts = np.zeros_like(segmentation.predicted)
    artefacts[:, 16:18] = 1
    segmentation.scores.values[6, :, 16:18] = 255
    entry = open_blank_slide(context.session)
    context.session.add_result(ResultEntry(replace(segmentation, artefacts=artefacts)), entry)
    yield context
    context.session.close()
    wait_for_writes()


@pytest.fixture
def view(context):
    return context.result_layers.active_map_view


def paint_everything(layer, label, mode="paint"):
    layer.mode, layer.brush_size = mode, 51
    layer.paint((5, 10), label)


def test_brush_skips_glass_and_unanalysed_cells_also_on_redo(view):
    expected_row = [4] * 12 + [10] * 4 + [4, 4, 0, 0]
    paint_everything(view.layer, 4)
    assert view.layer.data[5].tolist() == expected_row
    view.layer.mode = "pan_zoom"
    view.layer.undo()
    assert view.layer.data[5].tolist() == PREDICTED_ROW
    view.layer.redo()
    assert view.layer.data[5].tolist() == expected_row

    view.stroke_filter.protects_glass = False
    paint_everything(view.layer, 3)
    view.layer.undo()
    view.layer.redo()
    assert view.layer.data[5].tolist() == [3] * 18 + [0, 0]


def test_put_back_restores_the_models_class_as_a_correction_of_artefacts_only(context, view):
    paint_everything(view.layer, 4)
    paint_everything(view.layer, PUT_BACK_LABEL)
    view.layer.undo()
    view.layer.redo()
    assert view.layer.data[5].tolist() == [*PREDICTED_ROW[:16], 7, 7, 0, 0]
    corrections = context.session.active_result.create_snapshot().get_corrections()
    assert corrections.values[5].tolist() == [0] * 16 + [7, 7, 0, 0]


def test_cached_outlines_equal_a_fresh_render_after_pans_strokes_and_styles(context, view):
    level = next(level for level in view.outline_layer.data if level.shape[0] <= 160)
    result_layers = context.result_layers
    view.layer.brush_size = 3
    actions = (
        lambda: None,
        lambda: view.layer.paint((4, 5), 8),
        view.layer.undo,
        lambda: result_layers.set_style(replace(result_layers.style, opacity=0.9)),
        lambda: None,
    )
    for index, action in enumerate(actions):
        action()
        window = Window(0, 0, 120, 260).shift_by(7 * index, 11 * index)
        expected = render_map(
            context.session.active_result.segmentation,
            level.grid.crop_to_window(window),
            result_layers.style,
        )
        assert expected.any()
        assert (level[window.slices] != expected).mean() < 0.001


def test_every_level_covers_the_map(view):
    rows, columns = view.outline_layer.data[0].shape[:2]
    corners = [
        view.outline_layer.data_to_world(np.subtract(point, 0.5))
        for point in ((0, 0), (rows, columns))
    ]
    expected = [view.layer.data_to_world(point) for point in ((-0.5, -0.5), (9.5, 19.5))]
    assert np.allclose(corners, expected)
    for level in view.outline_layer.data:
        assert level.grid.box == pytest.approx((0, 0, 640, 320), abs=level.grid.step / 2 + 1e-6)


@pytest.mark.parametrize("zoom", [1, 4, 25])
def test_view_is_loaded_at_screen_resolution(context, view, zoom):
    context.viewer.scene.camera.update({"center": (80, 96), "zoom": zoom})
    layer = view.outline_layer
    slice_for_view(context.viewer, layer)
    pixel_um = layer.scale[0] * layer.downsample_factors[layer.data_level][0]
    assert 0.88 < pixel_um * zoom <= 1.01


def test_outlines_follow_the_map_and_can_be_deleted(context, view, scheduler):
    layers, outline_layer = context.viewer.layers, view.outline_layer
    assert [layer.name for layer in layers[1:]] == ["Outlines: test", "test map: slide.tiff"]
    assert (layers.selection.active, view.layer.opacity) == (view.layer, 0)
    for is_visible in False, True:
        view.layer.visible = is_visible
        assert outline_layer.visible == is_visible
    layers.remove(outline_layer)
    assert view.layer.opacity == 0.5

    context.session.active_result_changed.emit()
    assert view.outline_layer in layers
    layers.remove(view.layer)
    scheduler.run_until_idle()
    assert len(layers) == 1
