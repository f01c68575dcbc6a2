"""The confusion matrix, precision-recall and training plots, for the panels and the reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_srma.analysis.evaluation.confusion import ConfusionMatrix
from napari_srma.analysis.evaluation.scoring import Evaluation
from napari_srma.core.text import truncate_text
from napari_srma.io.exports.fonts import get_text_style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REVIEW_METRICS = {"accuracy": "Accuracy", "pxap": "PxAP", "agreement": "Agreement"}


def draw_confusion_matrix(
    figure: "Figure", confusion: ConfusionMatrix
) -> list[list[tuple[int, int]]]:
    """Draw `confusion`, and return the (true, predicted) name indices of each drawn entry."""
    rows = np.flatnonzero(confusion.support)
    columns = np.flatnonzero(confusion.support + confusion.counts.sum(axis=0))
    fractions = confusion.counts[np.ix_(rows, columns)] / confusion.support[rows, None]
    axes = figure.subplots()
    axes.imshow(fractions**0.5, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), fraction in np.ndenumerate(fractions):
        if not fraction:
            continue
        text = "<1" if fraction < 0.005 else f"{100 * fraction:.0f}"
        colour = "white" if fraction > 0.3 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    names = np.array([truncate_text(name) for name in confusion.names])
    axes.set_xticks(range(len(columns)), names[columns], rotation=90, **get_text_style(8))
    axes.set_yticks(range(len(rows)), names[rows], **get_text_style(8))
    axes.set_xlabel("Result, as % of each true class", fontsize=8)
    axes.set_ylabel("Truth", fontsize=8)
    return [[(int(row), int(column)) for column in columns] for row in rows]


def draw_training_curves(
    figure: "Figure", losses: list[float], reviews: list[dict[str, Any]], selected_step: int | None
) -> None:
    """Draw the loss at each step, and the scores of any reviewed checkpoints."""
    axes = figure.subplots(2 if reviews else 1, sharex=True, squeeze=False)[:, 0]
    axes[0].plot(range(1, len(losses) + 1), losses, linewidth=0.6)
    axes[0].set_ylabel("Loss", **get_text_style(8))
    axes[-1].set_xlabel("Step", **get_text_style(8))
    for subplot in axes:
        subplot.tick_params(labelsize=8)
    if reviews:
        steps = [review["step"] for review in reviews]
        for key, name in _REVIEW_METRICS.items():
            if reviews[0].get(key) is not None:
                axes[1].plot(steps, [review[key] for review in reviews], ".-", label=name)
        if selected_step is not None:
            axes[1].axvline(selected_step, color="grey", linestyle=":", label="Kept")
        axes[1].set_ylabel("Score", **get_text_style(8))
        axes[1].legend(fontsize=7, ncols=4, loc="lower right")


def draw_precision_recall_curves(figure: "Figure", evaluations: Sequence[Evaluation]) -> None:
    axes = figure.subplots()
    lines, labels = [], []
    for evaluation in evaluations:
        pxap = evaluation.pooled_scores.curve.pxap
        if pxap is not None:
            points = evaluation.pooled_scores.curve.get_points()
            precision = points["precision"][:1] + points["precision"]
            lines += axes.step([0, *points["recall"]], precision, where="pre")
            labels.append(f"{truncate_text(evaluation.name, 28)}: {pxap:.3f}")
    if lines:
        for text in axes.legend(lines, labels, loc="lower left", fontsize=8).get_texts():
            text.set(**get_text_style(8))
    else:
        message = "PxAP is undefined: the truth needs\nboth this class and another."
        axes.text(0.5, 0.5, message, ha="center", va="center", fontsize=8)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_xlabel(f"Recall of {truncate_text(evaluations[0].target, 40)}", **get_text_style(8))
    axes.set_ylabel("Precision", fontsize=8)
    axes.tick_params(labelsize=8)
