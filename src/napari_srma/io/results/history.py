"""A result directory's history: copies of the files that were replaced or removed."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel

from napari_srma.core.atomic_write import create_temporary_directory, sync_file

HISTORY_DIRECTORY_NAME = ".history"
ENTRY_FILENAME = "entry.json"

type HistoryKind = Literal[
    "map", "corrections", "outlines", "truth", "heatmaps", "comparison", "report"
]


class HistoryEntry(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    entry_id: str
    """The name of the entry's directory."""
    kind: HistoryKind
    description: str
    created: datetime


def get_entry_directory(directory: Path, entry: HistoryEntry) -> Path:
    return directory / HISTORY_DIRECTORY_NAME / entry.entry_id


def archive_files(
    directory: Path, paths: Iterable[Path], kind: HistoryKind, description: str
) -> None:
    """Copy the existing `paths` (files or directories) to a new history entry of `directory`."""
    existing_paths = [path for path in paths if path.exists()]
    if not existing_paths:
        return
    created = datetime.now(UTC)
    entry_id = f"{created:%Y%m%d-%H%M%S}-{kind}-{uuid4().hex[:6]}"
    entry = HistoryEntry(entry_id=entry_id, kind=kind, description=description, created=created)
    entry_directory = get_entry_directory(directory, entry)
    with create_temporary_directory(entry_directory) as temporary_directory:
        staging_directory = temporary_directory / "entry"
        staging_directory.mkdir()
        for path in existing_paths:
            if path.is_dir():
                shutil.copytree(path, staging_directory / path.name)
            else:
                sync_file(shutil.copyfile(path, staging_directory / path.name))
        (staging_directory / ENTRY_FILENAME).write_text(entry.model_dump_json(), "utf-8")
        staging_directory.rename(entry_directory)


def list_history(directory: Path) -> list[HistoryEntry]:
    """List the readable history entries of `directory`, newest first."""
    entries = []
    for path in (directory / HISTORY_DIRECTORY_NAME).glob(f"*/{ENTRY_FILENAME}"):
        with suppress(OSError, ValueError):
            entry = HistoryEntry.model_validate_json(path.read_bytes())
            entries.append(entry.model_copy(update={"entry_id": path.parent.name}))
    return sorted(entries, key=lambda entry: entry.created, reverse=True)


def list_entry_files(directory: Path, entry: HistoryEntry) -> list[Path]:
    paths = get_entry_directory(directory, entry).iterdir()
    return sorted(path for path in paths if path.name != ENTRY_FILENAME)
