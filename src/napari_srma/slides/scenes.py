"""The images in one file, and which of them are scans rather than labels or overviews."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from napari_srma.slides.backends.base import Backend

_ASSOCIATED_NAME = re.compile(
    r"(?<![a-z])(label|macro|overview|thumbnail|preview)(image)?(?![a-z])", re.IGNORECASE
)
_MIN_OVERVIEW_MPP = 1.5
_MIN_OVERVIEW_MPP_RATIO = 1.9
_MAX_UNCALIBRATED_OVERVIEW_PX = 4096
_MAX_OVERVIEW_AREA_FRACTION = 1 / 8


@dataclass(frozen=True)
class Scene:
    """One image of a file, described without reading its pixels."""

    size: tuple[int, int]
    open_planes: Callable[[], Sequence[Backend]]
    """Return a backend for each focal plane. Raises `InputError`."""
    name: str = ""
    mpp: float | None = None
    is_colour: bool = True
    is_stored_as_scan: bool = True
    """False if it is untiled beside tiled images, or states a resolution that no scan has."""

    @classmethod
    def from_backend(cls, backend: Backend) -> "Scene":
        return cls(backend.levels[0].size, lambda: [backend])

    @property
    def area(self) -> int:
        return math.prod(self.size)


def _is_overview(scene: Scene, scenes: Sequence[Scene]) -> bool:
    finest_mpp = min((other.mpp for other in scenes if other.mpp), default=math.inf)
    if scene.mpp:
        return scene.mpp >= max(_MIN_OVERVIEW_MPP, _MIN_OVERVIEW_MPP_RATIO * finest_mpp)
    if finest_mpp < _MIN_OVERVIEW_MPP and not scene.is_stored_as_scan:
        return True
    # In doubt the image is kept, so that its missing resolution is reported.
    max_area = _MAX_OVERVIEW_AREA_FRACTION * max(other.area for other in scenes)
    return max(scene.size) <= _MAX_UNCALIBRATED_OVERVIEW_PX and scene.area < max_area


def select_scans(scenes: Sequence[Scene]) -> list[Scene]:
    """Return the colour scans, in order. If there are none, return one that says why."""
    # Converters name every image after the file, whose own name may match.
    scans = [scene for scene in scenes if not _ASSOCIATED_NAME.search(scene.name)] or list(scenes)
    scans = [scene for scene in scans if not _is_overview(scene, scans)]
    return [scene for scene in scans if scene.is_colour] or scans[:1]
