"""Rendering a `Document` as HTML, PDF or an image."""

import io
import json
import shutil
from dataclasses import fields
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from napari_srma.io.exports.fonts import BOLD_FONT_PATH, CJK_FONT_PATH, REGULAR_FONT_PATH
from napari_srma.reports.document import COLUMN_GAP_MM, Document, Picture
from napari_srma.reports.html import render_template

DOCUMENT_SUFFIXES = ".html", ".pdf"
_SUFFIX_BY_MEDIA_TYPE = {"image/jpeg": "jpg", "image/png": "png", "image/svg+xml": "svg"}
_TYPST_TEMPLATE_PATH = Path(__file__).with_name("templates") / "document.typ"


def _compile_with_typst(document: Document, **options: Any) -> bytes:
    """Typeset `document`. Typst reads it as JSON data, so no string is evaluated as markup."""
    import typst

    with TemporaryDirectory() as directory_name:
        directory, picture_ids = Path(directory_name), count()

        def serialise_block(block: Any) -> dict[str, Any]:
            values = {field.name: getattr(block, field.name) for field in fields(block)}
            if isinstance(block, Picture):
                values["source"] = f"{next(picture_ids)}.{_SUFFIX_BY_MEDIA_TYPE[block.media_type]}"
                assert isinstance(block.source, bytes)
                (directory / values["source"]).write_bytes(block.source)
            return values | {"kind": type(block).__name__}

        content = {"document": document, "gap_mm": COLUMN_GAP_MM}
        text = json.dumps(content, default=serialise_block, ensure_ascii=False)
        (directory / "content.json").write_text(text, "utf-8", "replace")
        # The fonts' own directory also holds placeholder glyphs, which would hide system fonts.
        for path in _TYPST_TEMPLATE_PATH, REGULAR_FONT_PATH, BOLD_FONT_PATH:
            shutil.copyfile(path, directory / path.name)
        font_directories: list[Any] = [directory, CJK_FONT_PATH.parent]
        template_path = directory / _TYPST_TEMPLATE_PATH.name
        return typst.compile(template_path, font_paths=font_directories, **options)


def render_pdf(document: Document) -> bytes:
    # Tags for screen readers triple the time and size of a table with thousands of rows.
    return _compile_with_typst(document, format="pdf", pdf_tags=False)


def render_image(document: Document, dpi: float) -> Image.Image:
    """Rasterise a document that has `is_figure` set."""
    png = _compile_with_typst(document, format="png", ppi=dpi)
    return Image.open(io.BytesIO(png)).convert("RGB")


def write_document(path: Path, document: Document) -> None:
    """Write PDF if `path` ends in .pdf, and HTML otherwise."""
    if path.suffix.lower() == ".pdf":
        path.write_bytes(render_pdf(document))
    else:
        page = render_template("document.html", document=document, gap_mm=COLUMN_GAP_MM)
        path.write_text(page, "utf-8", "replace")
