"""cohort.csv: derived from the study, apart from the columns that a user adds to it."""

import csv
import hashlib
import io
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from napari_srma.core.atomic_write import remove_temporary_files, write_atomically
from napari_srma.core.errors import InputError
from napari_srma.io.exports.tables import decode_table, write_table
from napari_srma.io.results.slide_record import SlideSummary
from napari_srma.study.index import STUDY_DIRECTORY_NAME, StudyIndex, Transaction, get_result_name
from napari_srma.study.rows import SlideRow

logger = logging.getLogger(__name__)

TABLE_FILENAME = "cohort.csv"
_FIXED_COLUMNS = ("result", "slide", "status", "reason", "review_status", "review_note")
_DELIMITERS = ",;\t|"


def serialise_summary(summary: SlideSummary) -> dict[str, Any]:
    """Return the values of the index's columns for `summary`."""
    return {
        "columns": json.dumps(summary.columns),
        "counts": summary.counts.model_dump_json() if summary.counts else None,
        "is_edited": bool(summary.columns.get("edited")),
    }


def read_table(path: Path) -> list[dict[str, str]]:
    """Read a table, also after a spreadsheet changed its encoding, delimiter or column order.

    Raises `InputError` if it lacks the column `result` or `slide`.
    """
    if not path.exists():
        return []
    message = (
        f"{path} is not a table of this study: it needs the columns result and slide. "
        "Move it, or use another directory."
    )
    try:
        text = decode_table(path.read_bytes())
        tables = (
            list(
                csv.reader(
                    io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
                )
            )
            for delimiter in _DELIMITERS
        )
        for lines in tables:
            for index, line in enumerate(lines[:10]):  # A title or `sep=;` may precede the header.
                header = [name.strip() for name in line]
                if "result" not in header:
                    header = [
                        name.lower() if name.lower() in _FIXED_COLUMNS else name for name in header
                    ]
                if {"result", "slide"} <= set(header):
                    return _create_records(header, lines[index + 1 :])
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(message) from error
    if text.strip():
        raise InputError(message)
    return []


def _create_records(header: list[str], lines: list[list[str]]) -> list[dict[str, str]]:
    """Name each cell. A column with values but no unique name is named by its position."""
    column_count = max(map(len, [header, *lines]))
    lines = [line + [""] * (column_count - len(line)) for line in lines if any(line)]
    names: dict[str, int] = {}
    for index, name in enumerate(header + [""] * (column_count - len(header))):
        if name and name not in names:
            names[name] = index
        elif any(line[index] for line in lines):
            names[f"{name or 'column'} {index + 1}"] = index
    return [{name: line[index] for name, index in names.items()} for line in lines]


def _normalise_key(text: str) -> str:
    """Undo what spreadsheets do to a name: "007" becomes 7, and an apostrophe may be dropped."""
    text = unicodedata.normalize("NFC", text).strip().removeprefix("'")
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return text.casefold()


def _match_records(
    records: Sequence[Mapping[str, str]], rows: Sequence[SlideRow]
) -> dict[str, Mapping[str, str]]:
    """Return the record of each `slide_id` that exactly one key identifies."""

    def list_keys(result: str, slide: str) -> list[tuple[str, ...]]:
        normalised_result, normalised_slide = _normalise_key(result), _normalise_key(slide)
        return [
            ("exact", result, slide),
            ("both", normalised_result, normalised_slide),
            ("result", normalised_result),  # The slide was renamed.
            ("slide", normalised_slide),  # The result became a date.
        ]

    slide_ids_by_key = defaultdict(list)
    for row in rows:
        for key in list_keys(get_result_name(row.directory), row.name):
            slide_ids_by_key[key].append(row.slide_id)
    matches: dict[str, Mapping[str, str]] = {}
    for record in records:
        for key in list_keys(record.get("result", ""), record.get("slide", "")):
            if len(slide_ids := slide_ids_by_key.get(key, [])) == 1:
                matches.setdefault(slide_ids[0], record)
                break
    return matches


def _format_row(row: SlideRow, has_reviews: bool) -> dict[str, object]:
    cells = {"result": get_result_name(row.directory), "slide": row.name}
    cells |= {"status": row.status, "reason": row.reason}
    if has_reviews:
        cells |= {"review_status": row.review_status, "review_note": row.note}
    return {**cells, **row.columns}


def record_derived_columns(transaction: Transaction, rows: Sequence[SlideRow]) -> set[str]:
    """Record the columns of `rows`, and return all that the study has ever computed."""
    columns = {*_FIXED_COLUMNS, *transaction.get_state("table_columns", [])}
    columns.update(column for row in rows for column in row.columns)
    transaction.set_state("table_columns", sorted(columns))
    return columns


def _fold_heading(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name).casefold()


def _hash_table(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def write_study_table(directory: Path, index: StudyIndex) -> None:
    """Rewrite the table with one row per slide. A table that a user changed is backed up first."""
    path = directory / TABLE_FILENAME
    records, digest = read_table(path), _hash_table(path)
    with index.write() as transaction:
        rows = sorted(transaction.list_rows("1"), key=lambda row: get_result_name(row.directory))
        derived_columns = record_derived_columns(transaction, rows)
        is_modified = digest not in {"", transaction.get_state("table_digest")}
    if not rows:
        return
    backup_path = directory / STUDY_DIRECTORY_NAME / "earlier-tables" / f"{digest[:12]}.csv"
    if is_modified:
        with write_atomically(backup_path) as temporary_path:
            temporary_path.write_bytes(path.read_bytes())
    header = next(iter(records), {})
    # A derived column whose name changed only in case or spacing is not a column of the user's.
    renamed_columns = {_fold_heading(name) for name in derived_columns - header.keys()}
    user_columns = [
        name
        for name in header
        if name not in derived_columns and _fold_heading(name) not in renamed_columns
    ]
    matches = _match_records(records, rows) if user_columns else {}
    if user_columns and is_modified and len(matches) < len(records):
        logger.warning("Some rows of %s match no slide. They are kept in %s.", path, backup_path)
    has_reviews = any(row.note or row.review_status != "unreviewed" for row in rows)
    table = [_format_row(row, has_reviews) for row in rows]
    columns = list(dict.fromkeys(column for cells in table for column in cells))
    for row, cells in zip(rows, table, strict=True):
        record = matches.get(row.slide_id, {})
        cells |= {name: record.get(name, "") for name in user_columns}
    remove_temporary_files(path)
    with write_atomically(path) as temporary_path:
        write_table(temporary_path, table, columns + user_columns)
        digest = _hash_table(temporary_path)
    with index.write() as transaction:
        transaction.set_state("table_digest", digest)
