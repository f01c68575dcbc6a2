from qtpy.QtWidgets import QDockWidget
from support.gui import wait_until

from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.widgets.lifetime import get_viewer_context
from napari_srma.gui.window.docks import dock_panels
from napari_srma.gui.window.toolbar import ViewToolbar


def test_one_menu_entry_opens_all_panels_as_tabs(viewer, qtbot):
    viewer.window.add_plugin_dock_widget("napari-srma", "All panels")
    expected_names = {f"{name} (napari-srma)" for name in (*Tab, "Slides")}
    wait_until(qtbot, lambda: set(viewer.window.dock_widgets) == expected_names)
    panel = dock_panels(viewer)
    window, registry = panel.window(), get_viewer_context(viewer).registry
    assert len(window.tabifiedDockWidgets(panel.parent())) == len(Tab) - 1
    assert len(window.findChildren(ViewToolbar)) == 1
    assert window.findChild(QDockWidget, "layer list").isVisible()
    wait_until(qtbot, lambda: list(filter(registry.is_tab_visible, Tab)) == [Tab.SEGMENT])
