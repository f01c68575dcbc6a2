"""The active result's quality flag and excluded artefacts."""

from collections.abc import Callable

from qtpy.QtWidgets import QWidget

from napari_srma.core.quality import Quality, format_artefact_areas
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.layout import create_row, set_column_layout

_HEADINGS = {
    "ok": "Quality check: OK.",
    "review": "Review this slide before you trust its map.",
    "accepted": "You accepted this map despite its quality check.",
}


def format_quality(quality: Quality | None) -> str:
    if quality is None:
        return "Quality not checked. Segment again to check it."
    reasons = "".join(f"\n• {reason}" for reason in quality.reasons)
    separator = "\n" if reasons else " "
    return separator.join([_HEADINGS[quality.label] + reasons, *quality.notes])


class QualityView(QWidget):
    def __init__(
        self, controller: CorrectionController, put_back_artefacts: Callable[[], None]
    ) -> None:
        super().__init__()
        self._controller = controller
        self.flag_label = StatusLabel()
        self.artefact_label = StatusLabel()
        self.accept_button = create_button("Accept", controller.toggle_acceptance)
        self.accept_button.setToolTip(
            "Measure gives a stroma category and a macrodissection outline only for a map that "
            "passed the check or that you accepted."
        )
        self.put_back_button = create_button("Put all back", put_back_artefacts)
        self.put_back_button.setToolTip("For only some of them, use the Put back brush.")
        self._artefact_row = create_row(self.artefact_label, self.put_back_button)
        self._artefact_row.layout().setStretch(1, 0)
        set_column_layout(self, self.flag_label, self.accept_button, self._artefact_row)

    def refresh_widgets(self) -> None:
        """Display the active result, which must exist."""
        segmentation = self._controller.result.segmentation
        quality, needs_acceptance = segmentation.record.quality, segmentation.needs_acceptance
        self.flag_label.set_message(format_quality(quality), is_warning=needs_acceptance)
        self.accept_button.setVisible(quality is not None and quality.status == "review")
        self.accept_button.setText("Accept" if needs_acceptance else "Withdraw my acceptance")
        areas = format_artefact_areas(segmentation.compute_artefact_mm2())
        self.artefact_label.setText(f"Hatched and left out: {areas}.")
        self._artefact_row.setVisible(bool(areas))
