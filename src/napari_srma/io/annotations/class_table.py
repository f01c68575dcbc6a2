"""Class tables, which map the names in ground truth to classes."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import normalise_class_name
from napari_srma.core.errors import InputError
from napari_srma.core.text import format_validation_error
from napari_srma.io.exports.tables import decode_table

_CODE_COLUMN, _NAME_COLUMN = "gtcode", "group"
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)([.,]0*)?")


class _ClassTable(BaseModel):
    format_version: Literal[1] = 1
    matches: dict[str, str]


def write_class_table(path: Path, matches: dict[str, str], overwrite: bool = False) -> None:
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(
            _ClassTable(matches=matches).model_dump_json(indent=1), encoding="utf-8"
        )


def read_class_table(path: Path) -> dict[str, str]:
    try:
        return _ClassTable.model_validate(json.loads(path.read_bytes())).matches
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, ValidationError):
            cause = format_validation_error(error)
        raise InputError(
            f"Cannot read the class table {path} ({cause}). Save one from the Evaluate panel, or "
            'write {"format_version": 1, "matches": {"your name": "TUM"}}.'
        ) from error


def _read_code_rows(text: str) -> list[tuple[int, str, str]]:
    """Return `(line number, code, name)` below the header, which titles or `sep=` may precede."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for header in rows:
            columns = [normalise_class_name(title) for title in header]
            if _CODE_COLUMN in columns and _NAME_COLUMN in columns:
                records = (dict(zip(columns, map(str.strip, row), strict=False)) for row in rows)
                return [
                    (rows.line_num, record.get(_CODE_COLUMN, ""), record.get(_NAME_COLUMN, ""))
                    for record in records
                ]
    raise ValueError("no line names the columns GT_code and group")


def _parse_mask_codes(text: str) -> dict[str, str]:
    names_by_code: dict[str, str] = {}
    for line_number, code, name in _read_code_rows(text):
        if not code:  # An empty line, a comment, or a group that is not in the mask.
            continue
        number_match = _WHOLE_NUMBER.fullmatch(code)
        if not (number_match and name):
            raise ValueError(f"line {line_number} has the GT_code '{code}' and the group '{name}'")
        code = str(int(number_match[1]))
        if names_by_code.setdefault(code, name) != name:
            raise ValueError(
                f"line {line_number} repeats the GT_code {code} of '{names_by_code[code]}'"
            )
    if not names_by_code:
        raise ValueError("it lists no codes")
    return names_by_code


def read_mask_codes(path: Path) -> dict[str, str]:
    """Read `{mask value: name}` from a HistomicsTK table with `group` and `GT_code` columns."""
    try:
        return _parse_mask_codes(decode_table(path.read_bytes()))
    except (OSError, ValueError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read the mask codes in {path}: {cause}. Give a CSV file with a whole number "
            "under GT_code and a name under group for each class."
        ) from error
