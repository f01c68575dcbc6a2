"""A study's SQLite index: slide paths, review state and cached figures. It is not an export."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from napari_srma.core.errors import InputError
from napari_srma.core.text import decode_file_name, encode_file_name
from napari_srma.slides.scene_paths import is_scene_name
from napari_srma.study.rows import SlideRow

STUDY_DIRECTORY_NAME = ".study"
_INDEX_FILENAME = "index.sqlite"
_FORMAT_VERSION = 1
_BUSY_TIMEOUT_SECONDS = 120
_SCHEMA = (
    """CREATE TABLE slides (
        slide_id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        directory_name TEXT NOT NULL,
        directory_key TEXT NOT NULL UNIQUE,  -- `directory_name`, case-folded
        path BLOB,
        file_version TEXT,  -- of `path`, when `slide_id` was computed
        is_provisional INTEGER NOT NULL DEFAULT 0,  -- `slide_id` is not a fingerprint
        is_replaced INTEGER NOT NULL DEFAULT 0,
        reason TEXT NOT NULL DEFAULT '',
        review_status TEXT NOT NULL DEFAULT 'unreviewed',
        note TEXT NOT NULL DEFAULT '',
        is_edited INTEGER NOT NULL DEFAULT 0,
        is_stale INTEGER NOT NULL DEFAULT 0,
        work_version TEXT NOT NULL DEFAULT '',  -- of the files that `columns` was computed from
        columns TEXT NOT NULL DEFAULT '{}',
        revision INTEGER NOT NULL DEFAULT 0,
        truth TEXT,
        counts TEXT
    )""",
    "CREATE INDEX slides_by_path ON slides (path)",
    "CREATE INDEX slides_by_name ON slides (name)",
    "CREATE INDEX slides_by_revision ON slides (revision)",
    "CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE revision (value INTEGER NOT NULL)",
    "INSERT INTO revision VALUES (0)",
    f"PRAGMA user_version = {_FORMAT_VERSION}",
)
_ROW_COLUMNS = (
    "slide_id, name, directory_name, path, is_replaced, reason, review_status, note, is_edited, "
    "is_stale, columns, revision"
)


def get_index_path(directory: Path) -> Path:
    return directory / STUDY_DIRECTORY_NAME / _INDEX_FILENAME


def find_study_directory(result_directory: Path) -> Path | None:
    """Return the study that holds `result_directory`, which is one level deeper for a scene."""
    parents = [result_directory.parent]
    if is_scene_name(result_directory.name):
        parents.append(result_directory.parent.parent)
    return next((parent for parent in parents if (parent / STUDY_DIRECTORY_NAME).is_dir()), None)


def get_result_name(result_directory: Path) -> str:
    """Return the path of `result_directory` in its study, such as "a" or "a/scene-2"."""
    is_scene = is_scene_name(result_directory.name)
    if is_scene and find_study_directory(result_directory) == result_directory.parent.parent:
        return decode_file_name(f"{result_directory.parent.name}/{result_directory.name}")
    return decode_file_name(result_directory.name)


def decode_path(value: bytes | None) -> Path | None:
    return Path(os.fsdecode(value)) if value else None


class Transaction:
    """Queries on an open connection. Column names come from the code, never from input."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self.execute = connection.execute
        self._directory = directory

    def get_revision(self) -> int:
        return self.execute("SELECT value FROM revision").fetchone()[0]

    def _increment_revision(self) -> int:
        return self.execute("UPDATE revision SET value = value + 1 RETURNING value").fetchall()[0][
            0
        ]

    def find_slide(self, **conditions: object) -> sqlite3.Row | None:
        clause = " AND ".join(f"{column} IS :{column}" for column in conditions)
        return self.execute(f"SELECT * FROM slides WHERE {clause} LIMIT 1", conditions).fetchone()

    def insert_slide(self, directory_name: str, **values: object) -> None:
        values |= {
            "directory_name": directory_name,
            "directory_key": directory_name.casefold(),
            "revision": self._increment_revision(),
        }
        placeholders = ", ".join(f":{column}" for column in values)
        self.execute(f"INSERT INTO slides ({', '.join(values)}) VALUES ({placeholders})", values)

    def update_slide(self, slide_id: str, /, **values: object) -> None:
        """Set `values`, and increment the revision only if one of them changes."""
        record = self.find_slide(slide_id=slide_id)
        if record is None or all(record[column] == value for column, value in values.items()):
            return
        values["revision"] = self._increment_revision()
        assignments = ", ".join(f"{column} = :{column}" for column in values)
        self.execute(
            f"UPDATE slides SET {assignments} WHERE slide_id = :key", values | {"key": slide_id}
        )

    def touch_slide(self, slide_id: str) -> None:
        """Increment the slide's revision."""
        query = "UPDATE slides SET revision = ? WHERE slide_id = ?"
        self.execute(query, [self._increment_revision(), slide_id])

    def delete_slide(self, slide_id: str) -> None:
        self._increment_revision()
        self.execute("DELETE FROM slides WHERE slide_id = ?", [slide_id])

    def list_rows(self, condition: str, *parameters: object) -> list[SlideRow]:
        query = f"SELECT {_ROW_COLUMNS} FROM slides WHERE {condition} ORDER BY name, directory_name"
        return [self._create_row(record) for record in self.execute(query, parameters)]

    def _create_row(self, record: sqlite3.Row) -> SlideRow:
        columns = json.loads(record["columns"])
        status: Any = "done" if columns else "pending"
        if record["is_replaced"]:
            status = "replaced"
        elif record["reason"]:
            status = "failed"
        return SlideRow(
            slide_id=record["slide_id"],
            name=record["name"],
            path=decode_path(record["path"]),
            directory=self._directory / encode_file_name(record["directory_name"]),
            status=status,
            reason="Its file now holds another slide."
            if status == "replaced"
            else record["reason"],
            review_status=record["review_status"],
            note=record["note"],
            is_edited=bool(record["is_edited"]),
            is_stale=bool(record["is_stale"]),
            revision=record["revision"],
            columns=columns if status == "done" else {},
        )

    def get_state(self, key: str, default: Any = None) -> Any:
        record = self.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        return json.loads(record[0]) if record else default

    def set_state(self, key: str, value: Any) -> None:
        self.execute("REPLACE INTO state VALUES (?, ?)", [key, json.dumps(value)])


class StudyIndex:
    """Opens one connection per transaction, so that any thread or process may use it."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, get_index_path(directory)
        with self.write() as transaction:
            format_version = transaction.execute("PRAGMA user_version").fetchone()[0]
            if format_version > _FORMAT_VERSION:
                raise InputError(
                    f"{directory} was saved by a newer napari-srma. Update to open it."
                )
            if format_version == 0:
                for statement in _SCHEMA:
                    transaction.execute(statement)

    @contextmanager
    def _connect(self, begin_statement: str) -> Iterator[Transaction]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot write {self._directory}: {getattr(error, 'strerror', error)}. "
                "Choose a writable directory, on a disk with free space."
            ) from error
        try:
            with closing(connection):  # Closing rolls an unfinished transaction back.
                connection.row_factory = sqlite3.Row
                connection.execute(begin_statement)
                yield Transaction(connection, self._directory)
                connection.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use {self._path}: {error}. Check that it is writable. If it is damaged, "
                "move it away: maps and edits are then indexed again, but notes are not."
            ) from error

    def read(self) -> AbstractContextManager[Transaction]:
        return self._connect("BEGIN")

    def write(self) -> AbstractContextManager[Transaction]:
        return self._connect("BEGIN IMMEDIATE")
