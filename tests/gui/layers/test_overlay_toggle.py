import pytest
from napari.layers import Points
from support.session import add_result, open_blank_slide

from napari_srma.gui.layers.registry import Tab


def get_visible_layers(context):
    return [layer for layer in context.viewer.layers if layer.visible]


@pytest.fixture
def visible_layers(context):
    """A slide, the second of two maps, and one of two layers of the user's."""
    entry = open_blank_slide(context.session)
    add_result(context.session, entry)
    add_result(context.session, entry)
    for is_visible in (True, False):
        context.viewer.add_points(visible=is_visible, units="µm")
    return get_visible_layers(context)


def test_toggle_leaves_only_the_slide_and_restores_each_layer(context, visible_layers):
    context.overlay_toggle.set_visible(False)
    assert get_visible_layers(context) == [context.slide_layers.active_layer]
    context.overlay_toggle.set_visible(True)
    assert get_visible_layers(context) == visible_layers


def test_switching_on_one_layer_shows_all_overlays(context, visible_layers):
    context.overlay_toggle.set_visible(False)
    visible_layers[-1].visible = True
    assert context.overlay_toggle.is_visible
    assert get_visible_layers(context) == visible_layers


def test_returning_tab_shows_all_overlays(context, visible_layers):
    layer = context.registry.add_overlay(Points(units="µm"), tab=Tab.MEASURE)
    context.overlay_toggle.set_visible(False)
    context.registry.set_tab_visible(Tab.MEASURE, False)
    context.registry.set_tab_visible(Tab.MEASURE, True)
    assert get_visible_layers(context) == [*visible_layers, layer]
