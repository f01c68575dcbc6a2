"""`napari-srma report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_srma.cli.options import OverwriteOption
from napari_srma.cli.terminal import print_warning, show_progress_bar


def run_report(
    study: Annotated[Path, Argument(help="A study: the directory with cohort.csv.")],
    out: Annotated[
        list[Path] | None,
        Option(
            help="A .pdf or .html file. Unset: cohort-report.html in the study, "
            "which then follows every edit."
        ),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a study's report: its table, distributions and thumbnails."""
    from napari_srma.workflows.cohort.study_report import export_study_report

    paths: list[Path | None] = [*out] if out else [None]
    for path in paths:
        with show_progress_bar() as progress:
            written_path = export_study_report(study, path, overwrite=overwrite, progress=progress)
        print_warning(f"Wrote {written_path}.")
