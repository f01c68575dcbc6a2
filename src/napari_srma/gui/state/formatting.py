"""Text that several panels display."""

import re

from napari_srma.core.classes import ClassSet


def format_class_name(label: str, classes: ClassSet) -> str:
    """Return the full name of the class `label`, or `label` itself if it is no single class."""
    tissue_class = classes.find_class(label)
    return tissue_class.name if tissue_class else label


def get_natural_key(text: str) -> list[int | str]:
    """Return a sort key that ignores case, and orders "case 2" before "case 10"."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def format_score(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.3f}"


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(sentence for sentence in sentences if sentence)


def format_run_summary(tissue_mm2: float, seconds: float) -> str:
    return f"{tissue_mm2:.2f} mm² of tissue in {seconds:.1f} s."


def format_magnification(magnification: float) -> str:
    """Return `0.35×`, `2.5×` or `40×`: two significant digits, or a whole number."""
    return f"{magnification:.2g}×" if magnification < 10 else f"{magnification:.0f}×"
