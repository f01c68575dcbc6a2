"""The session and napari's layer list, on a `ViewerModel` without a window."""

from copy import deepcopy

import numpy as np
from napari.layers import Layer
from support.session import add_result, open_blank_slide

from napari_srma.gui.layers.visibility import HideReason
from napari_srma.slides.resolution import Resolution


def get_visible_layers(context):
    """Return the visible layers, after checking that exactly the map's outlines are among them."""
    layers = [layer for layer in context.viewer.layers if layer.visible]
    layers.remove(context.result_layers.active_map_view.outline_layer)
    return layers


def test_viewer_shows_exactly_the_active_result(context):
    session = context.session
    entry = open_blank_slide(session)
    results = [add_result(session, entry), add_result(session, entry)]
    slide_layer = context.slide_layers.active_layer
    map_layers = [context.result_layers.get_map_layer(result) for result in results]
    assert get_visible_layers(context) == [slide_layer, map_layers[1]]
    session.activate_result(results[0])
    assert get_visible_layers(context) == [slide_layer, map_layers[0]]

    open_blank_slide(session, shade=200)
    map_layers[1].visible = True
    assert session.active_result is results[1]
    assert get_visible_layers(context) == [slide_layer, map_layers[1]]
    context.viewer.layers.remove(map_layers[1])
    assert session.results == [session.active_result] == results[:1]
    assert get_visible_layers(context) == [slide_layer, map_layers[0]]


def test_duplicated_map_is_an_independent_result(context):
    session = context.session
    original = add_result(session, open_blank_slide(session))
    data, options, layer_type = context.result_layers.active_map_layer.as_layer_data_tuple()
    duplicate = Layer.create(data.copy(), deepcopy(options), layer_type)
    context.viewer.add_layer(duplicate)
    duplicate.fill((0, 0), 3)
    assert [result.segmentation.labels.values[0, 0] for result in session.results] == [1, 3]
    assert session.results[0] is original


def test_paint_and_undo_are_edits_but_a_redraw_is_not(context, scheduler):
    add_result(context.session)
    layer, edits = context.result_layers.active_map_layer, []
    context.session.result_edited.connect(edits.append)
    for action, is_edit in (
        (lambda: layer.paint((2, 2), 3), True),
        (layer.refresh, False),
        (layer.undo, True),
    ):
        edits.clear()
        action()
        scheduler.run_until_idle()
        assert bool(edits) == is_edit


def test_session_follows_the_scale_of_an_external_layer(context):
    layer = context.viewer.add_image(np.zeros((64, 64, 3), np.uint8), rgb=True, units="µm")
    layer.scale = 2, 2
    assert context.session.slide.mpp == 2
    context.session.set_resolution(context.session.active_slide, Resolution.from_override(0.5))
    assert layer.scale.tolist() == [0.5, 0.5]


def test_layer_stays_hidden_until_its_last_reason_is_removed(context):
    layer, visibility = context.viewer.add_points(), context.registry.visibility
    for reason in HideReason:
        visibility.set_hidden(layer, reason, True)
    for reason in HideReason:
        assert not layer.visible
        visibility.set_hidden(layer, reason, False)
    assert layer.visible
