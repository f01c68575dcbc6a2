"""Reopening a study at the slide and the view where the user left it."""

from pydantic import BaseModel, ValidationError

from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.controller import Controller

_STATE_KEY = "position"
_SAVE_DELAY_MS = 500


class _Position(BaseModel):
    slide_id: str
    centre: tuple[float, ...]
    zoom: float


class PositionTracker(Controller):
    def __init__(self, context: ViewerContext) -> None:
        super().__init__(context.session)
        self._review, self._slide_list = context.review, context.slide_list
        self._camera = context.viewer.scene.camera
        self._saved: _Position | None = None
        self._schedule_save = self.session.scheduler.debounce(self._save_position, _SAVE_DELAY_MS)
        self.connect(self._slide_list.rows_reset, self._open_last_slide)
        self.connect(self._review.slide_shown, self._restore_view)
        self._camera.events.connect(self._on_camera_changed)
        self.call_on_close(lambda: self._camera.events.disconnect(self._on_camera_changed))
        self.call_on_close(self._schedule_save.cancel)

    def _on_camera_changed(self) -> None:
        self._schedule_save()

    def _save_position(self) -> None:
        slide_id = self._review.current_id
        if slide_id and not self._review.job.is_busy:
            position = _Position(
                slide_id=slide_id, centre=self._camera.center, zoom=self._camera.zoom
            )
            self._slide_list.set_state(_STATE_KEY, position.model_dump(mode="json"))

    def _open_last_slide(self) -> None:
        try:
            self._saved = _Position.model_validate(self._slide_list.get_state(_STATE_KEY))
        except ValidationError:
            self._saved = None
        if self.session.active_slide is not None or self.session.study_link.named_study is None:
            return
        if self._saved and self._saved.slide_id in self._slide_list.rows:
            self._review.open_row(self._saved.slide_id)
        else:
            self._review.open_neighbour(1)

    def _restore_view(self, slide_id: str) -> None:
        saved, self._saved = self._saved, None
        if saved and saved.slide_id == slide_id:
            self._camera.center, self._camera.zoom = saved.centre, saved.zoom
        self._save_position()
