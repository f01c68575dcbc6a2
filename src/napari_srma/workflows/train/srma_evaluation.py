"""Scoring every linear run of SRMA on a labelled directory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched, chain

import numpy as np
import torch

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch, list_patches
from napari_srma.datasets.recipe import Source
from napari_srma.inference.predictors.patch import PatchPredictor
from napari_srma.training.srma.labels import ClassMerger
from napari_srma.training.srma.linear_probe import LinearProbe
from napari_srma.workflows.validate import ValidationResult, score_patches

_BATCH_SIZE = 128


@dataclass(frozen=True)
class RunScores:
    runs: list[ValidationResult]

    def summarise_f1(self) -> dict[str, tuple[float, float]]:
        """Return the mean and standard deviation of weighted F1, and then of each class's F1."""
        rows = [{"weighted_f1": run.weighted_f1, **run.f1} for run in self.runs]
        columns = {name: [row[name] or 0 for row in rows] for name in rows[0]}
        return {
            name: (float(np.mean(values)), float(np.std(values)))
            for name, values in columns.items()
        }


class EvaluationDataset:
    """A labelled directory. As in the paper, a class that no source has is not scored."""

    def __init__(self, source: Source, merger: ClassMerger) -> None:
        self._mpp = source.mpp
        self.notes: list[str] = []
        patches, merged_labels = list_patches(source.folder), {}
        for label in sorted({patch.label for patch in patches}):
            with suppress(InputError):
                merged_labels[label] = merger.map_label(label)
            if not merged_labels.get(label):
                self.notes.append(f"{label} in {source.folder} is not scored: no source has it.")
        self._patches = [
            replace(patch, label=merged_labels[patch.label])
            for patch in patches
            if merged_labels.get(patch.label)
        ]
        if not self._patches:
            raise InputError(f"{source.folder} has none of the sources' classes to score.")

    def score_probes(
        self, encoder: PatchPredictor, probes: Sequence[LinearProbe], progress: Progress
    ) -> RunScores:
        progress.start_stage("Scoring", len(self._patches))
        predictions: dict[Patch, list[int]] = {}
        for patches in batched(self._patches, _BATCH_SIZE):
            tiles_by_patch = [encoder.extract_tiles(patch, self._mpp) for patch in patches]
            features = encoder.extract_features(
                list(chain(*tiles_by_patch)), progress.create_silent_child()
            )
            logits = torch.stack([probe.classifier(features) for probe in probes])
            probabilities = logits.softmax(dim=2).split(list(map(len, tiles_by_patch)), dim=1)
            for patch, tile_probabilities in zip(patches, probabilities, strict=True):
                predictions[patch] = tile_probabilities.mean(dim=1).argmax(dim=1).tolist()
            progress.advance(len(patches))

        def score_run(run_index: int) -> ValidationResult:
            return score_patches(
                self._patches,
                encoder.spec,
                lambda patch, _: (predictions[patch][run_index], None),
                Progress(),
            )

        return RunScores([score_run(run_index) for run_index in range(len(probes))])
