"""Embedding the active slide with one or two models."""

from collections.abc import Sequence
from typing import Any

import shapely
from psygnal import Signal

from napari_srma.analysis.embedding import Embedding
from napari_srma.core.progress import Progress
from napari_srma.datasets.recipe import Source
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session


class ExploreController(Controller):
    embeddings_changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job(discard_on=[session.active_slide_changed])
        self.embeddings: list[Embedding] = []
        """One embedding of the active slide per model."""
        self.connect(session.active_slide_changed, lambda: self._set_embeddings([]))

    @property
    def disabled_reason(self) -> str | None:
        if self.job.is_busy:
            return "Exploring…"
        return "Open a slide first" if self.session.slide is None else None

    def start_job(
        self,
        models: Sequence[str],
        region: shapely.Geometry | None = None,
        source: Source | None = None,
    ) -> None:
        slide = self.session.slide
        if slide is None:
            return
        options: dict[str, Any] = {"region": region}
        if source:
            options |= {"source": source.folder, "source_mpp": source.mpp}

        def run_task(progress: Progress) -> list[Embedding]:
            from napari_srma.workflows.embed import embed

            return [embed(slide, model=model, progress=progress, **options) for model in models]

        self.job.submit_request(run_task, self._set_embeddings)

    def _set_embeddings(self, embeddings: list[Embedding]) -> None:
        self.embeddings = embeddings
        self.embeddings_changed.emit()
        self.emit_changed()
