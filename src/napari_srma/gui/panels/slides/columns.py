"""The columns and filters of the slide list. Imports no Qt."""

import csv
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from napari_srma.gui.state.formatting import get_natural_key
from napari_srma.io.exports.tables import escape_csv_formula
from napari_srma.study.rows import SlideRow

_STATUS_TEXTS = {"pending": "Waiting", "done": "Done", "failed": "Failed", "replaced": "Replaced"}
_REVIEW_TEXTS = {"unreviewed": "", "reviewed": "Reviewed", "excluded": "Excluded"}
_STROMA_TEXTS = {
    "no valid field": "no field",
    "no tumour found": "no tumour",
    "unsuitable": "unsuitable",
}
_QUALITY_TEXTS = {"ok": "OK", "review": "Check", "accepted": "Accepted"}


@dataclass(frozen=True)
class ListedSlide:
    row: SlideRow
    is_missing: bool

    @property
    def status_text(self) -> str:
        if self.is_missing and self.row.status != "replaced":
            return "Missing"
        return _STATUS_TEXTS[self.row.status]

    @property
    def has_problem(self) -> bool:
        return self.is_missing or self.row.status in {"failed", "replaced"}

    @property
    def stroma_percent(self) -> float | None:
        return None if self.row.stroma_fraction is None else 100 * self.row.stroma_fraction

    @property
    def stroma_text(self) -> str:
        answer = self.row.stroma_result
        if self.stroma_percent is None or answer in _STROMA_TEXTS:
            return _STROMA_TEXTS.get(answer, "")
        return f"{'≈' if answer == 'borderline' else ''}{self.stroma_percent:.0f}"


@dataclass(frozen=True)
class Column:
    heading: str
    width_px: int
    get_value: Callable[[ListedSlide], str | float | None]
    decimal_count: int | None = None
    """None for a column of text."""

    def format_value(self, slide: ListedSlide) -> str:
        value = self.get_value(slide)
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:.{self.decimal_count}f}"


SLIDE = Column("Slide", 150, lambda slide: slide.row.name)
STATUS = Column("Status", 62, lambda slide: slide.status_text)
TUMOUR = Column("Tumour\nmm²", 56, lambda slide: slide.row.tumour_mm2, decimal_count=2)
STROMA = Column("Stroma\n%", 72, lambda slide: slide.stroma_percent, decimal_count=0)
QUALITY = Column("Quality", 64, lambda slide: _QUALITY_TEXTS.get(slide.row.quality, ""))
EDITED = Column("Edited", 46, lambda slide: "Yes" if slide.row.is_edited else "")
REVIEW = Column("Review", 68, lambda slide: _REVIEW_TEXTS[slide.row.review_status])
NOTE = Column("Note", 60, lambda slide: slide.row.note)
COLUMNS = SLIDE, STATUS, TUMOUR, STROMA, QUALITY, EDITED, REVIEW, NOTE

FILTERS: dict[str, Callable[[ListedSlide], bool]] = {
    "All slides": lambda slide: True,
    "To review": lambda slide: slide.row.review_status == "unreviewed",
    "Reviewed": lambda slide: slide.row.review_status == "reviewed",
    "Excluded": lambda slide: slide.row.review_status == "excluded",
    "Edited": lambda slide: slide.row.is_edited,
    "Problems": lambda slide: slide.has_problem or slide.row.quality == "review",
}


def sort_slides(
    slides: Iterable[ListedSlide], column: Column, *, is_descending: bool
) -> list[ListedSlide]:
    """Sort by `column`. Slides without a value come last in both directions."""
    keyed: list[tuple[Any, ListedSlide]] = []
    empty = []
    for slide in slides:
        value = column.get_value(slide)
        if value is None or value == "":
            empty.append(slide)
        else:
            keyed.append((get_natural_key(value) if isinstance(value, str) else value, slide))
    keyed.sort(key=lambda pair: pair[0], reverse=is_descending)
    return [slide for _, slide in keyed] + empty


def format_spreadsheet_text(slides: Iterable[ListedSlide]) -> str:
    """Return tab-separated headings and rows, in which no text is evaluated as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, dialect="excel-tab", lineterminator="\n")
    writer.writerow(column.heading.replace("\n", " ") for column in COLUMNS)
    for slide in slides:
        values = (column.get_value(slide) for column in COLUMNS)
        writer.writerow(
            round(value, 4) if isinstance(value, float) else escape_csv_formula(value)
            for value in values
        )
    return text.getvalue()


def format_review_summary(rows: Iterable[SlideRow]) -> str:
    statuses = [row.review_status for row in rows]
    excluded_count = statuses.count("excluded")
    summary = f"{statuses.count('reviewed')} of {len(statuses) - excluded_count} reviewed"
    return f"{summary}, {excluded_count} excluded" if excluded_count else summary
