"""Displaying and overriding the active slide's resolution."""

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QDoubleSpinBox, QWidget

from napari_srma.core.errors import InputError
from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.controls import StatusLabel, ignore_wheel_events
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.slides.resolution import MAX_MPP, Resolution


class ResolutionEditor(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.spin_box = QDoubleSpinBox()
        self.spin_box.setRange(0, MAX_MPP)
        self.spin_box.setDecimals(4)
        self.spin_box.setSingleStep(0.05)
        self.spin_box.setSpecialValueText("not set")
        self.spin_box.setKeyboardTracking(False)
        ignore_wheel_events(self.spin_box)
        self.source_label = StatusLabel()
        self.message_label = StatusLabel()
        row = create_row("µm per pixel", self.spin_box, self.source_label)
        set_column_layout(self, row, self.message_label)
        self.spin_box.valueChanged.connect(self._override_resolution)
        subscribe(self._refresh_widgets, session.active_slide_changed, session.resolution_changed)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        slide = self._session.slide
        resolution = slide.resolution if slide else Resolution()
        with QSignalBlocker(self.spin_box):
            self.spin_box.setValue(resolution.mpp or 0)
        self.spin_box.setEnabled(slide is not None)
        self.source_label.set_message(f"Source: {resolution.source}" if resolution.mpp else "")
        if slide is None:
            self.message_label.set_message("Drop a slide on the window, or use File > Open.")
        elif resolution.mpp:
            self.message_label.set_message("")
        else:
            self.message_label.set_message(
                f"Unknown: {resolution.source}. "
                "Type it in: about 0.5 for a 20× scan, 0.25 for 40×.",
                is_warning=True,
            )

    def _override_resolution(self, mpp: float) -> None:
        if self._session.active_slide is None:
            return
        try:
            resolution = Resolution.from_override(mpp)
        except InputError as error:
            self._refresh_widgets()
            self.message_label.set_message(str(error), is_warning=True)
        else:
            self._session.set_resolution(self._session.active_slide, resolution)
