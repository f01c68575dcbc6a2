"""The scores of several results, with their plots and exports."""

from functools import partial
from typing import Any

from qtpy.QtCore import QSignalBlocker, Signal
from qtpy.QtWidgets import QTabWidget, QWidget

from napari_srma.analysis.evaluation.scoring import SUMMARY_METRICS, Evaluation
from napari_srma.gui.state.formatting import format_class_name, format_score
from napari_srma.gui.widgets.controls import create_button
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.plot import create_canvas
from napari_srma.gui.widgets.table import Table
from napari_srma.reports.plots import draw_confusion_matrix, draw_precision_recall_curves
from napari_srma.reports.score_report import export_scores

_SHORT_TITLES = {"accuracy": "Acc.", "weighted_iou": "IoU", "weighted_f1": "F1"}
_CLASS_METRIC_TITLES = "Precision", "Recall", "F1", "IoU"
_SUFFIX_BY_FILTER = {"Report (*.html)": ".html", "Table (*.csv)": ".csv", "JSON (*.json)": ".json"}
_TABS_HEIGHT_PX = 280
_MAX_REGION_COUNT = 500


def _format_class_rows(evaluation: Evaluation) -> list[list[str]]:
    rows = []
    for label, scores in evaluation.get_class_scores().items():
        name = format_class_name(label, evaluation.result.labels.classes)
        values = list(scores.values())[: len(_CLASS_METRIC_TITLES)]
        rows.append([name, *map(format_score, values)])
    return rows


def _format_region_rows(evaluation: Evaluation) -> list[list[str]]:
    rows = []
    for region in evaluation.get_region_scores(_MAX_REGION_COUNT):
        name = f"{region['region']} {'/'.join(region['classes'])}"
        rows.append([name, *(format_score(region[key]) for key in ("area_mm2", *SUMMARY_METRICS))])
    return rows


class ScoreView(QWidget):
    errors_selected = Signal(object, object)
    """An evaluation, and a (true, predicted) pair of class indices or None for all errors."""

    def __init__(self, save_job_bar: JobBar) -> None:
        super().__init__()
        self._save_job_bar = save_job_bar
        self._evaluations: list[Evaluation] = []
        self._class_pairs: list[list[tuple[int, int]]] = []
        headings = [_SHORT_TITLES.get(name, title) for name, title in SUMMARY_METRICS.items()]
        self.table = Table("Result", *headings)
        self.table.setStyleSheet("QTableWidget, QHeaderView::section { font-size: 8pt; }")
        self.table.setToolTip("IoU and F1 are weighted by each class's true area.")
        self.matrix_canvas = create_canvas()
        self.matrix_canvas.setToolTip("Click an entry to see it on the slide.")
        self.curve_canvas = create_canvas()
        self.class_table = Table("Class", *_CLASS_METRIC_TITLES, is_scrollable=True)
        self.region_table = Table("Region", "mm²", *headings, is_scrollable=True)
        tabs = QTabWidget()
        tabs.setFixedHeight(_TABS_HEIGHT_PX)
        tabs.addTab(self.matrix_canvas, "Confusion")
        tabs.addTab(self.curve_canvas, "PR curve")
        tabs.addTab(self.class_table, "Classes")
        tabs.addTab(self.region_table, "Regions")
        self.export_button = create_button("Export scores…", self._export_scores)
        errors_button = create_button("Show all errors", self._select_all_errors)
        set_column_layout(self, self.table, tabs, create_row(errors_button, self.export_button))
        self.table.itemSelectionChanged.connect(self._refresh_details)
        self.matrix_canvas.mpl_connect("button_press_event", self._on_matrix_clicked)

    @property
    def selected_evaluation(self) -> Evaluation:
        return self._evaluations[self.table.currentRow()]

    def set_evaluations(self, evaluations: list[Evaluation]) -> None:
        """Display `evaluations`, with the last one selected. Hide this view if there is none."""
        self._evaluations = evaluations
        self.setVisible(bool(evaluations))
        rows = []
        for evaluation in evaluations:
            scores = evaluation.pooled_scores.get_summary_metrics().values()
            rows.append([evaluation.name, *map(format_score, scores)])
        with QSignalBlocker(self.table):
            self.table.set_rows(rows)
            self.table.setCurrentCell(len(rows) - 1, 0)
        if evaluations:
            self.curve_canvas.figure.clear()
            draw_precision_recall_curves(self.curve_canvas.figure, evaluations)
            self.curve_canvas.draw()
            self._refresh_details()

    def _refresh_details(self) -> None:
        evaluation, figure = self.selected_evaluation, self.matrix_canvas.figure
        figure.clear()
        self._class_pairs = draw_confusion_matrix(figure, evaluation.pooled_scores.confusion)
        self.matrix_canvas.draw()
        self.class_table.set_rows(_format_class_rows(evaluation))
        self.region_table.set_rows(_format_region_rows(evaluation))
        self._select_all_errors()

    def _select_all_errors(self) -> None:
        self.errors_selected.emit(self.selected_evaluation, None)

    def _on_matrix_clicked(self, event: Any) -> None:
        if event.inaxes:
            row = self._class_pairs[min(round(event.ydata), len(self._class_pairs) - 1)]
            class_pair = row[min(round(event.xdata), len(row) - 1)]
            self.errors_selected.emit(self.selected_evaluation, class_pair)

    def _export_scores(self) -> None:
        evaluations = self._evaluations
        if target := ask_save_target(self, "Export scores", "evaluation", _SUFFIX_BY_FILTER):
            self._save_job_bar.submit_save(
                partial(export_scores, evaluations, target.path), target.path
            )
