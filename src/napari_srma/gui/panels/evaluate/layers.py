"""The disagreement with the ground truth, as a read-only layer."""

import numpy as np
from napari.layers import Labels

from napari_srma.analysis.evaluation.scoring import Evaluation
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import get_placement_options
from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.layers.result_layers import create_label_colormap
from napari_srma.gui.panels.evaluate.controller import EvaluateController
from napari_srma.gui.state.formatting import format_class_name


class EvaluateLayers:
    """Follows the scores of `controller`."""

    def __init__(self, context: ViewerContext, controller: EvaluateController) -> None:
        self.disagreement_layer: Labels | None = None
        self._context = context
        self._registry = context.registry
        self._controller = controller
        controller.connect(controller.evaluations_changed, self._on_evaluations_changed)

    def show_errors(self, evaluation: Evaluation, class_pair: tuple[int, int] | None) -> None:
        """Mark all errors, or those of one (true, predicted) pair of class indices."""
        comparison, name = evaluation.comparison, "Disagreement"
        if class_pair:
            true_name, predicted_name = (
                format_class_name(comparison.names[index], self._controller.classes)
                for index in class_pair
            )
            name = f"{true_name} read as {predicted_name}"
        error_mask = comparison.get_error_mask(class_pair).view(np.uint8)
        self._registry.remove_layer(self.disagreement_layer)
        layer = Labels(
            error_mask,
            colormap=create_label_colormap(["lime"]),
            name=name,
            opacity=0.75,
            **get_placement_options(comparison.grid, self._context.slide_layers.active_layer),
        )
        layer.editable = False
        self.disagreement_layer = self._registry.add_overlay(layer, tab=Tab.EVALUATE)

    def _on_evaluations_changed(self) -> None:
        self._registry.run_when_safe(self._remove_stale_disagreement)

    def _remove_stale_disagreement(self) -> None:
        if not self._controller.evaluations:
            self._registry.remove_layer(self.disagreement_layer)
            self.disagreement_layer = None
