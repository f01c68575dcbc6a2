"""The heatmaps that were last compared in the window, in one file of the slide's directory.

They often cover only one view. Saved as results, they would replace a cohort's whole-slide
heatmaps and their columns in `cohort.csv`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import ClassSet, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.heatmap import Heatmap
from napari_srma.core.maps import RunRecord, ScoreMap
from napari_srma.io.results.history import archive_files

HEATMAP_AUTOSAVE_FILENAME = "heatmaps-autosave.npz"


class _HeatmapMetadata(BaseModel):
    target: TissueClass
    grid: Grid
    classes: ClassSet
    method: str
    record: RunRecord


class _AutosaveMetadata(BaseModel):
    format_version: Literal[1] = 1
    heatmaps: list[_HeatmapMetadata]


def write_heatmap_autosave(directory: Path, heatmaps: Sequence[Heatmap]) -> None:
    """Save `heatmaps` in `directory`, and move the previous ones to its history."""
    arrays: dict[str, Any] = {}
    metadata = _AutosaveMetadata(heatmaps=[])
    for index, heatmap in enumerate(heatmaps):
        metadata.heatmaps.append(
            _HeatmapMetadata(
                target=heatmap.target,
                grid=heatmap.scores.grid,
                classes=heatmap.scores.classes,
                method=heatmap.method,
                record=heatmap.record,
            )
        )
        channels = [heatmap.values, heatmap.region_mask, heatmap.tissue_mask, heatmap.probability]
        arrays[f"heatmap_{index}"] = np.stack([array for array in channels if array is not None])
    path = directory / HEATMAP_AUTOSAVE_FILENAME
    archive_files(directory, [path], "comparison", "Earlier comparison of CAMs")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, metadata=metadata.model_dump_json(), **arrays)


def _create_heatmap(metadata: _HeatmapMetadata, channels: np.ndarray) -> Heatmap:
    if (channels.shape[1:], channels.dtype) != (metadata.grid.shape, np.uint8):
        raise ValueError("The array's shape or dtype does not match the metadata.")
    values, region_mask, tissue_mask, *probabilities = channels
    return Heatmap(
        target=metadata.target,
        scores=ScoreMap(metadata.grid, metadata.classes, values[None]),
        probability=probabilities[0] if probabilities else None,
        region_mask=region_mask.astype(bool),
        tissue_mask=tissue_mask.astype(bool),
        method=metadata.method,
        record=metadata.record,
    )


def read_heatmap_autosave(directory: Path) -> list[Heatmap]:
    """Return the saved heatmaps, if any. Raises `InputError` for a damaged or newer file."""
    path = directory / HEATMAP_AUTOSAVE_FILENAME
    if not path.exists():
        return []
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            metadata = _AutosaveMetadata.model_validate_json(str(arrays["metadata"]))
            return [
                _create_heatmap(heatmap_metadata, arrays[f"heatmap_{index}"])
                for index, heatmap_metadata in enumerate(metadata.heatmaps)
            ]
    except Exception as error:  # zipfile, zlib and numpy each raise their own exception types.
        raise InputError(
            f"The saved heatmaps in {path.name} are damaged, or from a newer napari-srma. "
            "Compare again."
        ) from error
