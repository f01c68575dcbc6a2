"""CSV files that spreadsheets open safely."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from napari_srma.core.maps import LabelMap

_ENCODING = "utf-8-sig"  # Excel needs the byte-order mark to decode UTF-8.
_READABLE_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""Those of Excel's "CSV UTF-8", "Unicode Text" and, on Western Windows, plain "CSV"."""
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?%?")


def decode_table(content: bytes) -> str:
    """Decode a table as a spreadsheet saves it. Raises `ValueError` for another encoding."""
    match = from_bytes(content, threshold=1, cp_isolation=_READABLE_ENCODINGS).best()
    if match is None:
        raise ValueError(f"its encoding is none of {', '.join(_READABLE_ENCODINGS)}")
    return str(match)


def escape_csv_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. A number is unchanged."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_table(
    path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()
) -> None:
    """Write `rows`. `columns` defaults to all their keys, in order of first occurrence."""
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", newline="", encoding=_ENCODING) as file:
        lines: list[Sequence[object]] = [
            columns,
            *([row.get(column, "") for column in columns] for row in rows),
        ]
        csv.writer(file).writerows(map(escape_csv_formula, line) for line in lines)


def write_areas(path: Path, labels: LabelMap) -> None:
    areas, fractions = labels.area_mm2(), labels.compute_tissue_fractions()
    percentages = {code: round(100 * fraction, 3) for code, fraction in fractions.items()}
    rows = [
        {
            "code": tissue_class.code,
            "name": tissue_class.name,
            "area_mm2": round(areas[tissue_class.code], 6),
            "percent_of_tissue": percentages.get(tissue_class.code, ""),
        }
        for tissue_class in labels.classes
    ]
    write_table(path, rows)
