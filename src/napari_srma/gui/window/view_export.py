"""The toolbar's "Export view…" command."""

from functools import cache, partial

from napari.utils.notifications import show_info, show_warning
from qtpy.QtWidgets import QWidget

from napari_srma.core.errors import InputError
from napari_srma.core.text import sanitise_file_stem
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.widgets.dialogs import ask_confirmation, ask_save_target
from napari_srma.gui.window.view_capture import capture_view
from napari_srma.reports.view_figure import write_figure

_SUFFIX_BY_FILTER = {
    "PNG image (*.png)": ".png",
    "TIFF image (*.tif)": ".tif",
    "JPEG image (*.jpg)": ".jpg",
    "PDF (*.pdf)": ".pdf",
}


def export_view(parent: QWidget, context: ViewerContext) -> None:
    """Ask for a file, and write the current view to it in the background."""
    try:
        name, build_figure = capture_view(context)
    except InputError as error:
        show_warning(str(error))
        return
    default_name = f"{sanitise_file_stem(name)} view"
    target = ask_save_target(parent, "Export view", default_name, _SUFFIX_BY_FILTER)
    if target is None:
        return
    job, get_figure = JobRunner(context.session.scheduler), cache(build_figure)

    def show_status() -> None:
        if job.status.message:
            (show_warning if job.status.is_warning else show_info)(job.status.message)

    job.changed.connect(show_status)
    job.submit_save(
        lambda overwrite: write_figure(target.path, get_figure(), overwrite=overwrite),
        target.path,
        partial(ask_confirmation, parent),
    )
