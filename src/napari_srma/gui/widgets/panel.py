"""The base class of the dock widgets."""

from collections.abc import Callable
from typing import Any

from napari import Viewer
from qtpy.compat import isalive
from qtpy.QtCore import QEvent, QObject, Qt, Signal
from qtpy.QtGui import QShortcut
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QDockWidget, QFrame, QScrollArea, QSizePolicy, QWidget
from superqt.utils import qdebounced

from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.study_link import StudyLink
from napari_srma.gui.widgets.controls import StatusLabel
from napari_srma.gui.widgets.keys import bind_key
from napari_srma.gui.widgets.layout import set_column_layout
from napari_srma.gui.widgets.lifetime import close_with_widget, get_viewer_context, subscribe

PLUGIN_NAME = "napari-srma"
_SLIDE_LIST_NAME = "Slides"
PANEL_WIDTH_PX = 364
_LAYOUT_DELAY_MS = 50


def open_panel(viewer: Viewer, name: str) -> Any:
    """Dock the panel `name` if necessary, make it the current tab, and return it."""
    dock, panel = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name)
    dock.show()
    dock.raise_()
    return panel


class _SlideListResizer(QObject):
    """Leaves the height to the slide until a study is open."""

    def __init__(self, dock: QDockWidget, link: StudyLink) -> None:
        super().__init__(dock)
        self._link = link
        subscribe(self._resize_dock, link.study_changed)
        self._resize_dock()

    def _resize_dock(self) -> None:
        dock = self.parent()
        height = dock.widget().sizeHint().height() if self._link.named_study else 1
        dock.parent().resizeDocks([dock], [height], Qt.Orientation.Vertical)


def open_slide_list(viewer: Viewer) -> Any:
    """Dock the Slides panel under the canvas if necessary, show it, and return it."""
    is_docked = any(name.startswith(f"{_SLIDE_LIST_NAME} (") for name in viewer.window.dock_widgets)
    dock, panel = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, _SLIDE_LIST_NAME)
    if not is_docked:
        dock.setWindowTitle(_SLIDE_LIST_NAME)
        window = dock.parent()
        window.setCorner(Qt.Corner.BottomLeftCorner, Qt.DockWidgetArea.LeftDockWidgetArea)
        window.setCorner(Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea)
        window.addDockWidget(Qt.DockWidgetArea.BottomDockWidgetArea, dock)
        _SlideListResizer(dock, panel.context.session.study_link)
    dock.show()
    return panel


def create_research_notice() -> StatusLabel:
    return StatusLabel("For research use only.")


class Panel(QScrollArea):
    """A scrollable dock widget on the viewer's shared session."""

    tab_visibility_changed = Signal(bool)

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.context = get_viewer_context(viewer)
        self.session = self.context.session
        self.session.models.reload_models()
        self._tab: Tab | None = None
        self._canvases: list[QOpenGLWidget] = []
        self._schedule_scroll = qdebounced(self._scroll_down, _LAYOUT_DELAY_MS, parent=self)
        self.context.viewer.layers.events.removing.connect(self._make_canvas_current)

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ParentChange and isinstance(self.parent(), QDockWidget):
            self._tab = Tab(self.parent().name.partition(" (")[0])
            self.parent().visibilityChanged.connect(self._on_dock_visibility_changed)
        elif event.type() == QEvent.Type.ParentChange and self._tab:  # The dock was closed.
            self.context.registry.remove_tab_layers(self._tab)
        return super().event(event)

    def bind_tab_key(self, key: str, callback: Callable[[], object]) -> QShortcut:
        """Call `callback` on `key` while this panel is the current tab."""
        shortcut = bind_key(self, key, callback)
        self.tab_visibility_changed.connect(shortcut.setEnabled)
        return shortcut

    def own_controller[ControllerT: Controller](self, controller: ControllerT) -> ControllerT:
        """Close `controller`, and so cancel its jobs, when Qt destroys this panel."""
        close_with_widget(self, controller)
        return controller

    def set_content(self, *widgets: QWidget) -> None:
        content = QWidget()
        set_column_layout(content, *widgets, margin=6).addStretch(1)
        self.setWidget(content)
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setMinimumWidth(PANEL_WIDTH_PX)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)

    def scroll_to_bottom(self) -> None:
        """Scroll down once the layout has made room for newly shown widgets."""
        self._schedule_scroll()

    def _on_dock_visibility_changed(self, is_visible: bool) -> None:
        # Qt also reports a minimised or closing window, which changes no tab.
        if self._tab and (is_visible or not self._is_window_hidden()):
            self.context.registry.set_tab_visible(self._tab, is_visible)
            self.tab_visibility_changed.emit(is_visible)
            # Qt only moves a background tab off screen, so its text box would still get the keys.
            if not is_visible and self.focusWidget() is not None:
                self.focusWidget().clearFocus()

    def _is_window_hidden(self) -> bool:
        window = self.window()
        return window is not self.parent() and (window.isMinimized() or not window.isVisible())

    def _scroll_down(self) -> None:
        scroll_bar = self.verticalScrollBar()
        scroll_bar.setValue(scroll_bar.maximum())

    def _make_canvas_current(self) -> None:
        """Avoid a crash: napari 0.10 frees a removed layer in the last-used OpenGL context."""
        if not isalive(self):
            return
        window = self
        while window.parentWidget() is not None:
            window = window.parentWidget()
        if not (self._canvases and all(map(isalive, self._canvases))):  # The search takes 4 ms.
            self._canvases = window.findChildren(QOpenGLWidget)
        for canvas in self._canvases:
            canvas.makeCurrent()
