"""Running the original and the adapted model on the active slide, and scoring both."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import shapely
from psygnal import Signal

from napari_srma.core.errors import InputError
from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.truth_scorer import TruthScorer
from napari_srma.workflows.model_comparison import ModelResult, run_models, score_result
from napari_srma.workflows.settings import EvaluateSettings


def _score_results(
    results: Sequence[ModelResult],
    truth: GroundTruth,
    settings: EvaluateSettings,
    progress: Progress,
) -> list[dict[str, float | None]]:
    return [score_result(result, truth, settings, progress) for result in results]


class ComparisonController(Controller):
    results_changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job()
        self.scorer = self.add_child(TruthScorer(session))
        self.results: Sequence[ModelResult] = ()
        """The two models' outputs on the active slide, or none."""
        self.connect(session.active_slide_changed, self.clear_results)

    def start_job(self, models: tuple[Path, Path], region: shapely.Geometry | None = None) -> None:
        """Run both `models` on `region`. Raises `InputError` if no slide is open."""
        if self.session.slide is None:
            raise InputError("Open a slide to see before and after.")
        self.job.submit_request(
            partial(run_models, self.session.slide, models, region), self._set_results
        )

    def clear_results(self) -> None:
        self.job.discard_requests()
        self._set_results(())

    def _set_results(self, results: Sequence[ModelResult]) -> None:
        self.results = results
        self.scorer.set_score_function(partial(_score_results, results) if results else None)
        self.results_changed.emit()
