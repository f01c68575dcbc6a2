"""Build the recipe's slides and their annotation files from the Pathology Atlas repositories."""

import csv
import io
import json
import math
import subprocess
from pathlib import Path, PurePosixPath

import numpy as np
import pyvips
import shapely
from defusedxml import ElementTree
from PIL import Image

from recipes.colorectal.repositories import RECIPE_DIRECTORY, get_clone, read_git_directory

OTHER_TISSUE_SLIDES = {
    "BS10__HE1",
    "BS15__HE",
    "ampullary-adenocarcinoma__HE2",
    "insidious-lymph-node-metastasis__HE",
    "tumor-spread__HE-cervix",
    "tumor-spread__HE-endometrium",
    "tumor-spread__HE-over",
}
"""These hold tissue outside the ten classes, so only their annotated parts are trained on."""
DROPPED_SLIDES = {"signet-ring-cell-carcinoma__HE"}
"""Its tumour regions take in inflamed lamina propria, which would teach false tumour."""
IGNORED_BOXES = {
    "mucinous-adenocarcinoma-colon__HE": [(9150, 1262, 14830, 17980), (0, 12600, 5050, 20752)]
}
"""Areas that are kept for testing, as left, top, right and bottom in pixels."""


def read_table(name: str) -> list[dict[str, str]]:
    with (RECIPE_DIRECTORY / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def stitch_level(clone: Path, row: dict[str, str]) -> np.ndarray:
    """Return one level of the Deep Zoom pyramid that `row` of slides.tsv names, as RGB."""
    command = ["git", "-C", clone, "show", f"{row['commit']}:{row['pyramid']}.dzi"]
    descriptor = ElementTree.fromstring(subprocess.check_output(command))
    tile_px, overlap_px = (int(descriptor.get(key)) for key in ("TileSize", "Overlap"))
    full_shape = [float(descriptor.find("{*}Size").get(key)) for key in ("Height", "Width")]
    downsample = 2 ** (math.ceil(math.log2(max(full_shape))) - int(row["level"]))
    height, width = (math.ceil(side / downsample) for side in full_shape)
    rgb = np.full((height, width, 3), 255, np.uint8)
    level_path = f"{row['pyramid']}_files/{row['level']}"
    for name, content in read_git_directory(clone, row["commit"], level_path):
        left, top = (tile_px * int(index) for index in PurePosixPath(name).stem.split("_"))
        target = rgb[top : top + tile_px, left : left + tile_px]
        x, y = min(left, overlap_px), min(top, overlap_px)
        tile = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
        core = tile[y : y + target.shape[0], x : x + target.shape[1]]
        target[: core.shape[0], : core.shape[1]] = core
    return rgb


def write_slide(rgb: np.ndarray, row: dict[str, str], path: Path) -> None:
    image = pyvips.Image.new_from_memory(rgb.data, rgb.shape[1], rgb.shape[0], 3, "uchar")
    if image.width != int(row["width"]):
        image = image.resize(int(row["width"]) / image.width)
    px_per_mm = 1000 / float(row["mpp"])
    temporary_path = path.with_name(f".{path.name}")
    image.copy(interpretation="srgb", xres=px_per_mm, yres=px_per_mm).tiffsave(
        temporary_path,
        pyramid=True,
        tile=True,
        tile_width=256,
        tile_height=256,
        compression="jpeg",
        Q=89,
        resunit="cm",
    )
    temporary_path.replace(path)


def create_feature(label: str, box: tuple[float, ...]) -> dict:
    properties = {"objectType": "annotation", "classification": {"name": label}}
    geometry = shapely.geometry.mapping(shapely.box(*box))
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def collect_features(slide_name: str) -> list[dict]:
    """Return the slide's model-labelled regions and points, and its ignored areas."""
    features = [create_feature("Ignore*", box) for box in IGNORED_BOXES.get(slide_name, [])]
    for path in RECIPE_DIRECTORY.glob(f"*/{slide_name}.geojson"):
        features += json.loads(path.read_bytes())["features"]
    for point in read_table("added_points.tsv"):
        if point["slide"] == slide_name:
            x, y, radius = int(point["x"]), int(point["y"]), int(point["side_px"]) / 2
            box = x - radius, y - radius, x + radius, y + radius
            features.append(create_feature(point["label"], box))
    return features


def build_slides(clones_directory: Path, output_directory: Path) -> None:
    """Write the training and validation slides. Slides that already exist are kept."""
    pyvips.cache_set_max(0)
    for row in read_table("slides.tsv"):
        name = row["name"]
        if row["split"] == "out-of-scope" or name in DROPPED_SLIDES:
            continue
        group = "other-slides" if name in OTHER_TISSUE_SLIDES else "slides"
        path = output_directory / row["split"] / group / f"{name}.tiff"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            print(f"Building {path}", flush=True)
            write_slide(
                stitch_level(get_clone(clones_directory, row["repository"]), row), row, path
            )
        if features := collect_features(name):
            collection = {"type": "FeatureCollection", "features": features}
            path.with_suffix(".geojson").write_text(json.dumps(collection), encoding="utf-8")
