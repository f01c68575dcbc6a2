"""A mask image as ground truth. It covers the whole slide, or the region that its name states."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Box, Grid
from napari_srma.core.ground_truth import UNANNOTATED, GroundTruthMap
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.core.text import decode_file_name
from napari_srma.io.annotations.mask_classes import assign_class_names
from napari_srma.io.annotations.mask_names import parse_region_box
from napari_srma.io.annotations.mask_reader import open_mask_reader

_SHAPE_TOLERANCE = 0.005


class MaskAnnotation:
    def __init__(self, path: Path, exact: bool = False) -> None:
        """Read the header of `path`. With `exact`, blended colours are an error, not denoised."""
        self._path, self._exact = path, exact
        self.source = decode_file_name(path.name)
        with self._translate_errors():
            self._reader = open_mask_reader(path)
        self.size = self._reader.size

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each codec raises its own exception types.
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise InputError(
                f"Cannot read {self._path} as ground truth: {cause}. "
                "Give an annotation file, or a mask with one value or colour per class."
            ) from error

    def _matches_aspect_ratio(self, size: tuple[float, float]) -> bool:
        (width, height), aspect_ratio = self.size, size[1] / size[0]
        return abs(height - width * aspect_ratio) <= 1 + aspect_ratio + _SHAPE_TOLERANCE * height

    def _get_named_extent(self, frame: SlideFrame, origin: CoordinateOrigin | None) -> Box | None:
        """Return the box that the file name states, in slide coordinates."""
        box = parse_region_box(self.source, self.size)
        # An exported image and its mask have the same region in their names.
        if box is None or box == parse_region_box(frame.slide, self.size):
            return None
        width, height = box[2] - box[0], box[3] - box[1]
        if not self._matches_aspect_ratio((width, height)):
            raise InputError(
                f"{self.source} is {self.size[0]} × {self.size[1]} px, which is not the shape of "
                f"the {width} × {height} px region in its name. Export it again, or rename it."
            )
        offset = frame.scan_offset if origin is CoordinateOrigin.SLIDE else (0, 0)
        left, top, right, bottom = (np.reshape(box, (2, 2)) * frame.pixel_scale - offset).flat
        return left, top, right, bottom

    def _get_extent(self, frame: SlideFrame, grid: Grid, origin: CoordinateOrigin | None) -> Box:
        """Return the box that the mask covers, in slide coordinates."""
        if self.size == grid.shape[::-1]:
            return grid.box
        frames = {CoordinateOrigin.SCAN: ((0, 0), frame.slide_size)}
        frames[CoordinateOrigin.SLIDE] = frame.scan_offset, frame.uncropped_size or frame.slide_size
        for (x, y), (width, height) in [frames[origin]] if origin else frames.values():
            file_size = width / frame.pixel_scale[0], height / frame.pixel_scale[1]
            if any(map(self._matches_aspect_ratio, ((width, height), file_size))):
                return -x, -y, width - x, height - y
        raise InputError(
            f"{self.source} is {self.size[0]} × {self.size[1]} px, which is not the shape of "
            f"{frame.slide} ({width} × {height} px), so it is of another slide or of a part. "
            "Give a mask of the whole slide, or put its region in its name as QuPath does: "
            "'name [x=0,y=0,w=1000,h=800].png'."
        )

    def sample_on_grid(
        self, frame: SlideFrame, grid: Grid, origin: CoordinateOrigin | None
    ) -> GroundTruthMap:
        named_extent = self._get_named_extent(frame, origin)
        left, top, right, bottom = named_extent or self._get_extent(frame, grid, origin)
        x, y = map(np.ravel, grid.get_cell_centres())
        columns, rows, notes = slice(None), slice(None), []
        if named_extent:
            columns = slice(*x.searchsorted([left, right]))
            rows = slice(*y.searchsorted([top, bottom]))
            position = f"x {left:.0f} to {right:.0f} and y {top:.0f} to {bottom:.0f}"
            if not (x[columns].size and y[rows].size):
                raise InputError(
                    f"By its name, {self.source} spans {position}, which holds no map pixel of "
                    f"{frame.slide} ({frame.slide_size[0]} × {frame.slide_size[1]} px). "
                    "Check that it is of this slide."
                )
            notes.append(f"The mask is placed by its name, at {position}.")
        with self._translate_errors():
            pixels = self._reader.read_pixels(
                (y[rows] - top) / (bottom - top), (x[columns] - left) / (right - left)
            )
            classes = assign_class_names(pixels, self._reader, self._exact)
        values = np.full(grid.shape, UNANNOTATED, classes.values.dtype)
        values[rows, columns] = classes.values
        return GroundTruthMap(
            grid, classes.names, values, (*notes, *classes.notes), classes.foreground_value
        )
