"""Saving a result so that the study around its directory, if there is one, follows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_srma.core.maps import Segmentation
from napari_srma.io.results.saving import save_results
from napari_srma.slides.slide import Slide
from napari_srma.study.slide_store import SlideStore
from napari_srma.study.study import Study


@contextmanager
def edit_result_directory(directory: Path, slide_id: str) -> Iterator[SlideStore]:
    """Yield the locked store of `directory`. If it is in a study, refresh that afterwards."""
    directory = directory.resolve()
    study, store = Study.find_for_result(directory), SlideStore(directory, slide_id)
    with store.lock():
        if study and store.is_measured:  # Saving deletes the report, which must then be rebuilt.
            store.enable_measuring()
        yield store
    if study:
        from napari_srma.workflows.cohort.refresh import refresh_study

        refresh_study(Study(study.directory), verify=True)  # Reopening indexes a new directory.


def save_result(
    result: Segmentation, folder: str | Path, slide: Slide | None = None, *, overwrite: bool = False
) -> None:
    """Save `result` with all of its exports, so that `load_result` can reopen it.

    Args:
        result: The result to save, including its corrections.
        folder: The result directory. Files in it that are not part of a result are preserved. If
            it is in a study, the study's table, scores and report are updated.
        slide: The slide to draw under the map in overview.png.
        overwrite: Replace a different result, which is moved to the directory's history.

    Raises:
        ResultExistsError: `folder` holds a different result and `overwrite` is false.
        InputError: `folder` cannot be written.
    """
    with edit_result_directory(Path(folder), result.record.get_slide_id()):
        save_results({Path(folder): result}, slide, overwrite=overwrite)
