"""The active slide's annotations: loading, editing with undo, and saving to the study."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from psygnal import Signal

from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.gui.state.ground_truth import GroundTruthSelection
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.study_link import SlideReference
from napari_srma.io.annotations.drawn import Annotations, AnnotationScoring
from napari_srma.study.ground_truth import save_annotation_change
from napari_srma.study.study import Study
from napari_srma.workflows.annotations.editing import Regions
from napari_srma.workflows.annotations.importing import load_slide_annotations
from napari_srma.workflows.settings import EvaluateSettings

DEFAULT_TARGET = "TUM"
_MAX_UNDO_COUNT = 200


@dataclass(eq=False)
class _AnnotationWriter:
    """Writes the change from `saved` to `latest`, so queued and retried writes merge into one."""

    saved: Annotations
    latest: Annotations
    archives: bool = True
    """Whether the next write first copies the stored annotations to the history."""

    def write_change(self, study: Study, slide_id: str) -> None:
        latest = self.latest
        if latest is not self.saved:
            with study.edit_slide(slide_id) as store:
                save_annotation_change(store.directory, self.saved, latest, archives=self.archives)
            self.saved, self.archives = latest, False


class AnnotationController(Controller):
    """Publishes the annotations as the session's ground truth. It lives as long as the viewer."""

    regions_changed = Signal()
    settings_changed = Signal()
    loaded = Signal()
    """The active slide's annotations can now be edited."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.annotations = Annotations()
        self.settings = EvaluateSettings(target=DEFAULT_TARGET)
        """How the annotations are scored. `origin` applies only to imports."""
        self.load_job = self.create_job()
        self._entry: SlideEntry | None = None
        self._reference: SlideReference | None = None
        self._writer: _AnnotationWriter | None = None
        self._undo_stack: deque[Regions] = deque(maxlen=_MAX_UNDO_COUNT)
        self._redo_stack: list[Regions] = []
        self.connect(session.active_slide_changed, self._follow_session)
        self.connect(session.active_result_changed, self._follow_session)
        self.connect(session.study_link.study_changed, self._load_annotations)
        self.connect(session.work_restored, self._reset_annotations)
        self._follow_session()

    @property
    def regions(self) -> Regions:
        return self.annotations.regions

    @property
    def classes(self) -> ClassSet:
        """The classes of the slide's last tissue map, or else the bundled model's."""
        maps = [result for result in self.session.results if not result.is_heatmap_mask]
        return maps[-1].uncalibrated.labels.classes if maps else COLORECTAL_CLASSES

    @property
    def is_editable(self) -> bool:
        return self._writer is not None

    @property
    def can_undo(self) -> bool:
        return self.is_editable and bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        return self.is_editable and bool(self._redo_stack)

    def edit_regions(self, regions: Regions, *, archives: bool = False) -> None:
        """Replace the regions as one undoable step. `archives` adds the old to the history."""
        if self._writer is not None and regions is not self.regions:
            self._writer.archives |= archives
            self._undo_stack.append(self.regions)
            self._redo_stack.clear()
            self._commit_regions(regions)

    def undo_edit(self) -> None:
        if self.can_undo:
            self._redo_stack.append(self.regions)
            self._commit_regions(self._undo_stack.pop())

    def redo_edit(self) -> None:
        if self.can_redo:
            self._undo_stack.append(self.regions)
            self._commit_regions(self._redo_stack.pop())

    def update_settings(self, **options: Any) -> None:
        """Change fields of `EvaluateSettings`. Those of `AnnotationScoring` are saved."""
        self.settings = self.settings.with_options(**options)
        scoring = AnnotationScoring(**dict(self.settings))
        if scoring != self.annotations.scoring:
            self.annotations = replace(self.annotations, scoring=scoring)
            if self.regions:
                self._submit_write()
        self._publish_ground_truth()
        self.settings_changed.emit()

    def _commit_regions(self, regions: Regions) -> None:
        self.annotations = replace(self.annotations, regions=regions)
        self._submit_write()
        self._emit_regions_changed()

    def _submit_write(self) -> None:
        if self._writer and self._reference:
            self._writer.latest = self.annotations
            link = self.session.study_link
            link.submit_slide_write(self._reference, self._writer, self._writer.write_change)

    def _emit_regions_changed(self) -> None:
        self._publish_ground_truth()
        self.regions_changed.emit()
        self.emit_changed()

    def _publish_ground_truth(self) -> None:
        selection = None
        if self.regions:
            settings = self.settings.with_options(origin=None)
            selection = GroundTruthSelection(self.annotations.to_outlines(), settings)
        self.session.set_ground_truth(selection)

    def _follow_session(self) -> None:
        entry = self.session.active_slide if self.session.slide else None
        if entry is not self._entry:
            self._entry = entry
            self._reset_annotations()
        elif entry and entry.reference != self._reference:  # The slide may be in another study now.
            self._load_annotations()
        elif self.regions and self.session.ground_truth is None:
            self._publish_ground_truth()

    def _reset_annotations(self) -> None:
        self._writer = None
        self._undo_stack.clear()
        self._redo_stack.clear()
        self.annotations = replace(self.annotations, regions=())
        # These two describe one slide's annotations, whereas a class table serves many slides.
        self.update_settings(unannotated_negative=False, complex_stroma=False)
        self._load_annotations()
        self._emit_regions_changed()

    def _load_annotations(self) -> None:
        self.load_job.discard_requests()
        entry, self._writer = self._entry, None
        if entry is None or entry.slide is None:
            return
        self._reference = entry.reference
        read = self.session.study_link.create_reader(
            self._reference, partial(load_slide_annotations, slide=entry.slide)
        )
        self.load_job.submit_request(lambda _: read(), self._set_loaded_annotations)

    def _set_loaded_annotations(self, reply: tuple[Annotations, Annotations] | None) -> None:
        saved, effective = reply or (Annotations(), Annotations())
        self._writer = _AnnotationWriter(saved, saved)
        if not effective.regions:
            if self.regions:  # The slide has moved to a study that lacks them.
                self._submit_write()
        elif effective != self.annotations:
            self._undo_stack.clear()
            self._redo_stack.clear()
            self.annotations = effective
            self.update_settings(**dict(effective.scoring))
            self._emit_regions_changed()
        self.loaded.emit()
        self.emit_changed()
