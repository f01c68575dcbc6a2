"""The coordinate frames needed to map another program's coordinates onto a slide."""

import hashlib
from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field

OPERATIONS_BY_ORIENTATION = {
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}
"""By EXIF orientation: whether to reverse the stored x, the stored y, and then to transpose."""


class CoordinateOrigin(StrEnum):
    """The origin of a file's pixel coordinates. The two differ on slides with scan bounds."""

    SCAN = "scan"
    """The corner of the scanned area: QuPath and HALO."""
    SLIDE = "slide"
    """The corner of the scanner's whole frame: ASAP, ImageScope and uncropped QuPath images."""


class ScannerStage(BaseModel):
    """A Hamamatsu scanner's frame, in nanometres from the glass centre. Pairs are (x, y)."""

    model_config = ConfigDict(frozen=True)

    corner_nm: tuple[float, float]
    pixel_nm: tuple[float, float]


class SlideFrame(BaseModel):
    """A slide's name and geometry. Pairs are (x, y) in full-resolution pixels."""

    model_config = ConfigDict(frozen=True)

    slide: str
    slide_size: tuple[int, int]
    scan_offset: tuple[int, int] = (0, 0)
    """The top-left corner of the scanned area in the scanner's whole frame."""
    uncropped_size: tuple[int, int] | None = None
    stage: ScannerStage | None = None
    pixel_scale: tuple[float, float] = (1.0, 1.0)
    """Slide pixels per pixel of the file, which other programs count. 1 if those are square."""
    orientation: int = Field(1, ge=1, le=8)
    """The EXIF or TIFF orientation that was applied to the file's pixels."""

    def compute_provisional_id(self) -> str:
        """Hash the size and the name, to identify a slide whose fingerprint is unknown."""
        return hashlib.sha256(f"{self.slide_size!r}{self.slide}".encode()).hexdigest()[:32]
