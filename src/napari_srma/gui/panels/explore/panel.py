"""The Explore dock widget."""

from napari import Viewer

from napari_srma.gui.panels.explore.controller import ExploreController
from napari_srma.gui.panels.explore.view import EmbeddingView
from napari_srma.gui.state.session import EmbeddingRequest
from napari_srma.gui.widgets.controls import PrimaryButton
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.model_selector import NO_MODEL, ModelSelector
from napari_srma.gui.widgets.panel import Panel, create_research_notice
from napari_srma.gui.widgets.region_selector import RegionSelector
from napari_srma.gui.widgets.session_selectors import SlideSelector
from napari_srma.gui.widgets.source_selector import SourceSelector


class ExplorePanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(ExploreController(self.session))
        self.slide_selector = SlideSelector(self.session)
        self.region_selector = RegionSelector(self.context)
        self.model_selector = ModelSelector(self.session)
        self.adapted_model_selector = ModelSelector(self.session, none_text="No adapted model")
        self.adapted_model_selector.setToolTip(
            "A second model, to compare before and after adapting."
        )
        self.source_selector = SourceSelector()
        self.primary_button = PrimaryButton("Explore", self.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.view = EmbeddingView(self.context, self.controller)
        self.set_content(
            create_row(self.slide_selector, self.region_selector),
            create_row(self.model_selector, self.adapted_model_selector),
            self.source_selector,
            self.primary_button,
            self.job_bar,
            self.view,
            create_research_notice(),
        )
        self.tab_visibility_changed.connect(self.view.set_tab_visible)
        subscribe(self._refresh_widgets, self.controller.changed)
        subscribe(self.scroll_to_bottom, self.controller.embeddings_changed)
        subscribe(self._start_request, self.session.embedding_requested)
        self._refresh_widgets()

    def start_job(self) -> None:
        models = [self.model_selector.model]
        if self.adapted_model_selector.model != NO_MODEL:
            models.append(self.adapted_model_selector.model)
        with self.controller.job.catch_input_errors():
            region = self.region_selector.get_region()
            self.controller.start_job(models, region, self.source_selector.source)

    def _refresh_widgets(self) -> None:
        self.primary_button.set_disabled_reason(self.controller.disabled_reason)

    def _start_request(self, request: EmbeddingRequest) -> None:
        self.model_selector.select_model(request.original_model)
        self.adapted_model_selector.select_model(request.adapted_model)
        if request.source:
            self.source_selector.set_source(request.source)
        self.start_job()
