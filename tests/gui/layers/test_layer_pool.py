"""Going to the next slide of a study, which reuses the layers, without a window."""

import numpy as np
import pytest
from support.builders import TISSUE_RGB, make_background, write_tiff

from napari_srma import cohort, open_slide
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.study.study import Study


@pytest.fixture
def study(tmp_path, dark_model):
    """Two slides that differ in size and resolution."""
    (tmp_path / "slides").mkdir()
    for name, shape, mpp in (("a.tiff", (384, 1100), 0.5), ("b.tiff", (1200, 400), 0.6)):
        rgb = make_background(*shape)
        rgb[64:350, 64:350] = TISSUE_RGB
        write_tiff(tmp_path / "slides" / name, rgb, mpp)
    cohort(tmp_path / "slides", tmp_path / "study", model=dark_model)
    return Study(tmp_path / "study")


@pytest.fixture
def open_neighbour(context, scheduler, study):
    def open_and_wait(offset):
        context.review.open_neighbour(offset)
        scheduler.run_until_idle()
        wait_for_writes()
        return list(context.viewer.layers)

    context.slide_list.open_study(study.directory)
    scheduler.run_until_idle()
    return open_and_wait


def describe_view(viewer):
    names = "name", "visible", "opacity", "units", "mode", "editable", "level_shapes", "blending"
    layers = [
        [*(getattr(layer, name) for name in names), layer.extent.world, np.asarray(layer.data[-1])]
        for layer in viewer.layers
    ]
    camera = viewer.scene.camera
    return layers, viewer.layers.selection.active.name, camera.center, camera.zoom


def test_reused_layers_equal_new_ones(context, open_neighbour):
    layers = open_neighbour(1)
    expected = describe_view(context.viewer)
    assert open_neighbour(1) == layers
    slide_layer, _, map_layer = layers
    slide_layer.rotate = 30
    slide_layer.opacity, slide_layer.blending, map_layer.mode = 0.3, "additive", "paint"
    map_layer.affine = np.diag([2, 2, 1])
    context.viewer.layers.selection.active = slide_layer
    context.overlay_toggle.set_visible(False)
    assert open_neighbour(-1) == layers
    np.testing.assert_equal(describe_view(context.viewer), expected)
    assert context.overlay_toggle.is_visible


def test_strokes_stay_with_their_slide(context, study, open_neighbour):
    map_layer = open_neighbour(1)[-1]
    first_id, second_id = context.review.order
    first_result, predicted = context.session.active_result, map_layer.data.copy()
    map_layer.brush_size = 3
    for label in 2, 0:
        map_layer.paint((4, 4), label)
    map_layer.undo()
    context.session.recorder.flush_edits()
    with map_layer.block_history():  # The mouse button is still down.
        map_layer.paint((8, 8), 2)
        expected = map_layer.data.copy()
        assert open_neighbour(1)[-1] is map_layer
    second_values = map_layer.data.copy()
    for action in map_layer.redo, map_layer.undo, map_layer.undo:
        action()
        assert np.array_equal(map_layer.data, second_values)
    assert not study.load_corrections(second_id)

    map_layer.paint((12, 6), 2)
    open_neighbour(-1)
    assert (predicted[4, 4], predicted[8, 8], expected[4, 4], expected[8, 8]) == (1, 1, 2, 2)
    assert np.array_equal(first_result.uncalibrated.labels.values, expected)
    assert np.array_equal(study.load_map(first_id).labels.values, expected)
    assert np.array_equal(map_layer.data, expected)
    assert study.load_map(second_id).labels.values[12, 6] == 2


def test_unfinished_polygon_and_own_drawing_do_not_reach_the_next_slide(context, open_neighbour):
    map_layer = open_neighbour(1)[-1]
    map_layer.mode = "polygon"
    points = context.viewer.add_points([(9, 9)], units="µm")
    layers = open_neighbour(1)
    assert map_layer not in layers
    assert layers[:2] == [points, context.slide_layers.active_layer]
    assert len(layers) == 4


def test_slide_without_resolution_inherits_no_scale(context, open_neighbour):
    slide_layer, session = open_neighbour(1)[0], context.session
    with context.registry.pool.recycle_layers():
        session.unload_slide(session.active_slide)
        session.open_slide(open_slide(make_background(1100, 300)))
    assert list(context.viewer.layers) == [slide_layer]
    assert (slide_layer.scale.tolist(), str(slide_layer.units[0])) == ([1, 1], "pixel")
    assert context.viewer.canvas.overlays.scale_bar.visible
