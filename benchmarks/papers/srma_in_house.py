"""The SRMA paper's in-house experiment: from public patches to another laboratory's slides.

A rerun resumes, and keeps each finished run's scores and model. A GPU is used if there is one.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path

import numpy as np

from benchmarks.papers.srma_in_house_data import PATCH_MPP, prepare_patches
from napari_srma import Source, SrmaSettings, Unlabelled, train_srma

SOURCE_MPP = {"train/kather16-whole": 0.495, "train/nct": 0.5}
COMMON_OPTIONS = {
    # About 125 labels for each class of each source. The paper has 111.
    "labels": (1000, 400),
    # The NCT tiles have three classes, and Kather-16 has eight.
    "ratios": (2, 1, 3),
    "target_tiles": 20_000,
    "runs": 1,
    "dense_steps": 0,
    "minutes": None,
}
OPTIONS_BY_ROW = {
    "srma": {},
    "source-only-jitter": {"method": "source-only"},
    "source-only": {"method": "source-only", "stain_jitter": False},
    "moco": {"method": "moco"},
    "sra": {"method": "sra"},
    "srma-in-domain-only": {"cross_domain": "off"},
    "srma-as-published": {"stain_jitter": False, "label_weight": 0},
}
MAIN_ROWS = "srma", "source-only-jitter"
TEST_NAMES = "regions", "points"
SUPERVISED_STEP_FACTOR = 4 / 3
"""A contrastive step costs this many supervised ones: it augments and encodes a second view."""


def run_row(settings: SrmaSettings, patch_directory: Path, scores_path: Path) -> None:
    """Train and score one model, and write it beside `scores_path`."""
    start_seconds = time.process_time()
    result = train_srma(
        settings,
        Unlabelled(patch_directory / "target", PATCH_MPP),
        scores_path.with_suffix(".safetensors"),
        tests=[Source(folder=patch_directory / name, mpp=PATCH_MPP) for name in TEST_NAMES],
        overwrite=True,
    )
    scores = {
        name: run_scores.runs[0].model_dump(include={"weighted_f1", "f1", "confusion"})
        for name, run_scores in zip(TEST_NAMES, result.scores, strict=True)
    }
    # After a resume, this covers only the last part of the run.
    cpu_minutes = (time.process_time() - start_seconds) / 60
    scores_path.write_text(json.dumps(scores | {"steps": settings.steps, "minutes": cpu_minutes}))


def format_mean(values: list[float]) -> str:
    """Format the mean, with the sample standard deviation if there are several values."""
    deviation = f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{np.mean(values):.1f}{deviation}"


def print_table(run_directory: Path) -> None:
    print("| Weighted F1 | Regions | Points | Seeds | Steps | CPU minutes a run |")
    print("|---" * 6 + "|")
    for row in OPTIONS_BY_ROW:
        runs = [json.loads(path.read_bytes()) for path in run_directory.glob(f"{row}-seed*.json")]
        if runs:
            f1_cells = [
                format_mean([100 * run[name]["weighted_f1"] for run in runs]) for name in TEST_NAMES
            ]
            minutes = np.median([run["minutes"] for run in runs])
            cells = row, *f1_cells, len(runs), runs[0]["steps"], f"{minutes:.1f}"
            print("|", " | ".join(map(str, cells)), "|")


def run_benchmark(
    data_directory: Path,
    output_directory: Path,
    *,
    steps: int,
    rows: list[str],
    seeds: int,
    options: list[str],
    cache_directory: Path | None,
) -> None:
    patch_directory = output_directory / "patches"
    prepare_patches(data_directory, patch_directory, cache_directory or output_directory / "cache")
    run_name = ",".join([f"steps={steps}", *sorted(options)]).replace('"', "")
    run_directory = output_directory / run_name
    run_directory.mkdir(exist_ok=True)
    sources = [Source(folder=data_directory / name, mpp=mpp) for name, mpp in SOURCE_MPP.items()]
    common_options = COMMON_OPTIONS | tomllib.loads("\n".join(options))
    for seed in range(seeds):
        for row in rows:
            scores_path = run_directory / f"{row}-seed{seed}.json"
            if scores_path.exists() or (seed > 0 and row not in MAIN_ROWS):
                continue
            print(f"Training {scores_path.stem}", flush=True)
            row_options = common_options | OPTIONS_BY_ROW[row]
            settings = SrmaSettings.of(sources=sources, seed=seed, **row_options)
            step_count = round(steps * SUPERVISED_STEP_FACTOR) if settings.is_supervised else steps
            run_row(settings.with_options(steps=step_count), patch_directory, scores_path)
    print_table(run_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="from recipes.colorectal.build_data")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--steps", type=int, required=True, help="each run's compute budget, in contrastive steps"
    )
    parser.add_argument("--rows", nargs="+", choices=OPTIONS_BY_ROW, default=list(OPTIONS_BY_ROW))
    parser.add_argument("--seeds", type=int, default=3, help=f"for {' and '.join(MAIN_ROWS)}")
    parser.add_argument(
        "--options", nargs="+", default=[], help="SrmaSettings fields as TOML, such as batch=256"
    )
    parser.add_argument("--cache-directory", type=Path, help="a training run's tile cache")
    run_benchmark(**vars(parser.parse_args()))
