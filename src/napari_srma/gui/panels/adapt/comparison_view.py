"""The original and the adapted model side by side on the active slide, with their scores."""

from dataclasses import replace
from pathlib import Path

from qtpy.QtWidgets import QWidget
from superqt.utils import qdebounced

from napari_srma.analysis.evaluation.scoring import SUMMARY_METRICS
from napari_srma.core.heatmap import Heatmap
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.overlay_layers import OverlayLayers
from napari_srma.gui.layers.overlays import Overlay, create_heatmap_overlay, create_map_overlay
from napari_srma.gui.panels.adapt.comparison_controller import ComparisonController
from napari_srma.gui.state.formatting import format_score
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.region_selector import CURRENT_VIEW, RegionSelector
from napari_srma.gui.widgets.session_selectors import SlideSelector
from napari_srma.gui.widgets.table import Table
from napari_srma.workflows.model_comparison import ModelResult

_TITLES = "Before", "After"
_METRIC_NAMES = "kappa", "accuracy", "pxap"


def _create_overlay(name: str, result: ModelResult) -> Overlay:
    if isinstance(result, Heatmap):
        return replace(create_heatmap_overlay(result), name=name)
    return replace(create_map_overlay(result.labels), name=name)


class ComparisonView(QWidget):
    def __init__(self, context: ViewerContext, controller: ComparisonController) -> None:
        super().__init__()
        self._context = context
        self._controller = controller
        self._models: tuple[Path, Path] | None = None
        self._is_tab_visible = True
        self.layers = OverlayLayers(context)
        self.region_selector = RegionSelector(context, default=CURRENT_VIEW)
        self.compare_button = create_button("Compare", self._start_comparison)
        self.job_bar = JobBar(controller.job)
        self.score_table = Table("Against your ground truth", *_TITLES)
        self.truth_label = StatusLabel("For scores, draw or import regions under Annotate.")
        set_column_layout(
            self,
            create_row("Slide", SlideSelector(context.session)),
            create_row("Region", self.region_selector, self.compare_button),
            self.job_bar,
            self.score_table,
            self.truth_label,
            JobBar(controller.scorer.job),
        )
        self._debounced_draw = qdebounced(self._draw_layers, 0, parent=self)
        subscribe(self._refresh_widgets, controller.changed, controller.scorer.changed)
        subscribe(self._on_results_changed, controller.results_changed)
        self._refresh_widgets()

    def set_models(self, models: tuple[Path, Path] | None) -> None:
        """Compare the original and the adapted model, or remove the comparison."""
        self._models = models
        self._controller.clear_results()
        self._start_comparison()

    def set_tab_visible(self, is_visible: bool) -> None:
        self._is_tab_visible = is_visible
        self._debounced_draw()

    def _start_comparison(self) -> None:
        if self._models:
            with self._controller.job.catch_input_errors():
                self._controller.start_job(self._models, self.region_selector.get_region())

    def _refresh_widgets(self) -> None:
        scorer = self._controller.scorer
        self.compare_button.setEnabled(not self._controller.job.is_busy)
        self.truth_label.setVisible(scorer.needs_ground_truth)
        self.score_table.setVisible(scorer.scores is not None)
        if scorer.scores is not None:
            rows = [
                [SUMMARY_METRICS[name], *(format_score(scores[name]) for scores in scorer.scores)]
                for name in _METRIC_NAMES
            ]
            self.score_table.set_rows(rows)

    def _on_results_changed(self) -> None:
        self._context.registry.run_when_safe(self._draw_layers)
        if self._controller.results:
            self.layers.fit_camera()

    def _draw_layers(self) -> None:
        results, slide_layer = self._controller.results, self._context.slide_layers.active_layer
        if results and self._is_tab_visible and slide_layer is not None:
            self.layers.show_overlays(slide_layer, list(map(_create_overlay, _TITLES, results)))
        else:
            self.layers.clear_layers()
