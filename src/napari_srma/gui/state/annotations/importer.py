"""Importing annotation files and napari layers into the active slide's annotations."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path

from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.progress import Progress
from napari_srma.gui.state.annotations.controller import AnnotationController
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.formatting import join_sentences
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.workflows.annotations.editing import Regions
from napari_srma.workflows.annotations.importing import ImportedRegions, convert_to_regions


class ImportMode(Enum):
    ADD = auto()
    REPLACE = auto()


type ModeChooser = Callable[[str], ImportMode | None]
"""Asks the user a question, and returns None if they cancel."""


@dataclass(kw_only=True)
class _Import:
    read_truth: Callable[[], GroundTruth]
    choose_mode: ModeChooser
    base_regions: Regions = ()
    result_regions: Regions | None = None
    """The annotations directly after the import."""


class AnnotationImporter(Controller):
    """Imports run in order, and each is one undoable edit."""

    def __init__(self, annotations: AnnotationController) -> None:
        super().__init__(annotations.session)
        self.job = self.create_job(clear_status_on=[self.session.active_slide_changed])
        self._annotations = annotations
        self._last_import: _Import | None = None
        self._pending_imports: list[_Import] = []
        self.connect(annotations.loaded, self._start_next_import)
        self.connect(self.session.active_slide_changed, self._discard_imports)

    def import_file(self, path: Path, choose_mode: ModeChooser) -> None:
        self.import_truth(partial(read_ground_truth, path), choose_mode)

    def import_truth(self, read_truth: Callable[[], GroundTruth], choose_mode: ModeChooser) -> None:
        """Import what `read_truth` returns. `choose_mode` is asked if the slide has annotations."""
        if self.session.slide is None:
            self.job.set_status("Open the slide first, and then its annotations.", is_warning=True)
            return
        self._pending_imports.append(_Import(read_truth=read_truth, choose_mode=choose_mode))
        self._start_next_import()

    def repeat_import(self) -> None:
        """Read the last import again with the current origin, unless it has been edited since."""
        last = self._last_import
        if last and (
            last.result_regions is None or last.result_regions is self._annotations.regions
        ):
            self._pending_imports.append(last)
            self._start_next_import()

    def _discard_imports(self) -> None:
        self._last_import, self._pending_imports = None, []
        self.job.discard_requests()

    def _start_next_import(self) -> None:
        slide, result = self.session.slide, self.session.active_result
        if self.job.is_busy or not (
            slide and self._pending_imports and self._annotations.is_editable
        ):
            return
        request = self._last_import = self._pending_imports.pop(0)
        grid = result.uncalibrated.labels.grid if result else None
        origin = self._annotations.settings.origin

        def run_task(progress: Progress) -> ImportedRegions:
            progress.start_stage("Reading the annotations")
            return convert_to_regions(request.read_truth(), slide, origin, grid)

        self.job.submit_request(
            run_task, partial(self._apply_import, request), on_error=self._report_error
        )

    def _report_error(self, error: Exception) -> None:
        self._pending_imports.clear()
        self.job.report_error(error)

    def _choose_base_regions(self, request: _Import, imported: ImportedRegions) -> Regions | None:
        """Return the regions that the import is added to, or None if the user cancels."""
        current = self._annotations.regions
        if request.result_regions is current:
            return request.base_regions
        if not current:
            return ()
        mode = request.choose_mode(
            f"The slide has {len(current)} annotations, and {imported.source} has "
            f"{len(imported.regions)}. Add the new ones, or replace the old ones?"
        )
        if mode is None or self._annotations.regions is not current:
            return None
        return current if mode is ImportMode.ADD else ()

    def _apply_import(self, request: _Import, imported: ImportedRegions) -> None:
        if not self._annotations.is_editable:  # A reload has started, and will resume the imports.
            self._pending_imports.insert(0, request)
            return
        base_regions = self._choose_base_regions(request, imported)
        if base_regions is None:
            self._last_import = None
            self.job.set_status("Nothing was imported.")
        else:
            request.base_regions = base_regions
            request.result_regions = tuple(dict.fromkeys([*base_regions, *imported.regions]))
            self._annotations.edit_regions(request.result_regions, archives=True)
            message = join_sentences(f"Imported {imported.source}.", *imported.notes)
            self.job.set_status(message, is_warning=bool(imported.notes))
        self._start_next_import()
