"""Scores as CSV, JSON or one self-contained HTML page."""

import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from napari_srma.analysis.evaluation.scoring import SUMMARY_METRICS, Evaluation
from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.core.text import format_value
from napari_srma.io.exports.tables import write_table
from napari_srma.reports.html import render_template
from napari_srma.reports.plots import draw_confusion_matrix, draw_precision_recall_curves

_HEADINGS = SUMMARY_METRICS | {"area_mm2": "mm²", "f1": "F1", "iou": "IoU", "box": "Box (px)"}
_HEADINGS |= {name: name.upper() for name in ("tpr", "fnr", "tnr", "fpr")}


def serialise_evaluations(evaluations: Sequence[Evaluation]) -> Any:
    """Return one evaluation as a dict, or several as a list of dicts."""
    documents = [evaluation.as_dict() for evaluation in evaluations]
    return documents[0] if len(documents) == 1 else documents


def _select_keys(document: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: document[key] for key in keys}


def _iterate_csv_rows(evaluation: Evaluation) -> Iterable[dict[str, object]]:
    document = evaluation.as_dict()
    pooled = _select_keys(document, "area_mm2", *SUMMARY_METRICS, "pxap_class") | document["rates"]
    rows = [{"scope": "pooled", "name": "", **pooled, "notes": " ".join(evaluation.notes)}]
    rows += [
        {"scope": "class", "name": name, **scores} for name, scores in document["per_class"].items()
    ]
    rows += [
        {"scope": "region", "name": scores.pop("region"), **scores}
        for scores in document["per_region"]
    ]
    for row in rows:
        values = _select_keys(document, "result", "slide", "model", "edited", "truth") | row
        yield {
            key: format_value(value) if value is None or isinstance(value, list) else value
            for key, value in values.items()
        }


def _render_png[Data](draw_plot: Callable[[Any, Data], object], data: Data) -> bytes:
    from matplotlib.figure import Figure

    figure, buffer = Figure((5, 3.8), dpi=150, layout="constrained"), io.BytesIO()
    draw_plot(figure, data)
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _build_section(evaluation: Evaluation) -> dict[str, Any]:
    """Return `evaluation.as_dict()` with the tables and the plot that scores.html adds."""
    document = evaluation.as_dict()
    return document | {
        "provenance": _select_keys(document, "slide", "model", "edited", "truth"),
        "match_rows": [
            {"name in truth": name, "class": label or "unmatched"}
            for name, label in evaluation.matches.items()
        ],
        "class_rows": [{"class": name, **scores} for name, scores in document["per_class"].items()],
        "confusion_png": _render_png(draw_confusion_matrix, evaluation.pooled_scores.confusion),
    }


def _render_report(evaluations: Sequence[Evaluation]) -> str:
    return render_template(
        "scores.html",
        title="Evaluation",
        headings=_HEADINGS,
        summary_rows=[
            {"result": evaluation.name, **evaluation.pooled_scores.get_summary_metrics()}
            for evaluation in evaluations
        ],
        curves_png=_render_png(draw_precision_recall_curves, evaluations),
        sections=[_build_section(evaluation) for evaluation in evaluations],
    )


def export_scores(
    evaluations: Sequence[Evaluation], path: str | Path, *, overwrite: bool = False
) -> None:
    """Write the scores of `evaluations` in the format of `path`'s extension.

    Args:
        evaluations: One or more results of `evaluate`.
        path: A table with pooled, class and region rows (.csv), `as_dict()` of each evaluation
            (.json), or a self-contained report (.html). Scores are at most 1, and areas are mm².
        overwrite: Replace an existing file with different content.

    Raises:
        ResultExistsError: `path` has different content and `overwrite` is false.
        InputError: The extension is unsupported, or `path` cannot be written.
    """
    path = Path(path)
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        match path.suffix.lower():
            case ".csv":
                write_table(
                    temporary_path,
                    [row for evaluation in evaluations for row in _iterate_csv_rows(evaluation)],
                )
            case ".json":
                temporary_path.write_text(
                    json.dumps(serialise_evaluations(evaluations), indent=1, allow_nan=False)
                )
            case ".html":
                temporary_path.write_text(_render_report(evaluations), encoding="utf-8")
            case _:
                raise InputError(f"Cannot export {path}. Use .csv, .json or .html.")
