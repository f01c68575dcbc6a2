"""Docking all panels, the slide list and the toolbar."""

from functools import partial

from napari import Viewer
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QTabWidget, QWidget

from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.panels.segment.panel import SegmentPanel
from napari_srma.gui.widgets.lifetime import get_viewer_context
from napari_srma.gui.widgets.panel import PANEL_WIDTH_PX, PLUGIN_NAME, open_slide_list
from napari_srma.gui.window.toolbar import ViewToolbar


def dock_panels(viewer: Viewer) -> SegmentPanel:
    """Dock whatever is missing, and return the Segment panel, which becomes the current tab."""
    docks = {}
    for tab in Tab:
        docks[tab], _ = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, tab.value)
        docks[tab].setWindowTitle(tab.value)
        docks[tab].show()
    segment_dock = docks[Tab.SEGMENT]
    window, segment_panel = segment_dock.parent(), segment_dock.widget()
    # Along the bottom edge, the tab titles would each be elided to a letter or two.
    window.setTabPosition(Qt.DockWidgetArea.RightDockWidgetArea, QTabWidget.TabPosition.East)
    open_slide_list(viewer)
    if window.findChild(ViewToolbar) is None:
        ViewToolbar(segment_panel.context, window)
    QApplication.processEvents()  # Qt can raise a tab only after it has laid out the tabs.
    segment_dock.raise_()
    window.resizeDocks([segment_dock], [PANEL_WIDTH_PX], Qt.Orientation.Horizontal)
    return segment_panel


class AllPanelsEntry(QWidget):
    """Replaces itself with all panels, since napari's Plugins menu lists only widgets."""

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        context = get_viewer_context(napari_viewer)
        context.session.scheduler.post_callback(partial(self._replace_dock, context.viewer))

    def _replace_dock(self, viewer: Viewer) -> None:
        viewer.window.remove_dock_widget(self)
        dock_panels(viewer)
