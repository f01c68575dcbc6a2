"""Sort public patch sets into the train, valid and test directories of the bundled models.

docs/reference/benchmarks.md lists what the data directory must hold.
"""

import argparse
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import openslide
import shapely
from PIL import Image

# Model-labelled squares of the carcinoma slide: centre x, centre y and side, in pixels.
SLIDE_SQUARES = {
    "MUC": [
        (5950, 13900, 600), (5500, 13400, 480), (8000, 13800, 720),
        (7000, 13900, 400), (8150, 9600, 640), (7700, 10250, 640),
        (8450, 10400, 640), (6950, 11850, 400), (6050, 15950, 480),
        (700, 15300, 640), (350, 16350, 560), (1150, 15100, 480), (750, 18200, 720),
        (800, 18750, 480), (2400, 8800, 400), (6050, 14700, 400),
    ],
    "MUS": [
        (6200, 17450, 560), (7600, 17300, 480), (8400, 16750, 640), (7900, 17800, 480),
        (6400, 18200, 480), (8500, 17450, 480), (7500, 18550, 480), (5650, 18850, 480),
        (4450, 20650, 480), (4450, 21550, 400), (3050, 21250, 480),
        (4400, 19950, 400), (7300, 16650, 320),
    ],
    "STR+CSTR": [
        (2750, 14450, 480), (3250, 14550, 400), (2100, 14300, 400), (3500, 15900, 400),
        (1000, 14300, 400), (5000, 15900, 320), (4700, 16350, 400),
    ],
}  # fmt: skip
CLEARANCE_PX = 100
EBHI_IMMUNOSTAINS = {"GT2100256-1-400-004", "GT2100256-1-400-005"}
JOINED_LABELS = {"TUM", "CSTR", "LYM", "DEB"}
KATHER16_TILE_PX = 150
KATHER16_LABELS = {"01": "TUM", "02": "STR+MUS", "03": "CSTR", "04": "LYM", "06": "NORM"}
KATHER16_PALE_LABELS = {"07": "ADI", "08": "BACK"}
# Model-labelled by slide: Kather-16's debris is mucus on two, and loose collagen on two others.
KATHER16_DEBRIS_LABELS = {"05": "MUC", "10": "MUC", "07": "STR+DEB", "08": "STR+DEB"}


def get_kather16_destination(hold_out: bool, path: PurePosixPath) -> str:
    slide_number = re.search(r"HE-(\d\d)", path.name)[1]
    class_number = path.parent.name[:2]
    if slide_number in {"04", "09"}:
        return f"test/kather16/{path.parent.name}"
    if hold_out and slide_number == "07":
        return f"valid/kather16/{path.parent.name}"
    if class_number in KATHER16_PALE_LABELS:
        return f"train/kather16-pale/{KATHER16_PALE_LABELS[class_number]}"
    label = KATHER16_LABELS.get(class_number) or KATHER16_DEBRIS_LABELS.get(slide_number, "DEB")
    return f"train/kather16/{label}"


def get_kather16_srma_destination(hold_out: bool, path: PurePosixPath) -> str | None:
    """Keep the training slides under their published labels, as one SRMA source."""
    is_training = get_kather16_destination(hold_out, path).startswith("train")
    return f"train/kather16-whole/{path.parent.name}" if is_training else None


def get_kather19_destination(hold_out: bool, path: PurePosixPath) -> str:
    split = "valid" if hold_out and zlib.crc32(path.name.encode()) % 6 == 0 else "train"
    return f"{split}/kather19/{path.parent.name}"


def get_ebhi_destination(path: PurePosixPath) -> str | None:
    if path.stem in EBHI_IMMUNOSTAINS:
        return None
    split, kind, label = path.parts[-4:-1]
    if split == "train":
        label = {"benign": "NORM", "malignant": "TUM"}[label]
    return f"{split}/ebhi/{kind}/{label}"


def get_pcam_destination(path: PurePosixPath) -> str | None:
    split, _, label = path.parts[-4:-1]
    return f"{split}/pcam/not TUM+NORM+CSTR+MUC" if label == "benign" else None


def is_mostly_glass(image: Image.Image) -> bool:
    """Muscle tiles with over 30% glass teach that fat is muscle."""
    return (np.asarray(image)[..., 1] > 205).mean() > 0.3


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def unpack_archive(
    archive: Path, output_directory: Path, get_destination: Callable[[PurePosixPath], str | None]
) -> None:
    """Write each image to the subdirectory that `get_destination` returns; None skips it."""
    with zipfile.ZipFile(archive) as members:
        for path in map(PurePosixPath, members.namelist()):
            if path.suffix not in {".jpg", ".png"}:
                continue
            if destination := get_destination(path):
                write_file(output_directory / destination / path.name, members.read(str(path)))


def sort_by_brightness(directory: Path, output_directory: Path) -> None:
    """Model-label benign lymph node: dark centres are lymphocytes, and never glass."""
    for path in directory.glob("*/*.jpg"):
        brightness = np.asarray(Image.open(path).convert("L"))[32:64, 32:64].mean()
        label = "LYM" if brightness < 125 else "LYM+STR+MUS" if brightness < 195 else "STR+ADI+BACK"
        (output_directory / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, output_directory / label)


def join_neighbouring_tiles(directory: Path, output_directory: Path) -> None:
    """Join adjacent Kather-16 tiles into squares of four, which have no seams."""
    paths = {}
    for path in directory.glob("*/*.jpg"):
        region, top, left = re.search(r"_(CRC.*)_Row_(\d+)_Col_(\d+)", path.name).groups()
        row, column = int(top) // KATHER16_TILE_PX, int(left) // KATHER16_TILE_PX
        paths[path.parent.name, region, row, column] = path
    for (label, region, row, column), first_path in paths.items():
        rows = [[paths.get((label, region, row + y, column + x)) for x in (0, 1)] for y in (0, 1)]
        if label in JOINED_LABELS and all(map(all, rows)):
            rgb = np.vstack([np.hstack([Image.open(path) for path in pair]) for pair in rows])
            (output_directory / label).mkdir(parents=True, exist_ok=True)
            output_path = output_directory / label / f"{first_path.stem}.png"
            Image.fromarray(rgb).save(output_path, compress_level=1)


def cut_slide_squares(path: Path, output_directory: Path) -> None:
    scoring_regions = shapely.from_geojson(path.with_suffix(".geojson").read_text())
    slide = openslide.OpenSlide(path)
    for label, squares in SLIDE_SQUARES.items():
        (output_directory / label).mkdir(parents=True, exist_ok=True)
        for x, y, side in squares:
            left, top = x - side // 2, y - side // 2
            box = shapely.box(left, top, left + side, top + side)
            if scoring_regions.distance(box) < CLEARANCE_PX:
                raise ValueError(f"The square at {x}, {y} is too near a scoring region.")
            square = slide.read_region((left, top), 0, (side, side))
            square.convert("RGB").save(output_directory / label / f"{x}_{y}.png")


def prepare_patches(data_directory: Path, output_directory: Path, hold_out: bool = False) -> None:
    """Sort the archives in `data_directory`. `hold_out` keeps some training data in valid/."""
    archives = [
        ("kather16", partial(get_kather16_destination, hold_out)),
        ("kather16", partial(get_kather16_srma_destination, hold_out)),
        ("kather19_sample", partial(get_kather19_destination, hold_out)),
        ("ebhi", get_ebhi_destination),
        ("pcam", get_pcam_destination),
        ("crc7k_sample", lambda path: f"test/crc7k/{path.parent.name}"),
    ]
    for name, get_destination in archives:
        unpack_archive(data_directory / f"{name}.zip", output_directory, get_destination)
    train_directory = output_directory / "train"
    for path in train_directory.glob("kather19/MUS/*.jpg"):
        if is_mostly_glass(Image.open(path)):
            path.unlink()
    join_neighbouring_tiles(train_directory / "kather16", train_directory / "kather16-joined")
    for split_directory in (train_directory, output_directory / "valid"):
        sort_by_brightness(split_directory / "pcam", split_directory / "pcam-sorted")
    slide_path = data_directory / "slides/mucinous_adenocarcinoma_20x.tiff"
    cut_slide_squares(slide_path, train_directory / "carcinoma-slide")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path, help="an empty directory")
    parser.add_argument(
        "--hold-out",
        action="store_true",
        help="keep Kather-16 slide 07 and a sixth of Kather-19 in valid/, for choosing settings",
    )
    prepare_patches(**vars(parser.parse_args()))
