"""Scores that follow the session's ground truth."""

from collections.abc import Callable
from functools import partial
from typing import Any

from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session
from napari_srma.workflows.settings import EvaluateSettings

type ScoreFunction = Callable[[GroundTruth, EvaluateSettings, Progress], Any]

_RESCORE_DELAY_MS = 200


class TruthScorer(Controller):
    """Holds what a score function returns for the current ground truth, or None meanwhile."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.scores: Any = None
        self.job = self.create_job()
        self._score_function: ScoreFunction | None = None
        self._schedule_scoring = session.scheduler.debounce(self._start_scoring, _RESCORE_DELAY_MS)
        self.connect(session.ground_truth_changed, self._invalidate_scores)

    @property
    def needs_ground_truth(self) -> bool:
        return self._score_function is not None and self.session.ground_truth is None

    def set_score_function(self, score_function: ScoreFunction | None) -> None:
        self._score_function = score_function
        self._invalidate_scores()

    def _invalidate_scores(self) -> None:
        self.job.discard_requests()
        self._set_scores(None)
        self._schedule_scoring()

    def _start_scoring(self) -> None:
        ground_truth, score = self.session.ground_truth, self._score_function
        if ground_truth is None or score is None:
            return
        self.job.submit_request(
            partial(score, ground_truth.truth, ground_truth.settings), self._set_scores
        )

    def _set_scores(self, scores: Any) -> None:
        self.scores = scores
        self.emit_changed()
