"""Table 1 of the SRMA paper: from Kather-19, with 1% of its labels, to Kather-16.

It downloads 12 GB from Zenodo, and needs a GPU. A rerun resumes.
"""

import argparse
import hashlib
import json
import shutil
import urllib.request
from pathlib import Path

import numpy as np

from napari_srma import Source, SrmaSettings, train_srma
from napari_srma.cli.terminal import show_progress_bar
from napari_srma.datasets.labelled_patches import list_patches

# The Zenodo record, name and MD5 digest of each archive.
KATHER19_ARCHIVE = "1214456", "NCT-CRC-HE-100K", "6fd702d11df6292bc054397ae038a464"
KATHER16_ARCHIVE = (
    "53169",
    "Kather_texture_2016_image_tiles_5000",
    "0ddbebfc56344752028fda72602aaade",
)
DOWNLOAD_TIMEOUT_SECONDS = 60
ADAPTATION_FRACTION = 0.7
COMMON_OPTIONS = {"merge": {"MUS": "STR", "MUC": "DEB"}, "dense_steps": 0}
SUPERVISED_STEPS = 8000
VARIANTS = {
    "MoCo v2": {"method": "moco"},
    "Source only": {"method": "source-only", "steps": SUPERVISED_STEPS},
    "Macenko": {"method": "macenko", "steps": SUPERVISED_STEPS},
    "SRA": {"method": "sra"},
    "SRMA": {},
    "Target only": {
        "method": "source-only",
        "steps": SUPERVISED_STEPS,
        "labels": (1,),
        "merge": {},
    },
}
COLUMNS = ["TUM", "STR+MUS", "LYM", "DEB+MUC", "NORM", "ADI", "BACK", "weighted_f1"]


def download_dataset(output_directory: Path, record_id: str, name: str, expected_md5: str) -> Path:
    """Download, verify and extract a Zenodo archive, unless it is already extracted."""
    extracted_directory = output_directory / record_id
    if not extracted_directory.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        url = f"https://zenodo.org/records/{record_id}/files/{name}.zip"
        archive_path = output_directory / f"{name}.zip"
        with (
            urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response,
            archive_path.open("w+b") as file,
        ):
            shutil.copyfileobj(response, file)
            file.seek(0)
            md5 = hashlib.file_digest(file, "md5").hexdigest()
        if md5 != expected_md5:
            raise ValueError(f"{archive_path} has MD5 {md5}; expected {expected_md5}.")
        temporary_directory = extracted_directory.with_suffix(".partial")
        shutil.unpack_archive(archive_path, temporary_directory)
        temporary_directory.rename(extracted_directory)
    return extracted_directory / name


def split_kather16(kather16_directory: Path, output_directory: Path) -> None:
    """Copy patches to `adapt`, `labelled` and `score`. Kather-19 has no complex stroma to score."""
    patches = list_patches(kather16_directory)
    for rank, index in enumerate(np.random.default_rng(0).permutation(len(patches))):
        patch = patches[index]
        is_adapted_to = rank < ADAPTATION_FRACTION * len(patches)
        subsets = ["adapt"] if is_adapted_to else []
        if "COMPLEX" not in patch.label:
            subsets.append("labelled" if is_adapted_to else "score")
        for subset in subsets:
            directory = output_directory / subset / patch.label
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(patch.image_path, directory)


def score_variant(
    variant: str, source_directory: Path, output_directory: Path, overrides: dict
) -> dict:
    """Train `variant` unless its scores are saved, and return its F1 summary."""
    scores_path = output_directory / f"{variant}.json"
    if not scores_path.exists():
        options = COMMON_OPTIONS | VARIANTS[variant] | overrides
        settings = SrmaSettings.of("paper", sources=[Source(folder=source_directory)], **options)
        with show_progress_bar() as progress:
            result = train_srma(
                settings,
                output_directory / "adapt",
                scores_path.with_suffix(".safetensors"),
                tests=[Source(folder=output_directory / "score")],
                overwrite=True,
                progress=progress,
            )
        scores_path.write_text(json.dumps(result.scores[0].summarise_f1()))
    return json.loads(scores_path.read_text())


def run_benchmark(
    kather19_directory: Path, kather16_directory: Path, output_directory: Path, **overrides: object
) -> None:
    """Print the table. `overrides` are `SrmaSettings` fields for every variant."""
    split_kather16(kather16_directory, output_directory)
    print("| F1 |", " | ".join(COLUMNS), "|")
    for variant in VARIANTS:
        source_directory = (
            output_directory / "labelled" if variant == "Target only" else kather19_directory
        )
        summary = score_variant(variant, source_directory, output_directory, overrides)
        f1_scores = [summary[column] for column in COLUMNS]
        row = " | ".join(f"{100 * mean:.1f} ± {100 * std:.1f}" for mean, std in f1_scores)
        print(f"| {variant} | {row} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a directory with 30 GB free")
    output_directory = parser.parse_args().output_directory
    run_benchmark(
        download_dataset(output_directory, *KATHER19_ARCHIVE),
        download_dataset(output_directory, *KATHER16_ARCHIVE),
        output_directory,
    )
