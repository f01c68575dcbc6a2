"""Conversion of accumulated class scores into a label map."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED, ClassSet
from napari_srma.core.features import DEQUANTISATION_TABLE, SlideFeatures
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import MAX_SCORE, LabelMap, ScoreMap
from napari_srma.core.progress import Progress
from napari_srma.inference.crf import Crf
from napari_srma.inference.score_accumulator import ScoreAccumulator
from napari_srma.inference.tumour_prior import apply_tumour_prior


class Segmenter:
    """Holds one slide's `labels` and `scores`. `scores` shares its array with `accumulator`."""

    def __init__(
        self, grid: Grid, region_mask: np.ndarray, tissue_mask: np.ndarray, classes: ClassSet
    ) -> None:
        classes = classes.with_background()
        self.accumulator = ScoreAccumulator(grid, region_mask, tissue_mask, len(classes))
        self.labels = LabelMap(grid, classes, np.zeros(grid.shape, np.uint8))
        self.scores = ScoreMap(grid, classes, self.accumulator.values)
        glass_mask = region_mask & ~tissue_mask
        self.labels.values[glass_mask] = classes.get_label_value(BACKGROUND_CLASS.code)
        self.scores.get_channel(BACKGROUND_CLASS.code)[glass_mask] = MAX_SCORE

    def update_labels(self, window: Window) -> None:
        """Label each analysed cell of `window` with its highest-scoring class."""
        label_values = self.scores.values[:, *window.slices].argmax(axis=0) + 1
        self.labels.values[window.slices] = np.where(
            self.accumulator.region_mask[window.slices], label_values, NOT_ANALYSED
        )

    def classify_features(
        self, features: SlideFeatures, weights: Tensor, progress: Progress
    ) -> None:
        """Apply a linear classifier to `features`. `weights` is `(class, feature + 1 bias)`."""
        progress.start_stage("Updating the map", len(features.tiles))
        for window, quantised_features in features.tiles:
            inputs = torch.from_numpy(DEQUANTISATION_TABLE[quantised_features])
            logits = functional.linear(inputs, weights[:, :-1], weights[:, -1])
            probabilities = logits.permute(2, 0, 1).contiguous().softmax(dim=0)
            scores = probabilities.mul_(MAX_SCORE).round_().byte()
            self.accumulator.add_scores(window, scores.numpy())
            self.update_labels(window)
            progress.advance()

    def smooth_labels(self, colours: np.ndarray, device: torch.device, progress: Progress) -> None:
        """Apply the tumour prior and a CRF guided by `colours`. The scores do not change."""
        tissue_mask = self.accumulator.tissue_mask
        if not tissue_mask.any():
            return
        crf = Crf.from_cell_size(self.labels.grid.cell_um)
        class_indices = crf.smooth_labels(
            apply_tumour_prior(self.scores), colours, tissue_mask, device, progress
        )
        np.copyto(self.labels.values, class_indices + 1, where=tissue_mask)
