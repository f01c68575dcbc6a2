"""The slide region that QuPath and HistomicsTK state in the file name of an exported image."""

import re

from napari_srma.core.grid import Box

_SIZE = r"(?P<width>[1-9]\d*)", r"(?P<height>[1-9]\d*)"
_ORIGIN = r"(?P<x>-?\d+)", r"(?P<y>-?\d+)"
_REGION_PATTERNS = tuple(
    re.compile(pattern.format(*_ORIGIN, *_SIZE), re.IGNORECASE)
    for pattern in (
        r"[ _]?\[(?:d=[\d.,]+,)?x={},y={},w={},h={}(?:,[zt]=\d+)*\]",  # QuPath's TileExporter
        r"[ _]?\(\d+[.,]\d\d,{},{},{},{}\)",  # QuPath's export scripts
        r"_left-{}_top-{}_bottom-(?P<bottom>\d+)_right-(?P<right>\d+)",  # HistomicsTK
        r"_left-{}_top-{}(?:_mag-BASE|(?=\.[a-z]))",  # HistomicsTK, at full resolution
    )
)


def _search_region(file_name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(file_name) for pattern in _REGION_PATTERNS)), None)


def parse_region_box(file_name: str, image_size: tuple[int, int]) -> Box | None:
    """Return the region in `file_name`, in full-resolution pixels, or None if it states none."""
    if (match := _search_region(file_name)) is None:
        return None
    fields = {name: int(value) for name, value in match.groupdict().items()}
    x, y = fields["x"], fields["y"]
    right = fields.get("right", x + fields.get("width", image_size[0]))
    bottom = fields.get("bottom", y + fields.get("height", image_size[1]))
    return (x, y, right, bottom) if right > x and bottom > y else None


def get_exported_slide_name(file_name: str) -> str | None:
    """Return the part of `file_name` before its region, or None if it states no region."""
    match = _search_region(file_name)
    return file_name[: match.start()] if match else None
