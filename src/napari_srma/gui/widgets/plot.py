"""matplotlib figures in a panel."""

from collections.abc import Callable
from typing import Any

from qtpy.QtWidgets import QWidget

from napari_srma.gui.widgets.layout import set_column_layout


def create_canvas() -> Any:
    # Imported here, so that opening a panel does not wait for matplotlib.
    from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
    from matplotlib.figure import Figure

    return FigureCanvasQTAgg(Figure(layout="constrained"))


class Plot(QWidget):
    """A figure that is hidden, and does not import matplotlib, until it is first drawn."""

    def __init__(self, height_px: int, on_click: Callable[[Any], None] | None = None) -> None:
        super().__init__()
        self.canvas: Any = None
        self._on_click = on_click
        self.setFixedHeight(height_px)
        self.hide()

    def reset_figure(self) -> Any:
        """Clear and show the figure, schedule a redraw, and return the figure to draw on."""
        if self.canvas is None:
            self.canvas = create_canvas()
            set_column_layout(self, self.canvas)
            if self._on_click:
                self.canvas.mpl_connect("button_press_event", self._on_click)
        self.canvas.figure.clear()
        self.show()
        self.schedule_redraw()
        return self.canvas.figure

    def schedule_redraw(self) -> None:
        self.canvas.draw_idle()
