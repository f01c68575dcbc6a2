"""`Study`: the only reader and writer of a slide's saved work."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.io.results.corrections import get_corrections_directory, load_legacy_corrections
from napari_srma.io.results.measurement_outlines import load_legacy_outlines
from napari_srma.io.results.result_directory import RECORD_FILENAME
from napari_srma.study import migration, registration
from napari_srma.study.derived_figures import DerivedFiguresMixin
from napari_srma.study.discovery import (
    SlideIdentity,
    find_slides,
    get_slide_version,
    identify_slide,
)
from napari_srma.study.ground_truth import import_annotations
from napari_srma.study.index import find_study_directory, get_index_path
from napari_srma.study.rows import SlideRow
from napari_srma.study.saved_work import SavedWorkMixin
from napari_srma.study.table import (
    TABLE_FILENAME,
    read_table,
    record_derived_columns,
)


def is_study_directory(path: Path) -> bool:
    """Return whether `path` holds a study, or a cohort of version 0.4.0."""
    if get_index_path(path).is_file():
        return True
    if (path / TABLE_FILENAME).is_file() and any(path.glob(f"*/{RECORD_FILENAME}")):
        with suppress(InputError):  # A user's own table may have that name.
            return bool(read_table(path / TABLE_FILENAME))
    return False


def _get_default_directory() -> Path:
    return (get_corrections_directory() / "study").resolve()


class Study(SavedWorkMixin, DerivedFiguresMixin):
    """A directory of results, with one row for each slide, which is identified by its content.

    Any number of threads and processes may use it. Every write is durable when it returns, and
    marks the row as stale until `refresh_study` has recomputed it. Methods raise `InputError`.

    Args:
        directory: The study to open or create. A cohort of version 0.4.0 is migrated.
    """

    def __init__(self, directory: str | Path) -> None:
        super().__init__(directory)
        self._adopt_results()

    @classmethod
    def open_default(cls) -> "Study":
        """Open the study that holds the work on slides outside any other."""
        return cls(_get_default_directory())

    @classmethod
    def find_for_result(cls, result_directory: Path) -> "Study | None":
        result_directory = result_directory.resolve()
        parent = find_study_directory(result_directory) or result_directory.parent
        return cls(parent) if is_study_directory(parent) else None

    @property
    def is_default(self) -> bool:
        return self.directory == _get_default_directory()

    def _adopt_results(self) -> None:
        with self._index.write() as transaction:
            registration.rebase_paths(transaction, self.directory)
            revision = transaction.get_revision()
            duplicates = migration.adopt_result_directories(transaction, self.directory)
            migration.adopt_failed_rows(transaction, self.directory)
            if self.is_default:
                migration.adopt_legacy_store(transaction)
            adopted_rows = transaction.list_rows("revision > ?", revision)
            if adopted_rows:
                record_derived_columns(transaction, adopted_rows)
        for slide_id, directory in duplicates:
            with self.edit_slide(slide_id) as store:
                migration.merge_duplicate(store, directory)
            with self._index.write() as transaction:
                migration.record_duplicate(transaction, directory)
        self._import_external_work([row.slide_id for row in adopted_rows], skip_damaged=True)

    def _import_external_work(self, slide_ids: Sequence[str], skip_damaged: bool = False) -> None:
        """Import the slides' edits from the default study, or else from 0.4.0's store."""
        if not slide_ids:
            return
        legacy_ids = migration.list_legacy_slide_ids()
        has_default = not self.is_default and get_index_path(_get_default_directory()).is_file()
        default_study = Study.open_default() if has_default else None
        default_ids = set(default_study.list_slide_ids()) if default_study else set()
        for slide_id in slide_ids:
            default_directory = None
            try:
                if default_study and slide_id in default_ids:
                    default_study._import_external_work([slide_id])
                    corrections = default_study.load_corrections(slide_id)
                    outlines = default_study.load_outlines(slide_id)
                    default_directory = default_study._require_row(slide_id).directory
                elif slide_id in legacy_ids:
                    corrections = load_legacy_corrections(slide_id)
                    outlines = load_legacy_outlines(slide_id)
                else:
                    continue
            except InputError:
                if skip_damaged:  # Adding the slide reports the error.
                    continue
                raise
            with self.open_store(slide_id) as store:
                are_corrections_changed = migration.import_corrections(store, corrections)
                if migration.import_outlines(store, outlines) or are_corrections_changed:
                    self._update(slide_id, is_stale=1, is_edited=bool(store.load_corrections()))
                if default_directory and import_annotations(store.directory, default_directory):
                    self._update(slide_id, is_stale=1)

    def _identify_slides(self, paths: Sequence[Path], progress: Progress) -> list[SlideIdentity]:
        with self._index.read() as transaction:
            query = "SELECT path, file_version, slide_id FROM slides WHERE file_version NOT NULL"
            known_ids = {tuple(record[:2]): record[2] for record in transaction.execute(query)}
        progress.start_stage("Identifying the slides", len(paths))
        identities = []
        for path in paths:
            file_version = get_slide_version(path)
            if slide_id := known_ids.get((registration.encode_path(path), file_version)):
                identities.append(SlideIdentity(slide_id, file_version=file_version))
            else:
                identities.append(identify_slide(path))
            progress.advance()
        return identities

    def _register(self, slides: Sequence[tuple[SlideIdentity, Path]]) -> list[SlideRow]:
        """Return the row of each of `slides`. Copies share the row of the first of them."""
        with self._index.write() as transaction:
            slide_ids: dict[str, str] = {}
            for identity, path in slides:
                if identity.slide_id not in slide_ids:
                    slide_ids[identity.slide_id] = registration.register_slide(
                        transaction, self.directory, identity, path
                    )
                else:
                    registration.release_path(transaction, self.directory, identity, path)
        self._import_external_work(list(slide_ids.values()))
        with self._index.read() as transaction:
            return [
                transaction.list_rows("slide_id = ?", slide_ids[identity.slide_id])[0]
                for identity, _ in slides
            ]

    def register_slides(self, slide_paths: Sequence[Path], progress: Progress) -> list[SlideRow]:
        """Add or relink `slide_paths`, and return the row of each."""
        identities = self._identify_slides(slide_paths, progress)
        self._adopt_results()
        return self._register(list(zip(identities, slide_paths, strict=True)))

    def add_slides(
        self, paths: Sequence[str | Path], progress: Progress | None = None
    ) -> list[SlideRow]:
        """Add slide files, and the slides at any depth of directories. Known ones are relinked."""
        rows = self.register_slides(find_slides(list(map(Path, paths))), progress or Progress())
        return list({row.slide_id: row for row in rows}.values())

    def add_slide(self, slide_id: str, name: str, path: Path | None = None) -> SlideRow:
        """Add one slide whose `Slide.fingerprint` is known, with or without its file."""
        if not slide_id or slide_id.strip("0123456789abcdef"):
            raise InputError(f"`slide_id` must be hexadecimal; got {slide_id!r}.")
        if path is not None:
            return self._register([(SlideIdentity(slide_id), path)])[0]
        with self._index.write() as transaction:
            if not transaction.find_slide(slide_id=slide_id):
                directory_name = registration.choose_directory_name(transaction, name, slide_id)
                transaction.insert_slide(directory_name, slide_id=slide_id, name=name)
        self._import_external_work([slide_id])
        return self._require_row(slide_id)

    def relink_slides(self, directory: Path, progress: Progress | None = None) -> list[SlideRow]:
        """Relink the study's slides that are at any depth of `directory`, and add no others."""
        paths, known_ids = find_slides([directory]), set(self.list_slide_ids())
        slides = zip(self._identify_slides(paths, progress or Progress()), paths, strict=True)
        rows = self._register([slide for slide in slides if slide[0].slide_id in known_ids])
        return list({row.slide_id: row for row in rows}.values())
