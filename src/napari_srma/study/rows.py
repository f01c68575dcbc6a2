"""A slide's row in a study."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from napari_srma.io.results.slide_record import TableColumns

type SlideStatus = Literal["pending", "done", "failed", "replaced"]
type ReviewStatus = Literal["unreviewed", "reviewed", "excluded"]


@dataclass(frozen=True, kw_only=True)
class SlideRow:
    slide_id: str
    name: str
    path: Path | None
    """The last known path of the slide, or None if it needs relinking."""
    directory: Path
    """The slide's result directory, which may not exist yet."""
    status: SlideStatus = "pending"
    """The value "replaced" means that the slide's file now holds another slide."""
    reason: str = ""
    review_status: ReviewStatus = "unreviewed"
    note: str = ""
    is_edited: bool = False
    is_stale: bool = False
    """Whether `columns` predate an edit. `refresh_study` recomputes them."""
    revision: int = 0
    columns: TableColumns = field(default_factory=dict)

    def _get_number(self, column: str) -> float | None:
        value = self.columns.get(column)
        return float(value) if isinstance(value, int | float) else None

    @property
    def tumour_mm2(self) -> float | None:
        return self._get_number("TUM_mm2")

    @property
    def stroma_fraction(self) -> float | None:
        return self._get_number("field_stroma_share")

    @property
    def stroma_result(self) -> str:
        """The stroma category, or why there is none. Version 0.4.0 stored only the category."""
        return str(self.columns.get("stroma_result") or self.columns.get("stroma_category", ""))

    @property
    def quality(self) -> str:
        """One of "ok", "review", "accepted" after a review, or "" if the slide was not checked."""
        status = str(self.columns.get("quality", ""))
        return "accepted" if status == "review" and self.columns.get("quality_accepted") else status

    @property
    def quality_reasons(self) -> str:
        return str(self.columns.get("quality_reasons", ""))
