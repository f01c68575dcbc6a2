"""Giving each slide exactly one row, however its file was renamed, moved or replaced."""

import hashlib
import os
import sqlite3
from contextlib import suppress
from itertools import count
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.core.text import (
    build_file_name,
    decode_file_name,
    encode_file_name,
    sanitise_file_stem,
)
from napari_srma.slides.reader import open_slide
from napari_srma.slides.scene_paths import format_scene_name, get_file_path, split_scene_path
from napari_srma.study.discovery import SlideIdentity
from napari_srma.study.index import Transaction, decode_path

_RESERVED_NAMES = {"cohort.csv", "cohort.log", "cohort-scores.json"}


def encode_path(path: Path) -> bytes:
    return os.fsencode(os.path.normpath(path.absolute()))


def get_slide_name(path: Path) -> str:
    return decode_file_name(Path(os.path.normpath(path.absolute())).name)


def _get_stem(name: str) -> str:
    return sanitise_file_stem(name).strip(". ") or "slide"


def _is_available(transaction: Transaction, name: str, file_path: Path | None = None) -> bool:
    """Return whether no slide uses the directory `name`, other than scenes of `file_path`."""
    key = name.casefold()
    if key in _RESERVED_NAMES or transaction.find_slide(directory_key=key):
        return False
    # "0" follows "/", so this range holds the keys that start with `key` and a slash.
    query = "SELECT path FROM slides WHERE directory_key > ? AND directory_key < ?"
    scene_paths = [
        decode_path(path) for (path,) in transaction.execute(query, [f"{key}/", f"{key}0"])
    ]
    return all(path and get_file_path(path) == file_path for path in scene_paths)


def choose_directory_name(transaction: Transaction, name: str, slide_id: str) -> str:
    """Return the stem of `name`, with part of `slide_id` appended if another slide has it."""
    stem = _get_stem(name)
    candidates = (
        build_file_name(stem, f"-{slide_id[: 7 + attempt]}") if attempt else stem
        for attempt in count()
    )
    return next(candidate for candidate in candidates if _is_available(transaction, candidate))


def _choose_scene_directory_name(transaction: Transaction, file_path: Path, number: int) -> str:
    """Return `<stem>/scene-<number>`. All scenes of `file_path` get the same suffix, if any."""
    stem = _get_stem(get_slide_name(file_path))
    for attempt in count():
        suffix = hashlib.sha256(b"%d%b" % (attempt, bytes(file_path))).hexdigest()[:8]
        parent_name = build_file_name(stem, f"-{suffix}") if attempt else stem
        name = f"{parent_name}/{format_scene_name(number)}"
        if _is_available(transaction, parent_name, file_path) and _is_available(transaction, name):
            return name
    raise AssertionError


def _has_work(record: sqlite3.Row, study_directory: Path) -> bool:
    has_review = record["note"] or record["review_status"] != "unreviewed"
    directory = study_directory / encode_file_name(record["directory_name"])
    return bool(has_review or directory.exists())


def _find_unlinked_placeholder(
    transaction: Transaction, study_directory: Path, path: Path
) -> sqlite3.Row | None:
    """Find the migrated row of `path`: by name, and by size if it has a map."""
    query = "SELECT * FROM slides WHERE name = ? AND path IS NULL AND is_provisional"
    for record in transaction.execute(query, [get_slide_name(path)]).fetchall():
        if not (study_directory / encode_file_name(record["directory_name"])).exists():
            return record
        with suppress(InputError), open_slide(path) as slide:
            if slide.frame.compute_provisional_id() == record["slide_id"]:
                return record
    return None


def release_path(
    transaction: Transaction, study_directory: Path, identity: SlideIdentity, path: Path
) -> None:
    """Unlink any slide other than `identity` from `path`. A row without work is deleted."""
    previous = transaction.find_slide(path=encode_path(path), is_provisional=0)
    if previous is None or previous["slide_id"] == identity.slide_id:
        return
    if _has_work(previous, study_directory):
        transaction.update_slide(previous["slide_id"], path=None, is_replaced=1)
    else:
        transaction.delete_slide(previous["slide_id"])


def register_slide(
    transaction: Transaction, study_directory: Path, identity: SlideIdentity, path: Path
) -> str:
    """Insert or relink the row of the slide at `path`, and return its `slide_id`."""
    slide_id, name, encoded_path = identity.slide_id, get_slide_name(path), encode_path(path)
    previous = transaction.find_slide(path=encoded_path)
    if previous and identity.is_provisional:  # The file is unreadable now, so nothing is known.
        return previous["slide_id"]
    record = transaction.find_slide(slide_id=slide_id)
    release_path(transaction, study_directory, identity, path)
    placeholder = transaction.find_slide(path=encoded_path, is_provisional=1)
    placeholder = placeholder or _find_unlinked_placeholder(transaction, study_directory, path)
    if placeholder and record is None:
        transaction.update_slide(placeholder["slide_id"], slide_id=slide_id)
    elif placeholder and not _has_work(placeholder, study_directory):
        transaction.delete_slide(placeholder["slide_id"])
    elif placeholder:
        transaction.update_slide(placeholder["slide_id"], path=None)
    elif record is None:
        file_path, scene_number = split_scene_path(Path(os.fsdecode(encoded_path)))
        if scene_number:
            directory_name = _choose_scene_directory_name(transaction, file_path, scene_number)
        else:
            directory_name = choose_directory_name(transaction, name, slide_id)
        transaction.insert_slide(directory_name, slide_id=slide_id, name=name)
    if record and record["name"] != name:
        transaction.update_slide(slide_id, is_stale=1)  # The reports show the name.
    transaction.update_slide(
        slide_id,
        name=name,
        path=encoded_path,
        file_version=identity.file_version,
        is_provisional=identity.is_provisional,
        is_replaced=0,
    )
    return slide_id


def rebase_paths(transaction: Transaction, study_directory: Path) -> None:
    """After the study has moved, relink the slides that moved with it."""
    previous_directory = transaction.get_state("directory")
    if previous_directory == str(study_directory):
        return
    transaction.set_state("directory", str(study_directory))
    if previous_directory is None:
        return
    for slide_id, encoded_path in transaction.execute(
        "SELECT slide_id, path FROM slides"
    ).fetchall():
        path = decode_path(encoded_path)
        if (
            not path
            or get_file_path(path).exists()
            or path.anchor != Path(previous_directory).anchor
        ):
            continue
        moved_path = Path(
            os.path.normpath(study_directory / os.path.relpath(path, previous_directory))
        )
        if get_file_path(moved_path).exists():
            transaction.update_slide(slide_id, path=encode_path(moved_path))
