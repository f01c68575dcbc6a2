"""A study's report, and the cache of thumbnails with which an edit redraws only its own slide."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import BACKGROUND_CLASS, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.reports.rendering import write_document
from napari_srma.reports.study_report import StudyEntry, build_study_report
from napari_srma.study.index import STUDY_DIRECTORY_NAME
from napari_srma.study.rows import SlideRow
from napari_srma.study.slide_store import acquire_lock
from napari_srma.study.study import Study

STUDY_REPORT_FILENAME = "cohort-report.html"
_CACHE_DIRECTORY = f"{STUDY_DIRECTORY_NAME}/report"
_CELL_SIZE_PX, _GAP_PX = (128, 96), 4
_MAP_SIDE_PX = 512
_MAP_OPACITY = 0.75


class _Thumbnail(BaseModel, frozen=True):
    revision: int
    """The `SlideRow.revision` that it was drawn at."""
    has_slide: bool
    has_map: bool

    @property
    def exists(self) -> bool:
        return self.has_slide or self.has_map


class _CacheIndex(BaseModel):
    """The content of .study/report/index.json."""

    format_version: Literal[1] = 1
    thumbnails: dict[str, _Thumbnail] = {}
    """By `slide_id`."""
    classes: dict[str, TissueClass] = {}
    """The colours of all thumbnails, by code, so that one legend holds for every model."""
    report_revision: int | None = None
    """The study's revision in cohort-report.html, or None if that was never written."""


def _get_index_path(study: Study) -> Path:
    return study.directory / _CACHE_DIRECTORY / "index.json"


def _get_thumbnail_url(slide_id: str) -> str:
    return f"{_CACHE_DIRECTORY}/{slide_id}.jpg"


def _read_index(study: Study) -> _CacheIndex:
    with suppress(OSError, ValueError):  # The cache is then rebuilt.
        return _CacheIndex.model_validate_json(_get_index_path(study).read_bytes())
    return _CacheIndex()


def _write_index(study: Study, index: _CacheIndex) -> None:
    with write_atomically(_get_index_path(study)) as temporary_path:
        temporary_path.write_text(index.model_dump_json(), "utf-8")


def _draw_map(result: Segmentation, image: Image.Image | None, index: _CacheIndex) -> Image.Image:
    """Draw `result` on `image`, which covers the slide, and add its classes to `index`."""
    labels, palette = result.labels, np.zeros((256, 4), np.uint8)
    for value, tissue_class in labels.classes.get_classes_by_value().items():
        if tissue_class.code != BACKGROUND_CLASS.code:
            colour = index.classes.setdefault(tissue_class.code, tissue_class).colour
            palette[value] = *colour, round(255 * _MAP_OPACITY)
    view = Grid.from_max_side(result.record.slide_size, _MAP_SIDE_PX)
    overlay = Image.fromarray(palette[labels.values[labels.grid.get_nearest_indices(view)]])
    composite = image.resize(overlay.size) if image else Image.new("RGB", overlay.size, "white")
    composite.paste(overlay, mask=overlay)
    return composite


def _write_thumbnail(study: Study, row: SlideRow, index: _CacheIndex) -> None:
    """Draw the slide beside its map, as far as they can be read, and record that in `index`."""
    image = map_image = None
    with suppress(InputError):  # The row gives the reason.
        if jpeg := study.load_thumbnail(row.slide_id):
            image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    with suppress(InputError):
        if row.status == "done" and (result := study.load_map(row.slide_id)):
            map_image = _draw_map(result, image, index)
    thumbnail = _Thumbnail(
        revision=row.revision, has_slide=image is not None, has_map=map_image is not None
    )
    if thumbnail.exists:
        width, height = _CELL_SIZE_PX
        canvas = Image.new("RGB", (2 * width + _GAP_PX, height), "white")
        for x, part in (0, image), (width + _GAP_PX, map_image):
            if part is not None:
                canvas.paste(ImageOps.pad(part, _CELL_SIZE_PX, color="white"), (x, 0))
        with write_atomically(study.directory / _get_thumbnail_url(row.slide_id)) as temporary_path:
            canvas.save(temporary_path, "JPEG", quality=80, subsampling=0)
    index.thumbnails[row.slide_id] = thumbnail


def _update_thumbnails(
    study: Study, rows: list[SlideRow], index: _CacheIndex, progress: Progress, verify: bool
) -> None:
    """Redraw the thumbnails of the rows that changed. A cancelled job keeps what it has drawn."""

    def is_outdated(row: SlideRow) -> bool:
        thumbnail = index.thumbnails.get(row.slide_id)
        if thumbnail is None or thumbnail.revision != row.revision:
            return True
        path = _get_thumbnail_url(row.slide_id)
        return verify and not (thumbnail.has_slide and (study.directory / path).exists())

    outdated_rows = list(filter(is_outdated, rows))
    progress.start_stage("Drawing the thumbnails", len(outdated_rows))
    try:
        for row in outdated_rows:
            _write_thumbnail(study, row, index)
            progress.advance()
    finally:
        _write_index(study, index)


def _create_entry(row: SlideRow, thumbnail: bytes | str | None) -> StudyEntry:
    remarks = row.reason, row.quality_reasons, row.columns.get("not_measured"), row.note
    return StudyEntry(
        name=row.name,
        status=row.status,
        review_status=row.review_status,
        quality=row.quality,
        remarks=[str(remark) for remark in remarks if remark],
        columns=row.columns,
        thumbnail=thumbnail,
    )


def write_study_report(
    study: Study, path: Path, progress: Progress, *, overwrite: bool, verify: bool = True
) -> None:
    """Write the report of the rows as they are.

    The study's own cohort-report.html links to the cached thumbnails. Any other file embeds them.
    With `verify`, thumbnails that are missing, or whose slide was unreadable, are drawn again.
    """
    is_linked = path.resolve() == study.directory / STUDY_REPORT_FILENAME
    with acquire_lock(study.directory, "report"):
        index, revision, rows = _read_index(study), study.get_revision(), study.list_rows()
        _update_thumbnails(study, rows, index, progress, verify)
        progress.start_stage("Writing the report")

        def get_thumbnail(slide_id: str) -> bytes | str | None:
            if not index.thumbnails[slide_id].exists:
                return None
            url = _get_thumbnail_url(slide_id)
            return url if is_linked else (study.directory / url).read_bytes()

        is_own_file = is_linked and index.report_revision is not None
        with write_atomically(path, overwrite=overwrite or is_own_file) as temporary_path:
            entries = [_create_entry(row, get_thumbnail(row.slide_id)) for row in rows]
            write_document(temporary_path, build_study_report(entries, [*index.classes.values()]))
        if is_linked:
            index.report_revision = revision
            _write_index(study, index)


def update_study_report(study: Study, progress: Progress) -> None:
    """Rewrite the study's cohort-report.html, if it has one and a row has changed since."""
    path = study.directory / STUDY_REPORT_FILENAME
    if path.exists() and _read_index(study).report_revision not in {None, study.get_revision()}:
        write_study_report(study, path, progress, overwrite=True, verify=False)
