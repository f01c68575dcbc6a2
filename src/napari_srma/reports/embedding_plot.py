"""The t-SNE plot of a slide's tiles and the source patches."""

from typing import TYPE_CHECKING, Any

import numpy as np

from napari_srma.analysis.embedding import Embedding
from napari_srma.core.text import truncate_text
from napari_srma.io.exports.fonts import get_text_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SLIDE_COLOUR, _SOURCE_COLOUR = "#e8710a", "#1f6fd0"


def draw_embedding(figure: "Figure", embedding: Embedding, by_class: bool) -> "Axes":
    """Draw the slide's tiles as dots and the source patches as crosses."""
    from matplotlib.lines import Line2D

    tile_count, source_count = len(embedding.plotted_indices), len(embedding.source.labels)
    labels = [*embedding.slide.labels[embedding.plotted_indices], *embedding.source.labels]
    classes_by_label = {label: embedding.get_class(label) for label in set(labels)}
    class_colours = {
        tissue_class: np.divide(tissue_class.colour, 255)
        for tissue_class in embedding.all_classes
        if tissue_class in classes_by_label.values()
    }
    colours: list[Any] = [_SLIDE_COLOUR] * tile_count + [_SOURCE_COLOUR] * source_count
    if by_class:
        colours = [class_colours[classes_by_label[label]] for label in labels]

    axes = figure.subplots()
    tile_x, tile_y = embedding.plot[:tile_count].T
    source_x, source_y = embedding.plot[tile_count:].T
    axes.scatter(source_x, source_y, s=12, c=colours[tile_count:], marker="+", linewidths=0.7)
    axes.scatter(tile_x, tile_y, s=7, c=colours[:tile_count], linewidths=0)
    axes.set_axis_off()
    entries: list[tuple[str, str, Any]] = [("This slide", "o", "k" if by_class else _SLIDE_COLOUR)]
    if source_count:
        source_name = "Source" if embedding.thumbnails else "Training"
        entries.append((source_name, "+", "k" if by_class else _SOURCE_COLOUR))
    if by_class:
        for tissue_class, colour in class_colours.items():
            entries.append((tissue_class.name, "s", colour))
    legend = figure.legend(
        [Line2D([], [], marker=marker, color=colour, ls="", ms=5) for _, marker, colour in entries],
        [truncate_text(name, 19) for name, *_ in entries],
        loc="outside lower center",
        ncols=3,
        fontsize=7,
        frameon=False,
        handletextpad=0,
        columnspacing=0.2,
    )
    for text in legend.get_texts():
        text.set(**get_text_style(7))
    return axes
