"""Extract the recipe's patch sets that scripts/prepare_colorectal.py does not."""

import io
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from recipes.colorectal.repositories import RECIPE_DIRECTORY, get_clone, read_git_directory
from scripts.prepare_colorectal import is_mostly_glass, unpack_archive, write_file

POLITO_LABELS = {"H": "healthy", "AC": "adenocarcinoma", "T": "tubular", "V": "villous"}
POLITO_STEP = 16


def extract_pcam_metastases(data_directory: Path, output_directory: Path) -> None:
    """Extract PatchCamelyon's malignant training tiles, which show carcinoma without glands."""

    def get_destination(path: PurePosixPath) -> str | None:
        split, _, label = path.parts[-4:-1]
        return "train/pcam-metastases/TUM" if (split, label) == ("train", "malignant") else None

    unpack_archive(data_directory / "pcam.zip", output_directory, get_destination)


def extract_nct(clones_directory: Path, output_directory: Path) -> None:
    """Extract tiles of NCT-CRC-HE-100K, without muscle tiles that are mostly glass."""
    clone = get_clone(clones_directory, "jonq-q/Comp432-GroupQ")
    for label in ("MUS", "NORM", "STR"):
        for name, content in read_git_directory(
            clone, "HEAD", f"Dataset 1/Colorectal Cancer /{label}"
        ):
            if label != "MUS" or not is_mostly_glass(Image.open(io.BytesIO(content))):
                write_file(output_directory / "train/nct" / label / name, content)


def extract_ebhi_adenomas(clones_directory: Path, output_directory: Path) -> None:
    """Extract the adenoma images whose cases are in no validation or test split, with masks."""
    clone = get_clone(clones_directory, "emhaihsan/EBHI-Segmentation")
    listed_names = set((RECIPE_DIRECTORY / "ebhi_adenoma_train.txt").read_text().split())
    directory = output_directory / "train/ebhi-adenoma"
    for grade in ("Low-grade IN", "High-grade IN"):
        images, masks = (
            dict(read_git_directory(clone, "HEAD", f"EBHI-SEG/{grade}/{kind}"))
            for kind in ("image", "label")
        )
        for name in images:
            if f"{grade.replace(' ', '_')}/{name}" in listed_names:
                write_file(directory / "images/TUM" / name, images[name])
                mask = np.asarray(Image.open(io.BytesIO(masks[name])).convert("L")) > 127
                (directory / "masks/TUM").mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask * np.uint8(255)).save(directory / "masks/TUM" / name)


def extract_polito(clones_directory: Path, output_directory: Path) -> None:
    """Extract every 16th tile of another laboratory's set, which is for testing only."""
    clone = get_clone(clones_directory, "Flagy/Colorectal_Carcinoma_Classifier")
    for code, label in POLITO_LABELS.items():
        for index, (name, content) in enumerate(
            read_git_directory(clone, "HEAD", f"images/training/{code}")
        ):
            if index % POLITO_STEP == 0:
                write_file(output_directory / "test/polito" / label / name, content)
