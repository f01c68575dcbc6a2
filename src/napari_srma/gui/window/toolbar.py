"""The toolbar above the slide: magnification, overlays, the overview and napari's layer docks."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtGui import QAction
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QDockWidget, QLabel, QMainWindow, QToolBar

from napari_srma.gui.layers.camera import get_magnification, set_magnification
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.formatting import format_magnification
from napari_srma.gui.widgets.keys import bind_key, format_key
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.window.key_list import show_key_list
from napari_srma.gui.window.overview import OverviewInset
from napari_srma.gui.window.scale_bar import ScaleBar
from napari_srma.gui.window.view_export import export_view

MAGNIFICATIONS = 2, 5, 10, 20, 40
_LAYER_CONTROLS_DOCK, _LAYER_LIST_DOCK = "layer controls", "layer list"
_STYLE = """
QToolBar { border: none; padding: 0 4px; spacing: 2px; }
QToolButton { padding: 3px 7px; border-radius: 3px; background: transparent; }
QToolButton:hover { background: rgba(128, 128, 128, 70); }
QToolButton:checked { background: rgba(128, 128, 128, 110); }
QToolButton:disabled { color: gray; }
#qt_toolbar_ext_button { padding: 0; background: gray; }
QLabel { font-weight: bold; border: 1px solid gray; border-radius: 3px; margin: 1px 4px; }
"""


class ViewToolbar(QToolBar):
    def __init__(self, context: ViewerContext, window: QMainWindow) -> None:
        super().__init__(window.centralWidget())
        self._context = context
        self.setStyleSheet(_STYLE)
        canvas = window.centralWidget().findChild(QOpenGLWidget)
        self.overview = OverviewInset(context, canvas)
        self.scale_bar = ScaleBar(context.viewer, canvas)
        self.layers_action = self._add_toggle(
            "Layers", "napari's layer list and controls", "Ctrl+L", self.set_layer_docks_visible
        )
        self.addSeparator()
        self.magnification_label = QLabel(alignment=Qt.AlignmentFlag.AlignCenter, minimumWidth=56)
        self.magnification_label.setToolTip("Magnification. 20× is 0.5 µm per screen pixel.")
        self.addWidget(self.magnification_label)
        self.fit_action = self._add_action(
            "Fit", "Show the whole slide", "Ctrl+0", context.viewer.reset_view
        )
        self.magnification_actions = {
            value: self._add_action(
                f"{value}×", f"View at {value}×", f"Ctrl+{index}", partial(self._zoom_to, value)
            )
            for index, value in enumerate(MAGNIFICATIONS, start=1)
        }
        self.addSeparator()
        self.overlays_action = self._add_toggle(
            "Overlays (H)", "Everything over the slide", "H", context.overlay_toggle.set_visible
        )
        self.overview_action = self._add_toggle(
            "Overview", "The inset of the whole slide", "O", self.overview.set_requested
        )
        self.addSeparator()
        self.export_action = self._add_action(
            "Export view…", "Save the view as a figure", "Ctrl+P", self._export_view
        )
        self.keys_action = self._add_action(
            "Keys", "List the keys", "F1", lambda: show_key_list(self.window())
        )
        self.overview_action.setChecked(True)
        layer_list_dock = window.findChild(QDockWidget, _LAYER_LIST_DOCK)
        self.layers_action.setChecked(layer_list_dock.isVisible())
        layer_list_dock.toggleViewAction().toggled.connect(self.layers_action.setChecked)
        context.viewer.scene.camera.events.zoom.connect(self._refresh_widgets)
        session = context.session
        subscribe(
            self._refresh_widgets,
            session.active_slide_changed,
            session.slide_opened,
            session.resolution_changed,
            context.overlay_toggle.changed,
        )
        self._refresh_widgets()
        # A toolbar of the main window would also take height from the panels.
        window.centralWidget().layout().setMenuBar(self)
        self.show()

    @property
    def _mpp(self) -> float | None:
        slide = self._context.session.slide
        return slide.resolution.mpp if slide else None

    def set_layer_docks_visible(self, is_visible: bool) -> None:
        for name in (_LAYER_CONTROLS_DOCK, _LAYER_LIST_DOCK):
            self.window().findChild(QDockWidget, name).setVisible(is_visible)

    def _add_action(
        self, text: str, description: str, key: str, on_trigger: Callable[[], object]
    ) -> QAction:
        action = self.addAction(text)
        action.setToolTip(f"{description} ({format_key(key)})")
        action.triggered.connect(lambda: on_trigger())
        bind_key(self.window(), key, action.trigger)
        return action

    def _add_toggle(
        self, text: str, description: str, key: str, on_trigger: Callable[[bool], object]
    ) -> QAction:
        action = self._add_action(text, description, key, lambda: on_trigger(action.isChecked()))
        action.setCheckable(True)
        return action

    def _export_view(self) -> None:
        export_view(self.window(), self._context)

    def _zoom_to(self, magnification: float) -> None:
        slide_layer = self._context.slide_layers.active_layer
        if slide_layer is not None and self._mpp:
            set_magnification(self._context.viewer, slide_layer, self._mpp, magnification)

    def _refresh_widgets(self) -> None:
        slide_layer, text = self._context.slide_layers.active_layer, ""
        if slide_layer is not None and self._mpp:
            magnification = get_magnification(self._context.viewer, slide_layer, self._mpp)
            text = format_magnification(magnification)
        self.magnification_label.setText(text)
        for action in self.magnification_actions.values():
            action.setEnabled(bool(text))
        self.export_action.setEnabled(slide_layer is not None)
        self.overlays_action.setChecked(self._context.overlay_toggle.is_visible)
