"""The tables of a measurement."""

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QLabel, QTabWidget, QWidget

from napari_srma.analysis.measurement.formatting import (
    format_composition_rows,
    format_key_metrics,
    format_percent,
    format_stroma_summary,
    get_named_fields,
    list_compositions,
)
from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.gui.panels.measure.layers import BED, COLOUR_BY_NAME, FIELD, HOTSPOTS, MARGIN
from napari_srma.gui.widgets.controls import CompactComboBox, StatusLabel
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.table import Table


def _format_legend() -> str:
    """Return rich text with each line's colour, on a grey that shows black too."""
    return " ".join(
        f'<span style="background: #999; color: rgb{COLOUR_BY_NAME[name]}">━━</span>&nbsp;'
        + name.replace(" ", "&nbsp;")
        for name in (BED, MARGIN, HOTSPOTS, FIELD)
    )


def _create_page(*widgets: QWidget) -> QWidget:
    page = QWidget()
    set_column_layout(page, *widgets, margin=2).addStretch(1)
    return page


class MeasurementView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.measurement: Measurement | None = None
        self.summary_label = StatusLabel()
        font = self.summary_label.font()
        font.setBold(True)
        self.summary_label.setFont(font)
        self.reason_label = StatusLabel()
        self.legend_label = QLabel(_format_legend(), wordWrap=True)
        self.definition_label = StatusLabel()
        self.field_table = Table("Click to accept", "Stroma %")
        self.metric_table = Table("Measure", "Value")
        self.zone_selector = CompactComboBox()
        self.composition_table = Table("Class", "mm²", "% of tissue")
        self.pages = QTabWidget(documentMode=True)
        self.pages.tabBar().setDrawBase(False)
        self.pages.addTab(_create_page(self.metric_table, self.definition_label), "Figures")
        self._composition_page = _create_page(
            create_row("Composition of", self.zone_selector), self.composition_table
        )
        self.pages.addTab(self._composition_page, "Composition")
        set_column_layout(
            self,
            self.summary_label,
            self.reason_label,
            self.legend_label,
            self.field_table,
            self.pages,
        )
        self.zone_selector.currentIndexChanged.connect(self._refresh_composition)
        self.hide()

    def set_measurement(self, measurement: Measurement | None) -> None:
        """Display `measurement`, or hide this view if it is None."""
        self.setVisible(measurement is not None)
        if measurement is self.measurement:
            return
        self.measurement = measurement
        if measurement is None:
            return
        metrics = measurement.figures
        self.summary_label.setText(format_stroma_summary(metrics))
        quality = measurement.result.record.quality
        reasons = quality.reasons if quality and quality.needs_acceptance else ()
        advice = ["Check it, and accept it in the Segment tab."] if reasons else []
        self.reason_label.set_message(" ".join([*reasons, *advice]), is_warning=True)
        self.legend_label.setVisible(bool(metrics.zones))
        self.definition_label.setText(metrics.counted)
        field_rows = [
            [name, "not valid" if field.fault else format_percent(field.stroma_share)]
            for name, field in get_named_fields(metrics).items()
        ]
        self.field_table.set_rows(field_rows)
        self.field_table.setVisible(bool(field_rows))
        self.metric_table.set_rows(list(format_key_metrics(metrics).items()))
        zone_names = [name for name, _ in list_compositions(metrics)]
        self._set_zone_names(zone_names, has_regions=bool(metrics.regions))
        self._refresh_composition()

    def _set_zone_names(self, names: list[str], *, has_regions: bool) -> None:
        """List `names`, and show the last if it is a newly drawn region."""
        selector = self.zone_selector
        selected_name = selector.currentText()
        if has_regions and selector.count() and selector.findText(names[-1]) < 0:
            selected_name = names[-1]
            self.pages.setCurrentWidget(self._composition_page)
        with QSignalBlocker(selector):
            selector.clear()
            selector.addItems(names)
            selector.setCurrentText(selected_name)

    def _refresh_composition(self) -> None:
        if self.measurement is None:
            return
        classes = self.measurement.result.labels.classes
        _, composition = list_compositions(self.measurement.figures)[
            self.zone_selector.currentIndex()
        ]
        self.composition_table.set_rows(format_composition_rows(composition, classes))
        self.composition_table.set_row_colours(
            tissue_class for tissue_class in classes if tissue_class.code in composition.share
        )
