"""The content of a study's report: counts, distributions and a table with thumbnails."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import batched

import numpy as np

from napari_srma.core.classes import TissueClass
from napari_srma.core.text import replace_control_characters, truncate_text
from napari_srma.io.results.slide_record import TableColumns
from napari_srma.reports.document import (
    COLUMN_GAP_MM,
    PAGE_WIDTH_MM,
    Block,
    Columns,
    Document,
    Figure,
    Legend,
    LegendEntry,
    Picture,
    Table,
    Text,
)
from napari_srma.reports.html import render_template

_THUMBNAIL_WIDTH_MM = 42
_HISTOGRAMS_PER_ROW, _MAX_HISTOGRAM_COUNT, _BIN_COUNT = 3, 6, 10
_HEATMAP_SUFFIX = "_marked_share"


@dataclass(frozen=True, kw_only=True)
class StudyEntry:
    """One slide of the report."""

    name: str
    status: str
    """`SlideRow.status`."""
    review_status: str
    quality: str
    """`SlideRow.quality`."""
    remarks: Sequence[str]
    columns: TableColumns
    thumbnail: bytes | str | None
    """A JPEG, or its URL relative to the report."""

    @property
    def category(self) -> str:
        """The stroma result, or "" if not measured. Rows of version 0.4.0 have only a category."""
        return str(self.columns.get("stroma_result") or self.columns.get("stroma_category", ""))

    @property
    def is_counted(self) -> bool:
        """Whether the slide is part of the distributions."""
        is_unusable = self.review_status == "excluded" or self.quality == "review"
        return self.status == "done" and not is_unusable


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str

    @property
    def is_fraction(self) -> bool:
        return self.column.endswith("_share")

    @property
    def heading(self) -> str:
        return f"{self.title}, {'%' if self.is_fraction else 'mm²'}"

    def get_value(self, entry: StudyEntry) -> float | None:
        value = entry.columns.get(self.column)
        if not isinstance(value, int | float):
            return None
        return 100 * value if self.is_fraction else value

    def format_value(self, value: float | None) -> str:
        return "" if value is None else f"{value:.{1 if self.is_fraction else 2}f}"


_MEASURED_METRICS = (
    _Metric("field_stroma_share", "Stroma in the field"),
    _Metric("bed_stroma_share", "Stroma in the bed"),
    _Metric("bed_mm2", "Tumour bed"),
    _Metric("bed_mucin_share", "Mucin in the bed"),
    _Metric("bed_necrosis_share", "Necrosis in the bed"),
    _Metric("inner_margin_lymphocyte_share", "Lymphocyte-rich inner margin"),
)
_TABLE_METRIC_COUNT = 3


def _list_metrics(entries: Sequence[StudyEntry], classes: Sequence[TissueClass]) -> list[_Metric]:
    """List the metrics that any slide has, the most important first."""
    columns = {column for entry in entries for column in entry.columns}
    metrics = [
        *_MEASURED_METRICS,
        *(
            _Metric(column, f"Marked by {column.removesuffix(_HEATMAP_SUFFIX)}")
            for column in sorted(columns)
            if column.endswith(_HEATMAP_SUFFIX)
        ),
        *(_Metric(f"{tissue_class.code}_mm2", tissue_class.name) for tissue_class in classes),
    ]
    return [metric for metric in metrics if metric.column in columns]


def _create_histogram(metric: _Metric, values: np.ndarray) -> Figure:
    """Draw SVG from a template: a plotting library would add a second to each edit of a study."""
    maximum = 100.0
    if not metric.is_fraction:
        unit = 10 ** np.floor(np.log10(max(values.max(), 0.01)))
        maximum = next(
            unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= values.max()
        )
    counts, edges = np.histogram(values.clip(max=maximum), _BIN_COUNT, (0, maximum))
    title = truncate_text(replace_control_characters(metric.heading), 36)
    svg = render_template("histogram.svg", title=title, counts=counts.tolist(), edges=edges)
    width_mm = (PAGE_WIDTH_MM + COLUMN_GAP_MM) / _HISTOGRAMS_PER_ROW - COLUMN_GAP_MM
    return Figure(Picture(svg.encode(), width_mm, "image/svg+xml"))


def _create_distributions(entries: Sequence[StudyEntry], metrics: list[_Metric]) -> list[Block]:
    histograms: list[list[Block]] = []
    rows = []
    for metric in metrics:
        values = np.array([value for value in map(metric.get_value, entries) if value is not None])
        if not values.size:
            continue
        quantiles = np.quantile(values, (0, 0.25, 0.5, 0.75, 1))
        rows.append([metric.heading, str(values.size), *map(metric.format_value, quantiles)])
        if len(histograms) < _MAX_HISTOGRAM_COUNT:
            histograms.append([_create_histogram(metric, values)])
    if not rows:
        return []
    header = "", "Slides", "Minimum", "Lower quartile", "Median", "Upper quartile", "Maximum"
    return [
        Text("Distributions", "heading"),
        *(
            Columns([*row, *[[]] * (_HISTOGRAMS_PER_ROW - len(row))])
            for row in batched(histograms, _HISTOGRAMS_PER_ROW)
        ),
        Table(header, rows, "wrrrrrr"),
    ]


def _describe_state(entry: StudyEntry) -> str:
    if entry.review_status == "excluded":
        return "excluded"
    if entry.status != "done":
        return {"pending": "not yet analysed"}.get(entry.status, entry.status)
    if entry.quality == "review":
        return "flagged by the quality check"
    return entry.review_status


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _create_summary(entries: Sequence[StudyEntry], counted: Sequence[StudyEntry]) -> list[Block]:
    categories = Counter(entry.category for entry in counted if entry.category)
    models = Counter(str(model) for entry in counted if (model := entry.columns.get("model")))
    sentences = [f"Slides: {_format_counts(Counter(map(_describe_state, entries))) or 'none'}."]
    if models:
        sentences.append(f"Maps by model: {_format_counts(models)}.")
    if len(counted) < len(entries):
        sentences.append(
            "The counts and distributions leave out slides that are excluded, have no result, or "
            "are flagged and not yet accepted."
        )
    lead = f"{len(counted)} of {len(entries)} slides counted"
    if categories:
        lead += f": {_format_counts(categories)}"
    return [Text(lead, "lead"), Text(" ".join(sentences))]


def _create_row(entry: StudyEntry, metrics: list[_Metric]) -> list[str | Picture]:
    states = [_describe_state(entry).capitalize()]
    if entry.quality == "accepted":
        states.append("quality flag accepted")
    if entry.columns.get("edited"):
        states.append("edited")
    return [
        Picture(entry.thumbnail, _THUMBNAIL_WIDTH_MM) if entry.thumbnail else "",
        "\n".join([entry.name, ", ".join(states), *entry.remarks]),
        entry.category,
        *(metric.format_value(metric.get_value(entry)) for metric in metrics),
    ]


def build_study_report(entries: Sequence[StudyEntry], classes: Sequence[TissueClass]) -> Document:
    """Return the report of `entries`, dated today. `classes` is the thumbnails' legend."""
    counted = [entry for entry in entries if entry.is_counted]
    metrics = _list_metrics(entries, classes)
    table_metrics = metrics[:_TABLE_METRIC_COUNT]
    has_categories = any(entry.category for entry in entries)
    header = ["H&E and map", "Slide", "Category" if has_categories else ""]
    return Document(
        title="Study report",
        subtitle=date.today().isoformat(),
        blocks=[
            *_create_summary(entries, counted),
            *_create_distributions(counted, metrics),
            Text("Slides", "heading"),
            Legend([LegendEntry(item.name, item.colour) for item in classes]),
            Table(
                [*header, *(metric.heading for metric in table_metrics)],
                [_create_row(entry, table_metrics) for entry in entries],
                "lwl" + "n" * len(table_metrics),
            ),
        ],
    )
