"""Loading the thumbnails of the rows that are in view."""

from collections import deque
from contextlib import suppress
from functools import partial

from psygnal import Signal

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session

_MAX_QUEUE_LENGTH = 40


class ThumbnailController(Controller):
    """Serves the latest requests first, so that scrolling past rows does not open their slides."""

    thumbnail_loaded = Signal(str, bytes)
    """A slide's id and its JPEG, which is empty if the slide cannot be read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._job = self.create_job()
        self._queue: deque[str] = deque(maxlen=_MAX_QUEUE_LENGTH)
        self._loading_id: str | None = None

    def request_thumbnail(self, slide_id: str) -> None:
        if slide_id != self._loading_id and slide_id not in self._queue:
            self._queue.append(slide_id)
            self._load_next_thumbnail()

    def _load_next_thumbnail(self) -> None:
        if self._loading_id is not None or not self._queue:
            return
        slide_id = self._loading_id = self._queue.pop()

        def run_task(_: Progress) -> bytes | None:
            with suppress(InputError):  # The row's status gives the cause.
                return self.session.study_link.get_study().load_thumbnail(slide_id)
            return None

        self._job.submit_request(
            run_task, partial(self._publish_thumbnail, slide_id), on_error=self._skip_thumbnail
        )

    def _skip_thumbnail(self, error: Exception) -> None:
        self._job.report_error(error)
        self._publish_thumbnail(self._loading_id or "", None)

    def _publish_thumbnail(self, slide_id: str, jpeg: bytes | None) -> None:
        self._loading_id = None
        self.thumbnail_loaded.emit(slide_id, jpeg or b"")
        self._load_next_thumbnail()
