"""A study's rows, review state and settings, and access to each slide's files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from PIL import Image

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.slides.reader import open_slide
from napari_srma.slides.scene_paths import get_file_path
from napari_srma.slides.slide import Slide
from napari_srma.study.index import (
    STUDY_DIRECTORY_NAME,
    StudyIndex,
)
from napari_srma.study.rows import ReviewStatus, SlideRow
from napari_srma.study.slide_store import SlideStore

_THUMBNAIL_PX = 128


class SlideCatalogue:
    """The part of `Study` that its other parts build on."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).resolve()
        self._private_directory = self.directory / STUDY_DIRECTORY_NAME
        self._index = StudyIndex(self.directory)

    def list_rows(self, since_revision: int = 0) -> list[SlideRow]:
        """List the rows that changed after `since_revision`, by name."""
        with self._index.read() as transaction:
            return transaction.list_rows("revision > ?", since_revision)

    def list_missing_slides(self) -> list[SlideRow]:
        return [
            row
            for row in self.list_rows()
            if row.path is None or not get_file_path(row.path).exists()
        ]

    def list_slide_ids(self) -> list[str]:
        with self._index.read() as transaction:
            return [slide_id for (slide_id,) in transaction.execute("SELECT slide_id FROM slides")]

    def get_row(self, slide_id: str) -> SlideRow | None:
        with self._index.read() as transaction:
            return next(iter(transaction.list_rows("slide_id = ?", slide_id)), None)

    def _require_row(self, slide_id: str) -> SlideRow:
        if row := self.get_row(slide_id):
            return row
        raise InputError(f"The study {self.directory.name} has no slide {slide_id}. Add it first.")

    def get_revision(self) -> int:
        """Return a counter that increases whenever any process changes a row."""
        with self._index.read() as transaction:
            return transaction.get_revision()

    def _update(self, slide_id: str, **values: object) -> None:
        with self._index.write() as transaction:
            transaction.update_slide(slide_id, **values)

    def set_review_status(self, slide_id: str, status: ReviewStatus) -> None:
        if status not in (statuses := get_args(ReviewStatus.__value__)):
            raise InputError(f"`status` must be one of {statuses}; got {status!r}.")
        self._update(self._require_row(slide_id).slide_id, review_status=status)

    def set_note(self, slide_id: str, note: str) -> None:
        self._update(self._require_row(slide_id).slide_id, note=note)

    @contextmanager
    def open_linked_slide(self, slide_id: str) -> Iterator[Slide | None]:
        """Open the slide, or yield None if its file is missing, unreadable or another slide."""
        path, slide = self._require_row(slide_id).path, None
        with suppress(InputError):
            slide = open_slide(path) if path else None
        try:
            yield slide if slide and slide.fingerprint == slide_id else None
        finally:
            if slide:
                slide.close()

    def load_thumbnail(self, slide_id: str) -> bytes | None:
        """Return a JPEG of the slide, or None if it cannot be read. The first call opens it."""
        path = self._private_directory / "thumbnails" / f"{slide_id}.jpg"
        if path.exists():
            return path.read_bytes()
        with self.open_linked_slide(slide_id) as slide:
            if slide is None:
                return None
            grid = Grid.from_slide_size(slide.size, max(slide.size) / _THUMBNAIL_PX)
            buffer = io.BytesIO()
            Image.fromarray(slide.read(grid)).save(buffer, "JPEG", quality=85)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())
        return buffer.getvalue()

    @contextmanager
    def open_store(self, slide_id: str) -> Iterator[SlideStore]:
        """Lock the slide, and yield its files."""
        store = SlideStore(self._require_row(slide_id).directory, slide_id)
        with store.lock():
            yield store

    @contextmanager
    def edit_slide(self, slide_id: str) -> Iterator[SlideStore]:
        """As `open_store`. The row is marked as stale first, so a crash cannot hide the edit."""
        with self.open_store(slide_id) as store:
            with self._index.write() as transaction:
                transaction.update_slide(slide_id, is_stale=1)
                transaction.touch_slide(slide_id)
            yield store

    def get_state(self, key: str, default: Any = None) -> Any:
        with self._index.read() as transaction:
            return transaction.get_state(f"user:{key}", default)

    def set_state(self, key: str, value: Any) -> None:
        """Store the JSON-serialisable `value`, such as the last position."""
        with self._index.write() as transaction:
            transaction.set_state(f"user:{key}", value)
