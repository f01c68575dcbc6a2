"""Loading a pyramid's pixels for a new view before it is drawn.

napari draws a moved view with the old pixels, loads the new ones, and draws again. Loading them
first saves one of the two frames, which are most of the time under software rendering.
"""

from collections.abc import Callable

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image

from napari_srma.gui.layers.camera import get_view_size
from napari_srma.gui.state.scheduler import Scheduler

_ZOOM_MARGIN_PX = 4
_PAN_MARGIN_PX = 96
"""A drag loads this much beyond the view, so that most of its frames load nothing."""


def create_next_frame_call(
    scheduler: Scheduler, callback: Callable[[], None]
) -> Callable[[], None]:
    """Wrap `callback` so that any number of calls run it once, before Qt's next repaint."""
    is_pending = False

    def run_callback() -> None:
        nonlocal is_pending
        is_pending = False
        callback()

    def schedule_callback() -> None:
        nonlocal is_pending
        if not is_pending:
            is_pending = True
            scheduler.post_callback(run_callback)

    return schedule_callback


def slice_for_view(viewer: ViewerModel, layer: Image) -> None:
    """Load the level and the window of the multiscale `layer` that napari would load next."""
    is_single_view = viewer.dims.ndisplay == 2 and not viewer.canvas.grid.enabled
    if not (is_single_view and layer.visible and layer.locked_data_level is None):
        return
    camera, view_size = viewer.scene.camera, get_view_size(viewer)
    offsets = view_size / camera.zoom / 2 * [(-1, -1), (-1, 1), (1, 1), (1, -1)]
    points = np.array([layer.world_to_data(point) for point in camera.center[-2:] + offsets])
    bounds = np.array([np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))])
    factors = layer.downsample_factors
    fills_view = ((bounds[1] - bounds[0]) / factors > view_size).all(axis=1)
    level = int(np.flatnonzero(fills_view).max(initial=0))

    def get_corners(margin: int) -> np.ndarray:
        corners = np.rint(bounds / factors[level]).astype(int) + np.array([[-margin], [margin]])
        return corners.clip(0, layer.level_shapes[level][:2] - 1)

    corners = get_corners(1)
    if (corners[0] == corners[1]).any():  # The layer is out of view.
        return
    if level != layer.data_level:
        layer.corner_pixels = get_corners(_ZOOM_MARGIN_PX)
        layer.data_level = level
    elif (corners.clip(*layer.corner_pixels) != corners).any():
        is_jump = (np.abs(corners - layer.corner_pixels) > 2 * _PAN_MARGIN_PX).any()
        layer.corner_pixels = get_corners(_ZOOM_MARGIN_PX if is_jump else _PAN_MARGIN_PX)
        layer.refresh(thumbnail=False, extent=False)
