"""The ground truth of the active slide."""

from dataclasses import dataclass

from napari_srma.core.ground_truth import GroundTruth
from napari_srma.workflows.settings import EvaluateSettings


@dataclass(frozen=True)
class GroundTruthSelection:
    """The annotations, and the settings to score against them with."""

    truth: GroundTruth
    settings: EvaluateSettings
