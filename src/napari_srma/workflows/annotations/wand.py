"""The wand: a region grown from a click along a dense model's features."""

from pathlib import Path

import cv2
import numpy as np
import shapely
from scipy.ndimage import gaussian_filter

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Window
from napari_srma.inference.pipeline import create_map_grid
from napari_srma.inference.predictors.base import Predictor
from napari_srma.io.exports.geojson import trace_smooth_polygons
from napari_srma.models.spec import DenseSpec
from napari_srma.slides.slide import Slide
from napari_srma.workflows.segment import load_tissue_predictor, load_tissue_spec
from napari_srma.workflows.settings import DEFAULT_DEVICE, SlideSettings

DEFAULT_TOLERANCE = 0.14
_SMOOTHING_CELLS = 0.7
_SUBDIVISION = 2
_TOLERANCE_CELLS = 0.2


def load_feature_predictor(model: str | Path, device: str = DEFAULT_DEVICE) -> Predictor:
    """Load a predictor of scores and features. Raises `InputError` unless `model` is dense."""
    settings = SlideSettings(model=model, device=device)
    if not isinstance(load_tissue_spec(settings), DenseSpec):
        raise InputError(f"{Path(model).name} is a patch classifier. Use a dense tissue model.")
    return load_tissue_predictor(settings, keep_features=True)


def grow_mask(features: np.ndarray, seed: tuple[int, int], tolerance: float) -> np.ndarray:
    """Return the cells connected to `seed` (row, column), subdivided, that resemble it.

    `features` is `(feature, row, column)`, and `tolerance` is the maximum cosine distance.
    """
    features = gaussian_filter(features.astype(np.float32), _SMOOTHING_CELLS, axes=(1, 2))
    features /= np.linalg.norm(features, axis=0).clip(min=1e-6)
    similarity = np.tensordot(features[:, *seed], features, 1)
    similarity = cv2.resize(similarity, None, fx=_SUBDIVISION, fy=_SUBDIVISION)
    mask = similarity >= 1 - tolerance
    seed_slices = Window(*seed, seed[0] + 1, seed[1] + 1).scale_by(_SUBDIVISION).slices
    mask[seed_slices] = True
    _, components = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    return components == components[seed_slices][0, 0]


def grow_region(
    slide: Slide,
    position: tuple[float, float],
    *,
    model: str | Path,
    radius_um: float,
    tolerance: float = DEFAULT_TOLERANCE,
) -> shapely.Geometry:
    """Return the tissue within `radius_um` of `position` (x, y) that resembles it, in slide pixels.

    The model runs on just that area, so the slide needs no map. Raises `InputError` if `position`
    is off the slide, or the area cannot be read.
    """
    predictor = load_feature_predictor(model)
    grid = create_map_grid(slide, predictor.model.spec)
    slide_box, point = shapely.box(0, 0, *slide.size), shapely.Point(position)
    if not slide_box.contains(point):
        raise InputError("The click was outside the slide. Click on tissue.")
    disc = point.buffer(max(radius_um / slide.mpp, grid.step))
    window = grid.get_overlapping_window(disc.bounds).clip_to(grid.window)
    engine = predictor.create_engine(slide, grid, np.broadcast_to(True, grid.shape))
    tile = engine.score_tile(window)
    if tile.unreadable_boxes:
        raise InputError(f"{slide.name} is damaged near the click. Draw this region by hand.")
    tile_grid = grid.crop_to_window(window)
    column, row = tile_grid.to_cells(np.array(position)).astype(int)
    seed = min(row, window.shape[0] - 1), min(column, window.shape[1] - 1)
    mask = grow_mask(tile.scores[predictor.channel_count :], seed, tolerance)
    outline = trace_smooth_polygons(mask.view(np.uint8))[1].simplify(_TOLERANCE_CELLS)
    outline = shapely.transform(outline, tile_grid.subdivide_cells(_SUBDIVISION).to_slide)
    parts = shapely.get_parts(outline & disc & slide_box)
    return parts[shapely.distance(parts, point).argmin()]
