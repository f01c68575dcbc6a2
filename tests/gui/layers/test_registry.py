from napari.layers import Points
from support.session import open_blank_slide

from napari_srma.gui.layers.registry import Tab
from napari_srma.slides.resolution import Resolution


def test_overlays_leave_and_return_with_their_tab(context):
    registry, layers = context.registry, context.viewer.layers
    permanent = registry.add_overlay(Points())
    first = registry.add_overlay(Points(), tab=Tab.MEASURE)
    registry.set_tab_visible(Tab.MEASURE, False)
    second, removed = (registry.add_overlay(Points(), tab=Tab.MEASURE) for _ in range(2))
    registry.remove_layer(removed)
    assert list(layers) == [permanent]
    assert list(map(registry.is_in_viewer, (first, second, removed))) == [True, True, False]
    layers.selection.active = permanent
    registry.set_tab_visible(Tab.MEASURE, True)
    assert (list(layers), layers.selection.active) == ([permanent, first, second], permanent)


def test_detached_overlay_follows_the_resolution(context):
    entry = open_blank_slide(context.session)
    slide_layer = context.slide_layers.active_layer
    context.registry.set_tab_visible(Tab.EXPLORE, False)
    layer = Points(scale=slide_layer.scale, units=slide_layer.units)
    context.registry.add_overlay(layer, tab=Tab.EXPLORE)
    context.session.set_resolution(entry, Resolution.from_override(0.125))
    assert layer.scale.tolist() == [0.125, 0.125]
