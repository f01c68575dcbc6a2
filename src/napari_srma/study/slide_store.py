"""One slide's saved work: its result directory, under a lock. Workers use it without the index."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from napari_srma.core.atomic_write import remove_temporary_files, write_atomically
from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError, ResultExistsError
from napari_srma.core.maps import Segmentation
from napari_srma.io.results import result_directory as files
from napari_srma.io.results.corrections import read_corrections, write_corrections
from napari_srma.io.results.history import (
    ENTRY_FILENAME,
    archive_files,
    get_entry_directory,
    list_entry_files,
    list_history,
)
from napari_srma.io.results.measurement_outlines import (
    MeasurementOutlines,
    read_outlines,
    write_outlines,
)
from napari_srma.io.results.saving import archive_corrections, save_results
from napari_srma.slides.slide import Slide
from napari_srma.study import ground_truth
from napari_srma.study.index import STUDY_DIRECTORY_NAME, find_study_directory

_VERSIONED_FILENAMES = (
    files.SUMMARY_FILENAME,
    files.AUTOSAVE_FILENAME,
    files.OUTLINES_FILENAME,
    ground_truth.DRAWN_TRUTH_FILENAME,
    files.COMPARISON_FILENAME,
    f"{files.HEATMAP_DIRECTORY_NAME}/{files.COMPARISON_FILENAME}",
)


@contextmanager
def acquire_lock(study_directory: Path, name: str) -> Iterator[None]:
    """Hold the study's re-entrant lock `name`. The system releases it if the process dies."""
    path = (study_directory / STUDY_DIRECTORY_NAME / "locks" / f"{name}.lock").resolve()
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(FileLock(path, is_singleton=True))
        except OSError as error:
            raise InputError(f"Cannot write {study_directory}: {error.strerror}.") from error
        yield


@dataclass(frozen=True)
class SlideStore:
    """Every method expects the caller to hold `lock()`."""

    directory: Path
    slide_id: str

    @property
    def _is_in_study(self) -> bool:
        return find_study_directory(self.directory) is not None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the slide if its directory is in a study, and finish any interrupted save."""
        with ExitStack() as exit_stack:
            if study_directory := find_study_directory(self.directory):
                exit_stack.enter_context(acquire_lock(study_directory, self.slide_id))
            files.finish_interrupted_save(self.directory)
            yield

    def get_work_version(self) -> str:
        """Return a token that changes with each file that the slide's row is derived from."""
        versions = []
        for filename in _VERSIONED_FILENAMES:
            with suppress(OSError):
                file_stat = (self.directory / filename).stat()
                versions.append(f"{filename}:{file_stat.st_mtime_ns}:{file_stat.st_size}")
        return " ".join(versions)

    def read_summary(self) -> files.ResultSummary | None:
        """Return the summary of the saved map, or None if it is missing or damaged."""
        with suppress(InputError):
            return files.read_summary(self.directory)
        return None

    def load_map(self) -> Segmentation | None:
        if not (self.directory / files.SUMMARY_FILENAME).exists():
            return None
        result = files.load_result(self.directory)
        if result.record.slide_id not in {"", self.slide_id}:
            raise InputError(
                f"{self.directory} holds a map of another slide, {result.record.slide}. "
                "Segment the slide again, and replace it."
            )
        return result

    def _get_taught_model_path(self, sha256: str) -> Path:
        return self.directory / f"taught-{sha256[:12]}.safetensors"

    def load_taught_model(self) -> bytes | None:
        summary = self.read_summary()
        path = self._get_taught_model_path(summary.model_sha256) if summary else None
        return path.read_bytes() if path and path.exists() else None

    def save_map(
        self,
        result: Segmentation,
        slide: Slide | None,
        *,
        overwrite: bool = True,
        taught_model: bytes | None = None,
    ) -> Segmentation:
        """Save the prediction of `result` with the stored corrections, and return that map.

        Raises `ResultExistsError` if a complete, different map exists and `overwrite` is false.
        """
        if not result.record.heatmap:
            self._move_heatmaps_to_subdirectory()
        if not overwrite:
            self._check_replaceable(result)
        corrections = self.load_corrections()
        if corrections is None and slide is not None:
            corrections = files.load_slide_corrections(self.directory, slide)
        record = result.record.model_copy(update={"slide_id": self.slide_id})
        result = replace(result, record=record).apply_corrections(corrections)
        result = files.inherit_acceptance(result, self.directory)
        if taught_model:
            path = self._get_taught_model_path(hashlib.sha256(taught_model).hexdigest())
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(taught_model)
        if self.is_measured:  # Saving deletes the report, so record that it must be rebuilt.
            self.enable_measuring()
        remove_temporary_files(self.directory)
        save_results({self.directory: result}, slide, overwrite=True)
        return result

    def save_acceptance(self, is_accepted: bool) -> None:
        """Record whether the user accepts the saved map despite its quality check."""
        files.write_acceptance(self.directory, is_accepted)

    @property
    def heatmap_directory(self) -> Path:
        """The directory for heatmaps: a subdirectory if the slide has a tissue map."""
        summary = self.read_summary()
        has_map = summary is not None and summary.heatmap is None
        return self.directory / files.HEATMAP_DIRECTORY_NAME if has_map else self.directory

    def _list_heatmap_paths(self) -> list[Path]:
        directory = self.heatmap_directory
        if not (directory / files.COMPARISON_FILENAME).exists():
            return []
        filenames = {*files.RESULT_FILENAMES, files.RECORD_FILENAME}
        filenames -= {files.OUTLINES_FILENAME, files.AUTOSAVE_FILENAME}
        return [
            path
            for path in directory.iterdir()
            if path.name in filenames or files.find_result_directory(path) == path
        ]

    def _move_heatmaps_to_subdirectory(self) -> None:
        target = self.directory / files.HEATMAP_DIRECTORY_NAME
        if self.heatmap_directory != target and not target.exists():
            for path in self._list_heatmap_paths():
                target.mkdir(exist_ok=True)
                path.rename(target / path.name)

    def _check_replaceable(self, result: Segmentation) -> None:
        if not (self.directory / files.SUMMARY_FILENAME).exists():
            return
        summary = self.read_summary()
        if summary is None or not summary.matches_slide(result.record, self.slide_id):
            raise ResultExistsError(self.directory)
        try:
            saved = files.load_result(self.directory)
        except InputError:  # A damaged map is replaced. Its files go to the history.
            return
        if not (saved.record.unreadable_tiles or saved.has_same_prediction(result)):
            raise ResultExistsError(self.directory)

    def load_corrections(self) -> Corrections | None:
        corrections = files.load_result_corrections(self.directory, self.slide_id)
        if corrections is None and self._is_in_study:
            summary = self.read_summary()
            if summary and summary.edited and not summary.slide_id:  # From before version 0.4.
                return files.load_result(self.directory).get_corrections() or None
        return corrections

    def save_corrections(self, corrections: Corrections, history_description: str = "") -> None:
        """Replace all corrections. The old ones are archived if described, or if none remain."""
        if (history_description or not corrections) and self.load_corrections():
            archive_corrections(self.directory, history_description or "Erased corrections")
        with write_atomically(self.directory / files.AUTOSAVE_FILENAME) as temporary_path:
            write_corrections(temporary_path, corrections, self.slide_id)

    def save_corrections_change(
        self, before: Corrections, after: Corrections, history_description: str = ""
    ) -> Corrections:
        """Store only the change from `before` to `after`, preserving edits made elsewhere."""
        stored = self.load_corrections() or Corrections.create_empty(after.grid, after.classes)
        updated = stored.apply_change(before, after)
        self.save_corrections(updated, history_description)
        return updated

    @property
    def is_measured(self) -> bool:
        filenames = files.OUTLINES_FILENAME, files.MEASUREMENTS_FILENAME, files.REPORT_FILENAME
        return any((self.directory / filename).exists() for filename in filenames)

    def enable_measuring(self) -> None:
        if not (self.directory / files.OUTLINES_FILENAME).exists():
            self.save_outlines(MeasurementOutlines())

    def load_outlines(self) -> MeasurementOutlines:
        return read_outlines(self.directory / files.OUTLINES_FILENAME)

    def save_outlines(self, outlines: MeasurementOutlines) -> None:
        path = self.directory / files.OUTLINES_FILENAME
        if (
            not path.exists()
        ):  # Version 0.4.0 did not save the outlines that a report was made with.
            report_path = self.directory / files.REPORT_FILENAME
            archive_files(self.directory, [report_path], "report", "Earlier report")
        elif not outlines.contains(self.load_outlines()):
            archive_files(self.directory, [path], "outlines", "Earlier outlines")
        write_outlines(path, outlines)

    def archive_heatmaps(self) -> None:
        """Move the slide's heatmaps to its history."""
        paths = self._list_heatmap_paths()
        archive_files(self.directory, paths, "heatmaps", "Earlier heatmaps")
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def restore_history(self, entry_id: str, slide: Slide | None) -> None:
        """Make a history entry current. What it replaces becomes a new entry."""
        entries = {entry.entry_id: entry for entry in list_history(self.directory)}
        if entry_id not in entries:
            raise InputError(f"The history of {self.directory.name} has no entry {entry_id!r}.")
        entry = entries[entry_id]
        paths = list_entry_files(self.directory, entry)
        if entry.kind == "map":
            archived = SlideStore(get_entry_directory(self.directory, entry), self.slide_id)
            self.save_map(archived.load_map() or files.load_result(archived.directory), slide)
        elif entry.kind == "corrections":
            corrections, slide_id = read_corrections(paths[0])
            if slide_id != self.slide_id:
                raise InputError(f"The corrections in {entry_id} are of another slide.")
            self.save_corrections(corrections, "Corrections before a restore")
        elif entry.kind == "heatmaps":
            self.archive_heatmaps()
            shutil.copytree(
                paths[0].parent,
                self.heatmap_directory,
                dirs_exist_ok=True,
                ignore=shutil.ignore_patterns(ENTRY_FILENAME),
            )
        else:
            targets = [self.directory / path.name for path in paths]
            archive_files(self.directory, targets, entry.kind, f"Before a restore: {entry.kind}")
            for path, target in zip(paths, targets, strict=True):
                with write_atomically(target) as temporary_path:
                    shutil.copyfile(path, temporary_path)
