"""Generate large slides by repeating a real one."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import imagecodecs
import simplejpeg
import tifffile

from napari_srma import open_slide
from napari_srma.core.grid import Grid

TILE_PX = 256
DOWNSAMPLES = 1, 4, 16
ENCODERS = {
    "jpeg": partial(simplejpeg.encode_jpeg, quality=75, colorsubsampling="420"),
    "jpeg2000": partial(imagecodecs.jpeg2k_encode, level=38, codecformat="j2k"),
}


def write_repeated_slide(
    source_path: Path, output_path: Path, size: tuple[int, int], zoom: int = 1, codec: str = "jpeg"
) -> Path:
    """Write a pyramid that covers `size` (width, height) source pixels, upsampled by `zoom`."""
    slide = open_slide(source_path)
    period_x, period_y = (side - side % (TILE_PX * DOWNSAMPLES[-1]) for side in slide.size)

    @cache
    def encode_region(x: float, y: float, step: float) -> bytes:
        return ENCODERS[codec](slide.read(Grid(x, y, step, shape=(TILE_PX, TILE_PX))))

    def encode_tile(step: float, tile_index: tuple[int, int]) -> bytes:
        row, column = tile_index
        return encode_region(
            column * TILE_PX * step % period_x, row * TILE_PX * step % period_y, step
        )

    with (
        slide,
        tifffile.TiffWriter(output_path, bigtiff=True) as tiff,
        ThreadPoolExecutor() as pool,
    ):
        for downsample in DOWNSAMPLES:
            step = downsample / zoom
            width, height = (math.ceil(side / step) for side in size)
            row_count, column_count = math.ceil(height / TILE_PX), math.ceil(width / TILE_PX)
            tile_indices = product(range(row_count), range(column_count))
            tiff.write(
                pool.map(partial(encode_tile, step), tile_indices),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(TILE_PX, TILE_PX),
                compression=codec,
                photometric="ycbcr" if codec == "jpeg" else "rgb",
                subfiletype=int(downsample > 1),
                resolution=(1e4 / (slide.mpp * step),) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
    return output_path
