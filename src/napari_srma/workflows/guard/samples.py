"""The tissue on which two models are compared, and running a model on it."""

import json
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Box, Window
from napari_srma.core.maps import LabelMap
from napari_srma.core.progress import Progress
from napari_srma.inference.predictors.base import Predictor
from napari_srma.io.results.result_directory import find_result_directory, load_labels
from napari_srma.models.spec import CELL_PX
from napari_srma.slides.reader import open_slide
from napari_srma.slides.slide import Slide
from napari_srma.study.study import Study, is_study_directory

REFERENCE_PATH = Path(__file__).parents[2] / "weights" / "reference-tissue.avif"
SQUARE_PX = 96
_BORDER_PX = 16
"""Predictions this near an image's edge are not used, since they depend on its neighbour."""
_MAX_SHEET_PIXELS = 2**21
_MAX_STUDY_SLIDES = 6
_SQUARES_PER_STRATUM = 24


@dataclass(frozen=True, eq=False)
class TissueSample:
    """uint8 RGB images from one slide or collection, at `mpp` µm per pixel."""

    name: str
    images: Sequence[np.ndarray]
    mpp: float
    weights: Sequence[float] | None = None
    """The relative area that each image stands for. None means equal areas."""
    labels: Sequence[str] | None = None
    """The true label of each image, such as "TUM" or "STR+CSTR", or "" if it is mixed."""


def join_squares(images: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange equal squares in rows on a near-square sheet. The last one fills the last row."""
    column_count = math.ceil(math.sqrt(len(images)))
    squares = [*images, *[images[-1]] * (-len(images) % column_count)]
    starts = range(0, len(squares), column_count)
    return np.vstack([np.hstack(squares[start : start + column_count]) for start in starts])


@cache
def load_reference_tissue() -> TissueSample:
    """Return the labelled colorectal tissue that is shipped with the bundled models."""
    index = json.loads(REFERENCE_PATH.with_suffix(".json").read_bytes())
    labels = [label for label, count in index["counts"].items() for _ in range(count)]
    with Image.open(REFERENCE_PATH) as image:
        sheet = np.asarray(image)
    rows = np.vsplit(sheet, len(sheet) // SQUARE_PX)
    squares = [square for row in rows for square in np.hsplit(row, row.shape[1] // SQUARE_PX)]
    return TissueSample("reference tissue", squares[: len(labels)], index["mpp"], labels=labels)


def predict_sample(predictor: Predictor, sample: TissueSample, progress: Progress) -> np.ndarray:
    """Return uint8 `(image, point, channel)`, at the same points of `sample` for every model."""
    side = min(min(rgb.shape[:2]) for rgb in sample.images)
    border = min(_BORDER_PX, side // 4)
    offsets = np.arange(border + CELL_PX // 2, side - border, CELL_PX)
    batch_size = max(_MAX_SHEET_PIXELS // side**2, 1)
    spec, outputs = predictor.model.spec, []
    for start in range(0, len(sample.images), batch_size):
        squares = [rgb[:side, :side] for rgb in sample.images[start : start + batch_size]]
        sheet = join_squares(squares)
        with open_slide(sheet, sample.mpp) as slide:
            grid = slide.grid(spec.cell_px * (spec.mpp or sample.mpp))
            engine = predictor.create_engine(slide, grid, np.ones(grid.shape, bool))
            scores = None
            for tile in engine.stream_tiles([grid.window], progress.create_silent_child()):
                if scores is None:
                    scores = np.empty((*grid.shape, len(tile.scores)), np.uint8)
                scores[tile.window.slices] = tile.scores.transpose(1, 2, 0)
        assert scores is not None
        rows, columns = (
            ((side * positions[:, None] + offsets) // grid.step).astype(int).clip(max=length - 1)
            for positions, length in zip(
                np.divmod(np.arange(len(squares)), sheet.shape[1] // side), grid.shape, strict=True
            )
        )
        outputs.append(scores[rows[:, :, None], columns[:, None]])
    return np.concatenate(outputs).reshape(len(sample.images), len(offsets) ** 2, -1)


def sample_mapped_slide(slide: Slide, labels: LabelMap, mpp: float) -> TissueSample:
    """Read random squares of tissue, as many with tumour in `labels` as without.

    Raises `InputError` if none can be read.
    """
    rng, grid = np.random.default_rng(0), labels.grid
    side = max(round(SQUARE_PX * mpp / grid.cell_um), 1)
    shape = grid.shape[0] // side, grid.shape[1] // side

    def find_squares(mask: np.ndarray, min_fraction: float) -> np.ndarray:
        cropped = mask[: shape[0] * side, : shape[1] * side].astype(np.float32)
        return cv2.resize(cropped, shape[::-1], interpolation=cv2.INTER_AREA) > min_fraction

    if not all(shape):
        raise InputError(f"{slide.name} is too small to sample.")
    has_target = find_squares(labels.get_class_mask(labels.classes.default_target.code), 0)
    images, weights = [], []
    for stratum in (has_target, find_squares(labels.tissue_mask, 0.25) & ~has_target):
        positions = np.argwhere(stratum)
        chosen = rng.permutation(positions)[:_SQUARES_PER_STRATUM].tolist()
        for row, column in chosen:
            window = Window(row, column, row + 1, column + 1).scale_by(side)
            unreadable_boxes: list[Box] = []
            rgb = slide.read(
                grid.crop_to_window(window).resize_to_side(SQUARE_PX), unreadable_boxes
            )
            if not unreadable_boxes:
                images.append(rgb)
                weights.append(len(positions) / len(chosen))
    if not images:
        raise InputError(f"{slide.name} has no readable tissue.")
    return TissueSample(slide.name, images, side * grid.cell_um / SQUARE_PX, weights)


def open_study(study: Study | str | Path | None) -> Study | None:
    """Open `study` if it is a path. Raises `InputError` if that holds no study."""
    if study is None or isinstance(study, Study):
        return study
    if not is_study_directory(Path(study)):
        raise InputError(f"{study} is not a study. Give the directory that holds the results.")
    return Study(study)


@lru_cache(2 * _MAX_STUDY_SLIDES)
def _sample_study_slide(study: Study, slide_id: str, revision: int, mpp: float) -> TissueSample:
    """`revision` is only part of the cache key."""
    with study.open_linked_slide(slide_id) as slide:
        if slide is None:
            raise InputError("Its file was not found.")
        with study.open_store(slide_id) as store:
            labels = load_labels(store.directory)
        return sample_mapped_slide(slide, labels, mpp)


def sample_study(
    study: Study | None, mpp: float | None, excluded_ids: Container[str], progress: Progress
) -> tuple[list[TissueSample], list[str]]:
    """Sample a few segmented slides, from the one with most tumour to the one with least.

    Also returns a note for each that could not be read.
    """
    if study is None or mpp is None:
        return [], []
    rows = [
        row
        for row in study.list_rows()
        if find_result_directory(row.directory)
        and row.review_status != "excluded"
        and row.slide_id not in excluded_ids
    ]
    rows.sort(key=lambda row: -(row.tumour_mm2 or 0))
    indices = np.linspace(0, len(rows) - 1, min(len(rows), _MAX_STUDY_SLIDES), dtype=int)
    samples, notes = [], []
    for row in (rows[index] for index in indices):
        progress.advance(0)
        try:
            samples.append(_sample_study_slide(study, row.slide_id, row.revision, mpp))
        except InputError as error:
            notes.append(f"{row.name} was not checked. {error}")
    return samples, notes
