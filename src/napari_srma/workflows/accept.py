"""Accepting a saved result that the quality check has marked for review."""

from pathlib import Path

from napari_srma.io.results.result_directory import find_result_directory, read_summary
from napari_srma.workflows.save import edit_result_directory


def accept_result(path: str | Path, *, accepted: bool = True) -> None:
    """Record that the user has reviewed a saved result, so that nothing is withheld from it.

    Args:
        path: A result directory, or its summary.json. If it is in a study, the study's table and
            reports are updated.
        accepted: False withdraws the acceptance.

    Raises:
        InputError: `path` is not a saved result, or cannot be written.
    """
    directory = find_result_directory(Path(path)) or Path(path)
    with edit_result_directory(directory, read_summary(directory).get_slide_id()) as store:
        store.save_acceptance(accepted)
