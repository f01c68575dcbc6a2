"""Loading and saving the user's work: maps, corrections, outlines and new models."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError
from napari_srma.core.maps import Segmentation
from napari_srma.io.results.history import HistoryEntry, list_history
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.slides.slide import Slide
from napari_srma.study.catalogue import SlideCatalogue

type CandidateKind = Literal["adapted", "annotated"]


class SavedWorkMixin(SlideCatalogue):
    def load_map(self, slide_id: str) -> Segmentation | None:
        with self.open_store(slide_id) as store:
            return store.load_map()

    def save_map(
        self,
        slide_id: str,
        result: Segmentation,
        slide: Slide | None = None,
        *,
        taught_model: bytes | None = None,
        merge_corrections: bool = False,
    ) -> Segmentation:
        """Replace the slide's map with the prediction of `result`, and return it as corrected.

        The stored corrections are kept. With `merge_corrections`, those of `result` are added.
        """
        if result.record.slide_id not in {"", slide_id}:
            raise InputError(f"The map is of {result.record.slide}, which is another slide.")
        corrections = result.get_corrections() if merge_corrections else None
        with self.open_store(slide_id) as store, suppress(InputError):  # Damaged maps are replaced.
            current = store.load_map()
            if current and not corrections and current.has_same_prediction(result):
                return current
        with self.edit_slide(slide_id) as store:
            if corrections:
                empty = Corrections.create_empty(corrections.grid, corrections.classes)
                store.save_corrections_change(empty, corrections, "Corrections before an import")
            store.enable_measuring()
            saved = store.save_map(result, slide, taught_model=taught_model)
            self._update(slide_id, reason="", is_edited=saved.is_edited)
        return saved

    def load_taught_model(self, slide_id: str) -> bytes | None:
        with self.open_store(slide_id) as store:
            return store.load_taught_model()

    def load_corrections(self, slide_id: str) -> Corrections | None:
        with self.open_store(slide_id) as store:
            return store.load_corrections()

    def save_corrections_change(
        self,
        slide_id: str,
        before: Corrections,
        after: Corrections,
        *,
        history_description: str = "",
    ) -> None:
        """Store the change from `before` to `after`. With a description, archive the old state."""
        with self.edit_slide(slide_id) as store:
            corrections = store.save_corrections_change(before, after, history_description)
            self._update(slide_id, is_edited=bool(corrections))

    def load_outlines(self, slide_id: str) -> MeasurementOutlines:
        with self.open_store(slide_id) as store:
            return store.load_outlines()

    def save_outlines(self, slide_id: str, outlines: MeasurementOutlines) -> None:
        with self.edit_slide(slide_id) as store:
            store.save_outlines(outlines)

    def list_history(self, slide_id: str) -> list[HistoryEntry]:
        return list_history(self._require_row(slide_id).directory)

    def restore_history(self, slide_id: str, entry_id: str) -> None:
        with self.open_linked_slide(slide_id) as slide, self.edit_slide(slide_id) as store:
            store.restore_history(entry_id, slide)
            self._update(slide_id, is_edited=bool(store.load_corrections()))

    def _get_candidate_path(self, kind: CandidateKind) -> Path:
        return self._private_directory / f"{kind}.safetensors"

    def save_candidate_model(
        self, kind: CandidateKind, model_path: Path, metadata: dict[str, Any]
    ) -> None:
        """Copy a new model that is not yet kept or discarded. It replaces any other of `kind`."""
        with write_atomically(self._get_candidate_path(kind)) as temporary_path:
            shutil.copyfile(model_path, temporary_path)
            # A crash must not leave the new file with the verdict on the previous one.
            self.set_state(f"{kind}_model", None)
        self.set_state(f"{kind}_model", metadata)

    def load_candidate_model(self, kind: CandidateKind) -> tuple[Path, dict[str, Any]] | None:
        path, metadata = self._get_candidate_path(kind), self.get_state(f"{kind}_model")
        return (path, metadata) if metadata is not None and path.exists() else None

    def discard_candidate_model(self, kind: CandidateKind) -> None:
        self.set_state(f"{kind}_model", None)
        self._get_candidate_path(kind).unlink(missing_ok=True)
