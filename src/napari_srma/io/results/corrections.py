"""Corrections as a self-describing TIFF file, and version 0.4.0's store of those files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import tifffile
from platformdirs import user_data_path
from pydantic import BaseModel

from napari_srma.core.classes import ClassSet
from napari_srma.core.corrections import EXCLUDED, Corrections
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.slides.slide import Slide


class _CorrectionsMetadata(BaseModel):
    format_version: Literal[1] = 1
    slide_id: str
    grid: Grid
    classes: ClassSet
    is_in_file_frame: bool = True
    """Version 0.4.0 does not write this key."""


def write_corrections(path: Path, corrections: Corrections, slide_id: str) -> None:
    metadata = _CorrectionsMetadata(
        slide_id=slide_id,
        grid=corrections.grid,
        classes=corrections.classes,
        is_in_file_frame=corrections.is_in_file_frame,
    )
    description = metadata.model_dump_json(ensure_ascii=True)
    tifffile.imwrite(
        path, corrections.values, compression="zlib", description=description, metadata=None
    )


def read_corrections(path: Path) -> tuple[Corrections, str]:
    """Return `(corrections, slide_id)`. Raises `InputError` for a damaged or newer file."""
    try:
        with tifffile.TiffFile(path, is_shaped=False) as tiff:
            metadata = _CorrectionsMetadata.model_validate_json(tiff.pages.first.description)
            values = tiff.asarray()
        max_value = values[values != EXCLUDED].max(initial=0)
        if (values.shape, values.dtype) != (metadata.grid.shape, "u1") or max_value > len(
            metadata.classes
        ):
            raise ValueError("The pixels' shape, dtype or values do not match the metadata.")
    except Exception as error:  # Each codec raises its own exception types.
        raise InputError(
            f"The corrections in {path} are damaged, or from a newer napari-srma. "
            "Update it, or move the file away."
        ) from error
    corrections = Corrections(metadata.grid, metadata.classes, values, metadata.is_in_file_frame)
    return corrections, metadata.slide_id


def get_corrections_directory() -> Path:
    """Return the directory of the default study, the recent studies and 0.4.0's store."""
    override = os.environ.get("NAPARI_SRMA_CORRECTIONS")
    default = user_data_path("napari-srma", appauthor=False) / "corrections"
    return Path(override) if override else default


def _get_store_path(slide_id: str) -> Path:
    return get_corrections_directory() / f"{slide_id}.tif"


def load_legacy_corrections(slide_id: str) -> Corrections | None:
    """Read the slide's corrections from the store of version 0.4.0."""
    path = _get_store_path(slide_id)
    return read_corrections(path)[0] if path.exists() else None


def load_legacy_scene_corrections(slide: Slide) -> Corrections | None:
    """Read the part of 0.4.0's corrections of a multi-scene file that lies on the scene `slide`."""
    if slide.backend.canvas is None:
        return None
    canvas_id, x, y = slide.backend.canvas
    corrections = load_legacy_corrections(canvas_id) if canvas_id != slide.fingerprint else None
    if corrections is None:
        return None
    shifted = replace(corrections, grid=replace(corrections.grid, x=-x, y=-y))
    grid = Grid.from_slide_size(slide.size, shifted.grid.step, shifted.grid.mpp)
    return shifted.resample_to_grid(grid, shifted.classes) or None
