"""The legend, which shows and hides classes, and the readout under it."""

from dataclasses import replace

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtGui import QBrush, QColor, QPainter, QPixmap
from qtpy.QtWidgets import QTableWidgetItem

from napari_srma.core.classes import NOT_ANALYSED, TissueClass
from napari_srma.core.maps import MAX_SCORE, Segmentation
from napari_srma.core.quality import ARTEFACT_CLASSES, ArtefactKind
from napari_srma.gui.layers.result_sync import ResultLayerSync
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.table import Table

HOVER_HINT = "Point at the map to see its class and confidence."
_CODE_ROLE = Qt.ItemDataRole.UserRole
_SWATCH_PX = 14


def create_swatch(tissue_class: TissueClass, *, is_hatched: bool = False) -> QPixmap:
    """Return the class's colour in a grey frame, which keeps dark colours visible."""
    swatch = QPixmap(_SWATCH_PX, _SWATCH_PX)
    swatch.fill(Qt.GlobalColor.transparent)
    pattern = Qt.BrushStyle.BDiagPattern if is_hatched else Qt.BrushStyle.SolidPattern
    colour = QColor(*tissue_class.colour)
    with QPainter(swatch) as painter:
        painter.setPen(colour if is_hatched else QColor("lightgray"))
        painter.setBrush(QBrush(colour, pattern))
        painter.drawRect(0, 0, _SWATCH_PX - 1, _SWATCH_PX - 1)
    return swatch


class Legend(Table):
    """One row for each class, in label order, then one for each kind of excluded artefact."""

    def __init__(self, result_layers: ResultLayerSync) -> None:
        super().__init__("Class", "mm²", "% of tissue")
        self._result_layers = result_layers
        self.itemChanged.connect(self._apply_check_state)
        subscribe(self._refresh_check_states, result_layers.style_changed)

    def show_segmentation(self, segmentation: Segmentation) -> None:
        labels = segmentation.labels
        areas, fractions = labels.area_mm2(), labels.compute_tissue_fractions()
        classes, rows = list(labels.classes), []
        for tissue_class in classes:
            fraction = fractions.get(tissue_class.code)
            percent = "" if fraction is None else f"{100 * fraction:.1f}"
            rows.append([tissue_class.name, f"{areas[tissue_class.code]:.2f}", percent])
        artefact_mm2 = segmentation.compute_artefact_mm2()
        for kind in ARTEFACT_CLASSES:
            if area := artefact_mm2.get(kind.code):
                classes.append(kind)
                rows.append([kind.name, f"{area:.2f}" if area >= 0.01 else "< 0.01", "left out"])
        with QSignalBlocker(self):
            self.set_rows(rows)
            for row_index, tissue_class in enumerate(classes):
                item = self.item(row_index, 0)
                swatch = create_swatch(tissue_class, is_hatched=row_index >= len(labels.classes))
                item.setData(Qt.ItemDataRole.DecorationRole, swatch)
                item.setData(_CODE_ROLE, tissue_class.code)
        self._refresh_check_states()

    def _refresh_check_states(self) -> None:
        with QSignalBlocker(self):
            for row_index in range(self.rowCount()):
                item = self.item(row_index, 0)
                is_hidden = item.data(_CODE_ROLE) in self._result_layers.style.hidden_codes
                item.setCheckState(Qt.CheckState.Unchecked if is_hidden else Qt.CheckState.Checked)

    def _apply_check_state(self, item: QTableWidgetItem) -> None:
        style, codes = self._result_layers.style, {item.data(_CODE_ROLE)}
        is_shown = item.checkState() == Qt.CheckState.Checked
        hidden_codes = style.hidden_codes - codes if is_shown else style.hidden_codes | codes
        self._result_layers.set_style(replace(style, hidden_codes=hidden_codes))


def describe_map_pixel(segmentation: Segmentation, row: int, column: int) -> str:
    """Return the class and confidence at a map pixel, or `HOVER_HINT` outside the map."""
    labels = segmentation.labels
    row_count, column_count = labels.values.shape
    if not (0 <= row < row_count and 0 <= column < column_count):
        return HOVER_HINT
    value = int(labels.values[row, column])
    if value == NOT_ANALYSED:
        if segmentation.artefacts is not None and (kind := segmentation.artefacts[row, column]):
            return f"{ArtefactKind(kind).title}, left out"
        is_excluded = segmentation.predicted[row, column] != NOT_ANALYSED
        return "Excluded by you" if is_excluded else "Not analysed"
    tissue_class = labels.classes.get_classes_by_value().get(value)
    if tissue_class is None:
        return f"Label {value} is not a class"
    if value != segmentation.predicted[row, column]:
        return f"{tissue_class.name}, your correction"
    confidence = segmentation.scores.get_channel(tissue_class.code)[row, column] / MAX_SCORE
    return f"{tissue_class.name}, confidence {confidence:.0%}"
