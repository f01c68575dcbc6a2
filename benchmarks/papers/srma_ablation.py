"""The SRMA paper's ablation, on two domain shifts. A rerun resumes."""

import argparse
import json
import re
import shutil
import zipfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from napari_srma import Source, SrmaSettings, Unlabelled, train_srma

COMMON_OPTIONS = {"labels": (0.1,), "runs": 10, "dense_steps": 0, "minutes": None}
# Both follow the paper's method: its augmentations, and no labels before the linear stage.
OPTIONS_BY_PRESET = {
    "quick": {
        "steps": 240,
        "queue": 1024,
        "momentum": 0.97,
        "linear_views": 3,
        "stain_jitter": False,
        "label_weight": 0,
    },
    "paper": {
        "steps": 5000,
        "queue": 4096,
        "momentum": 0.99,
        "linear_views": 10,
        "tile_px": 96,
        "tile_mpp": 0.77,
    },
}
VARIANTS = {
    "Source only": {"method": "source-only"},
    "Source only, Macenko": {"method": "macenko"},
    "Source only, stain jitter": {"method": "source-only", "stain_jitter": True},
    "MoCo v2": {"method": "moco"},
    "In-domain loss only": {"cross_domain": "off"},
    "Both losses": {"easy_to_hard": False},
    "SRMA": {},
    "SRA": {"method": "sra"},
}
QUICK_VARIANTS = VARIANTS | {
    "Untrained": {"steps": 1, "learning_rate": 1e-9},
    "SRMA, four times as long": {"steps": 960, "queue": 2048, "momentum": 0.99},
    "SRMA, stain jitter and label loss": {"stain_jitter": True, "label_weight": 2},
}
KATHER16_MPP = 0.495
KATHER16_SUBSET_BY_SLIDE = {"04": "04+09", "09": "04+09", "07": "tuning"}
TEST_MPP = {"kather19_sample": 0.5, "crc7k_sample": 0.5, "pooled": 0.5, "04+09": KATHER16_MPP}
TARGETS_BY_SHIFT = {"laboratories": ["kather19_sample", "crc7k_sample"], "slides": ["04+09"]}
TESTS_BY_SHIFT = {
    "laboratories": ["kather19_sample", "crc7k_sample", "pooled"],
    "slides": ["04+09"],
}


def split_datasets(data_directory: Path, output_directory: Path) -> None:
    """Extract the tiles. Each class's target tiles alternate between `adapt` and `score`."""
    tile_counts: Counter[tuple[str, str]] = Counter()
    for dataset in ("kather16", "kather19_sample", "crc7k_sample"):
        with zipfile.ZipFile(data_directory / f"{dataset}.zip") as archive:
            for path in sorted(Path(name) for name in archive.namelist() if name.endswith(".jpg")):
                label, subset = path.parent.name, dataset
                if dataset == "kather16":
                    slide_number = re.search(r"HE-(\d\d)", path.name)[1]
                    subset = KATHER16_SUBSET_BY_SLIDE.get(slide_number, "source")
                directory = output_directory / subset
                if subset != "source":
                    directory /= "score" if tile_counts[subset, label] % 2 else "adapt"
                tile_counts[subset, label] += 1
                (directory / label).mkdir(parents=True, exist_ok=True)
                (directory / label / path.name).write_bytes(archive.read(path.as_posix()))
    for subset in TARGETS_BY_SHIFT["laboratories"]:
        shutil.copytree(
            output_directory / subset / "score",
            output_directory / "pooled/score",
            dirs_exist_ok=True,
        )


def score_variant(output_directory: Path, preset: str, variant: str, shift: str) -> dict:
    """Train `variant` unless its scores are saved, and return its F1 summary by test set."""
    scores_path = output_directory / f"{preset} {shift} {variant}.json"
    if not scores_path.exists():
        options = COMMON_OPTIONS | OPTIONS_BY_PRESET[preset] | QUICK_VARIANTS[variant]
        source = Source(folder=output_directory / "source", mpp=KATHER16_MPP)
        settings = SrmaSettings.of(preset, sources=[source], **options)
        test_names = list(TEST_MPP) if settings.is_supervised else TESTS_BY_SHIFT[shift]
        targets = [
            Unlabelled(output_directory / name / "adapt", TEST_MPP[name])
            for name in TARGETS_BY_SHIFT[shift]
        ]
        tests = [
            Source(folder=output_directory / name / "score", mpp=TEST_MPP[name])
            for name in test_names
        ]
        model_path = scores_path.with_suffix(".safetensors")
        result = train_srma(settings, targets, model_path, tests=tests, overwrite=True)
        summaries = [scores.summarise_f1() for scores in result.scores]
        scores_path.write_text(json.dumps(dict(zip(test_names, summaries, strict=True))))
    return json.loads(scores_path.read_text())


def list_shifts(variant: str) -> list[str]:
    """A source-only encoder sees no target, so one run is scored on both shifts."""
    return ["slides"] if variant.startswith("Source only") else list(TARGETS_BY_SHIFT)


def run_benchmark(data_directory: Path, output_directory: Path, preset: str, jobs: int) -> None:
    split_datasets(data_directory, output_directory)
    print("| Weighted F1 |", " | ".join(TEST_MPP), "|")
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        futures_by_variant = {
            variant: [
                pool.submit(score_variant, output_directory, preset, variant, shift)
                for shift in list_shifts(variant)
            ]
            for variant in (QUICK_VARIANTS if preset == "quick" else VARIANTS)
        }
        for variant, futures in futures_by_variant.items():
            summaries = {}
            for future in futures:
                summaries |= future.result()
            f1_scores = [summaries[name]["weighted_f1"] for name in TEST_MPP]
            row = " | ".join(f"{100 * mean:.1f} ± {100 * std:.1f}" for mean, std in f1_scores)
            print(f"| {variant} | {row} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--preset", choices=OPTIONS_BY_PRESET, default="quick", help="paper needs a GPU"
    )
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel runs")
    run_benchmark(**vars(parser.parse_args()))
