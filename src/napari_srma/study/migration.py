"""Taking over work from outside the index: 0.4.0's cohorts and store, and the default study."""

import os
import re
from contextlib import suppress
from pathlib import Path

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError
from napari_srma.core.text import decode_file_name, remove_directory_names
from napari_srma.io.results import result_directory as files
from napari_srma.io.results.corrections import (
    get_corrections_directory,
    read_corrections,
    write_corrections,
)
from napari_srma.io.results.history import archive_files
from napari_srma.io.results.measurement_outlines import (
    MeasurementOutlines,
    read_outlines,
    write_outlines,
)
from napari_srma.io.results.slide_record import hash_file, read_record
from napari_srma.slides.fingerprint import hash_samples
from napari_srma.slides.scene_paths import is_scene_name
from napari_srma.study.ground_truth import import_annotations
from napari_srma.study.index import (
    STUDY_DIRECTORY_NAME,
    Transaction,
    find_study_directory,
    get_result_name,
)
from napari_srma.study.slide_store import SlideStore
from napari_srma.study.table import TABLE_FILENAME, read_table, serialise_summary

_DUPLICATES_KEY = "duplicate_directories"


def adopt_result_directories(
    transaction: Transaction, study_directory: Path
) -> list[tuple[str, Path]]:
    """Index each result directory that has no row.

    Returns `(slide_id, directory)` for each further directory of a slide that has a row.
    """
    known_keys = {key for (key,) in transaction.execute("SELECT directory_key FROM slides")}
    known_keys.update(transaction.get_state(_DUPLICATES_KEY, []))
    with os.scandir(study_directory) as entries:
        directories = [
            Path(entry)
            for entry in entries
            if entry.name.casefold() not in known_keys
            and entry.is_dir()
            and not entry.name.startswith(".")
            and entry.name == decode_file_name(entry.name)
        ]
    directories += [
        path
        for directory in directories
        for path in directory.glob("scene-*/")
        if is_scene_name(path.name) and get_result_name(path).casefold() not in known_keys
    ]
    duplicates = []
    # Of two directories of one slide, the one that was saved last gets the row.
    for directory in sorted(directories, key=lambda path: -path.stat().st_mtime_ns):
        try:
            summary_path = files.list_result_directories(directory)[0] / files.SUMMARY_FILENAME
            summary = files.read_summary(summary_path.parent)
        except (IndexError, InputError):
            continue
        slide_id = summary.get_slide_id()
        if transaction.find_slide(slide_id=slide_id):
            duplicates.append((slide_id, directory))
            continue
        if transaction.find_slide(directory_key=get_result_name(directory).casefold()):
            continue
        record = read_record(directory)
        # Each save rewrites the summary, so the other files need no hashing.
        summary_name = summary_path.relative_to(directory).as_posix()
        is_current = (
            record is not None
            and record.files.get(summary_name) == hash_file(summary_path)
            and not (directory / files.AUTOSAVE_FILENAME).exists()
            and not (directory / files.OUTLINES_FILENAME).exists()
        )
        transaction.insert_slide(
            get_result_name(directory),
            slide_id=slide_id,
            name=summary.slide,
            is_provisional=not summary.slide_id,
            is_stale=not is_current,
            work_version=SlideStore(directory, slide_id).get_work_version(),
            **(serialise_summary(record.findings) if record else {}),
        )
    return duplicates


def merge_duplicate(store: SlideStore, directory: Path) -> None:
    """Add the corrections in `directory`, another result of the slide, below those of `store`."""
    other = files.load_result_corrections(directory, store.slide_id)
    own = store.load_corrections()
    if other and not (own and own.contains(other)):
        store.save_corrections(other.merge_corrections(own) if own else other)
    import_annotations(store.directory, directory)


def record_duplicate(transaction: Transaction, directory: Path) -> None:
    keys = transaction.get_state(_DUPLICATES_KEY, [])
    transaction.set_state(_DUPLICATES_KEY, [*keys, get_result_name(directory).casefold()])


def adopt_failed_rows(transaction: Transaction, study_directory: Path) -> None:
    """Once, index the failed rows of a 0.4.0 table, which have no result directory."""
    if transaction.get_state("is_table_adopted"):
        return
    transaction.set_state("is_table_adopted", True)
    with suppress(InputError):  # Writing the table reports the error.
        for row in read_table(study_directory / TABLE_FILENAME):
            name, directory_name = row.get("slide"), Path(row.get("result", "")).name
            if (
                row.get("status") == "failed"
                and name
                and directory_name.strip(".")
                and not transaction.find_slide(directory_key=directory_name.casefold())
            ):
                # The directories in the message are unknown, and may contain spaces.
                reason = row.get("reason", "")
                reason = name + reason.rpartition(name)[2] if name in reason else reason
                transaction.insert_slide(
                    directory_name,
                    slide_id=hash_samples(directory_name, []),
                    name=name,
                    is_provisional=True,
                    reason=remove_directory_names(reason) or "It failed in an earlier run.",
                )


def list_legacy_slide_ids() -> set[str]:
    names = (path.name for path in get_corrections_directory().glob("*.*"))
    return {name[:32] for name in names if re.fullmatch(r"[0-9a-f]{32}\.(tif|geojson)", name)}


def adopt_legacy_store(transaction: Transaction) -> None:
    """Index the slides of 0.4.0's store. Their names are unknown until they are opened."""
    for slide_id in list_legacy_slide_ids():
        if not transaction.find_slide(slide_id=slide_id):
            transaction.insert_slide(slide_id, slide_id=slide_id, name=f"Slide {slide_id[:8]}")


def _get_snapshot_path(store: SlideStore, filename: str) -> Path:
    study_directory = find_study_directory(store.directory) or store.directory.parent
    directory = study_directory / STUDY_DIRECTORY_NAME / "imported"
    return directory / f"{store.slide_id}-{filename}"


def import_corrections(store: SlideStore, corrections: Corrections | None) -> bool:
    """Apply the change in external `corrections` since their last import. Return if any."""
    snapshot_path = _get_snapshot_path(store, "corrections.tif")
    before = read_corrections(snapshot_path)[0] if snapshot_path.exists() else None
    template = corrections or before
    if not template:
        return False
    empty = Corrections.create_empty(template.grid, template.classes)
    before, after = before or empty, corrections or empty
    if after.contains(before) and before.contains(after):
        return False
    own = store.load_corrections()
    updated = (own or empty).apply_change(before, after)
    is_lossless = own is None or updated.contains(own)
    is_changed = not (own and is_lossless and own.contains(updated))
    if is_changed:
        store.save_corrections(updated, "" if is_lossless else "Corrections before an import")
    with write_atomically(snapshot_path) as temporary_path:
        write_corrections(temporary_path, after, store.slide_id)
    return is_changed


def import_outlines(store: SlideStore, outlines: MeasurementOutlines) -> bool:
    """Save external `outlines` if they changed since their last import. Return if they did."""
    snapshot_path = _get_snapshot_path(store, files.OUTLINES_FILENAME)
    if outlines == read_outlines(snapshot_path):
        return False
    own = store.load_outlines()
    if own.field and outlines.contains(own):  # Saving does not archive a field that only moves.
        path = store.directory / files.OUTLINES_FILENAME
        archive_files(store.directory, [path], "outlines", "Outlines before an import")
    store.save_outlines(outlines)
    write_outlines(snapshot_path, outlines)
    return True
