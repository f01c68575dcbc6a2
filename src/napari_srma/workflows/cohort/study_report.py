"""Exporting a study's report."""

from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.reports.rendering import DOCUMENT_SUFFIXES
from napari_srma.study.report import STUDY_REPORT_FILENAME, write_study_report
from napari_srma.study.study import Study, is_study_directory
from napari_srma.workflows.cohort.refresh import refresh_study


def export_study_report(
    study: Study | str | Path,
    path: str | Path | None = None,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Bring a study's figures up to date, and write its table, distributions and thumbnails.

    Args:
        study: A study, or its directory.
        path: A self-contained .pdf or .html file. By default, cohort-report.html in the study,
            which is then rewritten after every edit, and needs the study for its thumbnails.
        overwrite: Replace an existing file with different content.
        progress: Receives updates, and can cancel the job.

    Returns:
        The path of the report.

    Raises:
        ResultExistsError: `path` has different content and `overwrite` is false.
        InputError: `study` is no study, the extension is unsupported, or a file cannot be written.
        Cancelled: `progress` was cancelled.
    """
    if not isinstance(study, Study):
        if not is_study_directory(Path(study)):
            raise InputError(
                f"{study} holds no study. Give the directory with cohort.csv. "
                "For the report of one slide, use measure."
            )
        study = Study(study)
    path = Path(path) if path else study.directory / STUDY_REPORT_FILENAME
    if path.suffix.lower() not in DOCUMENT_SUFFIXES:
        raise InputError(f"Cannot export {path}. Use .pdf or .html.")
    progress = progress or Progress()
    refresh_study(study, progress, verify=True)
    write_study_report(study, path, progress, overwrite=overwrite)
    return path
