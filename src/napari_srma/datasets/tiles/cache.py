"""The disk cache of training tiles. Slides and patches both reach training in this form."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from napari_srma.datasets.recipe import Source

TILE_CELLS = 48
CACHE_CELL_PX = 10
"""A map cell's side in a tile. It exceeds the model's 8 px, so that rotation does not blur."""
TILE_PX = TILE_CELLS * CACHE_CELL_PX
LABELS_PER_CELL = 2
LABEL_PX = CACHE_CELL_PX // LABELS_PER_CELL
TILE_LABELS = TILE_CELLS * LABELS_PER_CELL

UNLABELLED = 0
SMALL_REGION_FLAG = 128
"""Added to the label value of a region that spans only a few map cells."""

_CACHE_VERSION = 1
_JPEG_QUALITY = 88


def compute_cache_key(*inputs: object) -> str:
    """Return a directory name that changes with the `repr` of any input."""
    return hashlib.sha256(repr((_CACHE_VERSION, inputs)).encode()).hexdigest()[:24]


def write_cache_file(path: Path, content: bytes) -> None:
    """Write `content` under a temporary name, so that a killed run leaves no partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def pad_square(array: np.ndarray, side: int) -> np.ndarray:
    """Extend the first two axes of `array` to `side` by reflection."""
    padding = [(0, side - length) for length in array.shape[:2]] + [(0, 0)] * (array.ndim - 2)
    return np.pad(array, padding, "symmetric")


def encode_pixels(rgb: np.ndarray) -> bytes:
    """Encode uint8 RGB of at most `TILE_PX` a side as one tile."""
    tile = np.ascontiguousarray(pad_square(rgb, TILE_PX))
    return simplejpeg.encode_jpeg(tile, _JPEG_QUALITY, colorsubsampling="444")


def encode_labels(values: np.ndarray) -> bytes:
    """Encode uint8 label values of at most `TILE_LABELS` a side as one tile."""
    return cv2.imencode(".png", pad_square(values, TILE_LABELS))[1].tobytes()


@dataclass(frozen=True, kw_only=True)
class TileSet:
    """The tiles of one slide, or of the patches with one label."""

    source: Source
    name: str
    """The slide's file name, or the patches' label."""
    label_names: tuple[str, ...]
    """The annotation name of each label value, counted from 1."""
    regions: np.ndarray
    """One row of (tile index, label value, area in map cells) for each label in each tile."""
    label_directory: Path
    pixel_directory: Path
    absent_classes: tuple[str, ...] = ()
    """The classes that the whole slide is declared free of."""
    read_slide_tile: Callable[[int], np.ndarray] | None = None
    """Reads a tile that is not cached yet. None for patches, which are all cached up front."""

    @property
    def is_slide(self) -> bool:
        return self.read_slide_tile is not None

    @property
    def content_key(self) -> str:
        """Changes with the pixels or the labels, but not with where the cache is."""
        return self.pixel_directory.name + self.label_directory.name

    def read_tile(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 RGB of `TILE_PX` a side, and label values of `TILE_LABELS` a side."""
        pixel_path = self.pixel_directory / f"{index}.jpg"
        if self.read_slide_tile and not pixel_path.exists():
            write_cache_file(pixel_path, encode_pixels(self.read_slide_tile(index)))
        encoded_labels = np.fromfile(self.label_directory / f"{index}.png", np.uint8)
        return (
            simplejpeg.decode_jpeg(pixel_path.read_bytes()),
            cv2.imdecode(encoded_labels, cv2.IMREAD_UNCHANGED),
        )
