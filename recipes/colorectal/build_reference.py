"""Build the reference tissue, on which every changed model is compared with its original.

python -m recipes.colorectal.build_reference DATA

DATA is build_data.py's output. No model takes part in choosing the squares.
"""

import json
import sys
import tomllib
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from napari_srma import open_slide
from napari_srma.core.grid import Grid
from napari_srma.workflows.guard.samples import REFERENCE_PATH, SQUARE_PX, join_squares
from recipes.colorectal.repositories import RECIPE_DIRECTORY

MPP = 1.6
SQUARE_COUNTS = {
    "TUM": 30, "": 52, "NORM": 20, "not TUM": 24, "STR+CSTR": 18, "MUS": 14, "LYM": 10, "DEB": 12,
    "MUC": 10, "ADI": 6,
}  # fmt: skip
"""The empty label is tumour with the tissue between its glands."""
QUALITY = 58
_MAX_SQUARES_PER_SLIDE = 6
_MAX_TRIES = 6000
_MAX_CELLULAR_RED = 165
"""Unlabelled squares of tumour-free slides are used only if they are as rich in nuclei as this."""


def read_squares(path: Path, is_tumour_free: bool) -> dict[str, list[np.ndarray]]:
    """Return a few random squares for each label. They do not overlap, or meet another region."""
    features = json.loads(path.with_suffix(".geojson").read_bytes())["features"]
    names = [feature["properties"]["classification"]["name"] for feature in features]
    labels = ["" if name.startswith("TUM+") else name for name in names]
    polygons = shapely.make_valid([shapely.geometry.shape(each["geometry"]) for each in features])
    tree, areas = shapely.STRtree(polygons), shapely.area(polygons)
    squares: dict[str, list[np.ndarray]] = defaultdict(list)
    with open_slide(path) as slide:
        step = MPP / slide.mpp
        side = SQUARE_PX * step
        corners = np.mgrid[: slide.size[0] - side : side, : slide.size[1] - side : side]
        for x, y in np.random.default_rng(0).permutation(corners.reshape(2, -1).T)[:_MAX_TRIES]:
            centre = shapely.box(*np.add([x, y, x, y], np.array([1, 1, 5, 5]) * side / 6))
            indices = tree.query(centre, predicate="intersects")
            label = "not TUM" if is_tumour_free else None
            if len(indices):  # Regions nest, and the smallest wins.
                index = indices[areas[indices].argmin()]
                is_ignored = any(names[other] == "Ignore*" for other in indices)
                label = (
                    labels[index] if polygons[index].contains(centre) and not is_ignored else None
                )
            if label in SQUARE_COUNTS and len(squares[label]) < _MAX_SQUARES_PER_SLIDE:
                rgb = slide.read(Grid(x, y, step, (SQUARE_PX, SQUARE_PX)))
                if label != "not TUM" or rgb[..., 0].mean() < _MAX_CELLULAR_RED:
                    squares[label].append(rgb)
    return squares


def main() -> None:
    recipe = tomllib.loads((RECIPE_DIRECTORY / "recipe.toml").read_text(encoding="utf-8"))
    tumour_free_names = recipe["sources"][0]["free_of"]["TUM"]
    paths = sorted(Path(sys.argv[1]).glob("train/*slides/*.tiff"))
    slides = [read_squares(path, path.stem in tumour_free_names) for path in paths]
    squares = {}
    for label, count in SQUARE_COUNTS.items():
        interleaved = chain.from_iterable(zip_longest(*(slide[label] for slide in slides)))
        squares[label] = [rgb for rgb in interleaved if rgb is not None][:count]
    sheet = Image.fromarray(join_squares(list(chain.from_iterable(squares.values()))))
    sheet.save(REFERENCE_PATH, quality=QUALITY, subsampling="4:4:4")
    index = {
        "format_version": 1,
        "source": "Model-labelled squares of Pathology Atlas slides; see ../sample/LICENSE.txt.",
        "mpp": MPP,
        "counts": {label: len(images) for label, images in squares.items()},
    }
    REFERENCE_PATH.with_suffix(".json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    main()
