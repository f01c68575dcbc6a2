"""Zeiss CZI, through czifile, since OpenSlide lacks its usual compression, JPEG XR."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import czifile
import numpy as np

from napari_srma.core.errors import UnreadableFileError
from napari_srma.core.grid import Window
from napari_srma.slides.backends.base import (
    CONVERSION_REMEDY,
    NotColourError,
    PyramidLevel,
    UnsupportedFormatError,
)
from napari_srma.slides.backends.pixel_format import SampleBackend
from napari_srma.slides.fingerprint import compute_file_fingerprint
from napari_srma.slides.resolution import Objective, Resolution
from napari_srma.slides.scenes import Scene
from napari_srma.slides.slide import TileCache

_TILE_PX = 1024


def _get_window(entry: Any) -> Window:
    """Return a subblock's extent in full-resolution pixels of the stage."""
    x, y = entry.dims.index("X"), entry.dims.index("Y")
    return Window(entry.start[y], entry.start[x], entry.stop[y], entry.stop[x])


def _get_bounds(entries: list[Any]) -> Window:
    windows = np.array([_get_window(entry) for entry in entries if not entry.is_pyramid])
    return Window(*windows[:, :2].min(axis=0).tolist(), *windows[:, 2:].max(axis=0).tolist())


def _group_by_downsample(entries: list[Any]) -> dict[int, list[Any]]:
    """Group subblocks by level, in drawing order. Each level is 2 or 3 times coarser."""
    ratios = [max(entry.shape) / max(entry.stored_shape) for entry in entries]
    factor = 3 if round(min((ratio for ratio in ratios if ratio > 1.5), default=2)) == 3 else 2
    levels = defaultdict(list)
    for entry, ratio in zip(entries, ratios, strict=True):
        levels[factor ** round(math.log(ratio, factor))].append(entry)
    return {
        downsample: sorted(levels[downsample], key=lambda entry: entry.mosaic_index)
        for downsample in sorted(levels)
    }


def _find_overlapping(windows: np.ndarray, window: Window) -> np.ndarray:
    is_overlapping = (windows[:, :2] < window[2:]) & (windows[:, 2:] > window[:2])
    return np.flatnonzero(is_overlapping.all(axis=1))


class CziBackend(SampleBackend):
    """One focal plane of one scene: a mosaic of subblocks, which may overlap or leave gaps."""

    format = "zeiss"

    def __init__(self, czi: czifile.CziFile, entries: list[Any], bounds: Window) -> None:
        self._czi, self._cache = czi, TileCache()
        self._dtype = entries[0].dtype
        entries_by_downsample = _group_by_downsample(entries)
        self._entries = list(entries_by_downsample.values())
        self._windows = [
            np.array([_get_window(entry).relative_to(bounds) for entry in level_entries])
            for level_entries in self._entries
        ]
        height, width = bounds.shape
        self.levels = [
            PyramidLevel(
                (math.ceil(width / scale), math.ceil(height / scale)),
                (_TILE_PX, _TILE_PX),
                (scale, scale),
            )
            for scale in entries_by_downsample
        ]

    def _decode_subblock(self, entry: Any) -> np.ndarray:
        """Return RGB with a fourth sample that is 0 where the subblock has no valid pixel."""
        subblock = entry.read_segment_data(self._czi)
        pixels = subblock.data(copy=False)
        rgb = pixels.reshape(pixels.shape[-3:])[..., :3]
        mask = subblock.mask()
        is_valid = np.ones(rgb.shape[:2], bool) if mask is None else mask
        return np.dstack([rgb, is_valid[: rgb.shape[0], : rgb.shape[1]]])

    def _compose_tile(self, level: int, column: int, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a tile's samples, and the mask of those that were scanned."""
        scale = int(self.levels[level].downsample[0])
        window = Window(0, 0, _TILE_PX, _TILE_PX).shift_by(row * _TILE_PX, column * _TILE_PX)
        canvas = np.zeros((_TILE_PX, _TILE_PX, 4), self._dtype)
        for index in _find_overlapping(self._windows[level], window.scale_by(scale)):
            entry = self._entries[level][index]
            pixels = self._cache.get_or_load(
                entry.file_position, partial(self._decode_subblock, entry)
            )
            top, left = np.round(self._windows[level][index, :2] / scale).astype(int).tolist()
            extent = Window(0, 0, *pixels.shape[:2]).shift_by(top, left)
            overlap = extent.clip_to(window)
            source = pixels[overlap.relative_to(extent).slices]
            target = canvas[overlap.relative_to(window).slices]
            np.copyto(target, source, where=source[..., 3:] != 0)
        is_scanned = canvas[..., 3] != 0
        if level:  # Coarser subblocks fill the gaps between scanned fields, often with black.
            is_covered = np.zeros_like(is_scanned)
            for index in _find_overlapping(self._windows[0], window.scale_by(scale)):
                extent = Window(*np.round(self._windows[0][index] / scale).astype(int).tolist())
                is_covered[extent.clip_to(window).relative_to(window).slices] = True
            is_scanned &= is_covered
        return canvas[..., :3], is_scanned

    def read_samples(self, level: int, column: int, row: int) -> np.ndarray | None:
        rgb, is_scanned = self._compose_tile(level, column, row)
        if not is_scanned.any():
            return None
        fill_value = np.nan if rgb.dtype.kind == "f" else np.iinfo(rgb.dtype).max
        return np.where(is_scanned[..., None], rgb, rgb.dtype.type(fill_value))


def _find_text(czi: czifile.CziFile, query: str) -> str | None:
    return None if czi.xml_element is None else czi.xml_element.findtext(query)


def _read_resolution(czi: czifile.CziFile) -> Resolution:
    x_um, y_um = (
        1e6 * float(_find_text(czi, f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") or 0)
        for axis in "XY"
    )
    return Resolution.from_metadata(round(x_um, 9), round(y_um, 9), "scanner metadata")


def _read_objective(czi: czifile.CziFile) -> Objective | None:
    query = "Metadata/Information/Instrument/Objectives/Objective/NominalMagnification"
    powers = [] if czi.xml_element is None else czi.xml_element.findall(query)
    return Objective.from_metadata(powers[0].text, is_nominal=False) if len(powers) == 1 else None


def _open_planes(path: Path, czi: czifile.CziFile, entries: list[Any]) -> list[CziBackend]:
    if entries[0].pixel_type.samples < 3:
        raise NotColourError(path, "only greyscale channels")
    if unknown := {
        entry.compression for entry in entries if entry.compression and not entry.decode
    }:
        cause = f"has an unknown compression, {unknown.pop().name}"
        raise UnsupportedFormatError(path, cause, CONVERSION_REMEDY)
    entries_by_plane = defaultdict(list)
    for entry in entries:
        entries_by_plane[dict(zip(entry.dims, entry.start, strict=True)).get("Z", 0)].append(entry)
    bounds, bits = _get_bounds(entries), _find_text(czi, ".//Image/ComponentBitCount")
    # OpenSlide, which version 0.4.0 used, counts from the top-left of all subblocks.
    top, left = np.min([_get_window(entry)[:2] for entry in czi.subblock_directory], 0).tolist()
    canvas = compute_file_fingerprint(path), bounds.left - left, bounds.top - top
    planes = [
        CziBackend(czi, entries_by_plane[index], bounds) for index in sorted(entries_by_plane)
    ]
    for backend in planes:
        backend.resolution, backend.objective = _read_resolution(czi), _read_objective(czi)
        backend.significant_bits = int(bits) if bits else None
        backend.canvas = canvas
    return planes


def list_czi_scenes(path: Path, resources: ExitStack) -> list[Scene]:
    """List the scenes. The label and the overview are attachments, and are never read."""
    czi = resources.enter_context(czifile.CziFile(path))
    czi.set_lock(True)
    if max(czi.header.directory_position, czi.header.metadata_position) >= czi.filesize:
        raise UnreadableFileError(path, "is truncated: its index lies past its end")
    entries_by_scene = defaultdict(list)
    for entry in czi.subblock_directory:
        if entry.file_position >= czi.filesize:
            raise UnreadableFileError(path, "is truncated: some of its tiles lie past its end")
        position = zip(entry.dims, entry.start, strict=True)
        other_indices = sorted((axis, index) for axis, index in position if axis not in "XYZS")
        key = entry.scene_index, *(item for item in other_indices if item[1])
        entries_by_scene[key].append(entry)
    scenes = [
        Scene(
            size=_get_bounds(entries).shape[::-1],
            open_planes=partial(_open_planes, path, czi, entries),
            mpp=_read_resolution(czi).mpp,
            is_colour=entries[0].pixel_type.samples >= 3,
        )
        for _, entries in sorted(entries_by_scene.items())
        if not all(entry.is_pyramid for entry in entries)
    ]
    if not scenes:
        raise UnreadableFileError(path, "holds no full-resolution image", CONVERSION_REMEDY)
    return scenes
