"""A report's content, independent of its file format.

templates/document.html and templates/document.typ each lay out every kind of block. Strings are
plain text in both: neither interprets them as markup.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from PIL import Image

PAGE_WIDTH_MM = 182
"""The width of the content on an A4 page."""
COLUMN_GAP_MM = 4
RESEARCH_NOTICE = "For research use only. Not for diagnosis."


@dataclass(frozen=True)
class Picture:
    """An image, `width_mm` wide in print."""

    source: bytes | str
    """The encoded image, or, in HTML only, a URL relative to the page."""
    width_mm: float
    media_type: str = "image/jpeg"

    @classmethod
    def from_image(cls, image: Image.Image, width_mm: float, *, is_lossless: bool = False) -> Self:
        buffer = io.BytesIO()
        if is_lossless:
            image.save(buffer, "PNG", compress_level=1)
        else:
            image.save(buffer, "JPEG", quality=80, subsampling=0)
        return cls(buffer.getvalue(), width_mm, "image/png" if is_lossless else "image/jpeg")


@dataclass(frozen=True)
class Text:
    text: str
    style: Literal["body", "heading", "lead", "small", "warning", "comment"] = "body"


@dataclass(frozen=True)
class Figure:
    picture: Picture
    caption: str = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Picture]]
    alignments: str
    """One letter for each column: "l" (left), "r" (right), "w" (left, in the remaining width) or
    "n" (right, and narrow enough to wrap its heading)."""


@dataclass(frozen=True)
class LegendEntry:
    name: str
    colour: tuple[int, ...]
    shape: Literal["area", "line"] = "area"


@dataclass(frozen=True)
class Legend:
    entries: Sequence[LegendEntry]


@dataclass(frozen=True)
class Columns:
    """Columns of equal width."""

    columns: Sequence[Sequence["Block"]]


type Block = Text | Figure | Table | Legend | Columns


@dataclass(frozen=True, kw_only=True)
class Document:
    title: str
    subtitle: str = ""
    blocks: Sequence[Block]
    is_figure: bool = False
    """If true, the page is cropped to `blocks`, and has no title or footer."""
    width_mm: float = PAGE_WIDTH_MM
    notice: str = RESEARCH_NOTICE
