"""Version 0.4.0's models, adapted without labels to the corpus. The same command resumes."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from benchmarks.accuracy.cam_accuracy import score_heatmap_model
from benchmarks.accuracy.tissue_model import TUMOUR_FREE_SLIDES, VALIDATION_CARCINOMA
from benchmarks.common import CAM_MODELS, print_result
from napari_srma import adapt, evaluate, segment
from napari_srma.core.atomic_write import write_atomically
from napari_srma.models.spec import read_spec
from napari_srma.training.sfda.settings import AdaptMethod
from recipes.cams.train import extract_release_model
from recipes.colorectal.build_slides import IGNORED_BOXES

TISSUE_MODEL = "colorectal"


def score_tissue_model(slide_directory: Path, model_path: Path) -> dict[str, Any]:
    correct_count, point_count, false_tumour = 0, 0, {}
    for name in (VALIDATION_CARCINOMA, *TUMOUR_FREE_SLIDES):
        result = segment(slide_directory / f"{name}.tiff", model=model_path)
        confusion = evaluate(result, slide_directory / f"{name}.geojson").pooled_scores.confusion
        correct_count += confusion.accuracy * confusion.counts.sum()
        point_count += confusion.counts.sum()
        if name != VALIDATION_CARCINOMA:
            false_tumour[name] = result.labels.compute_tissue_fractions()["TUM"]
    return {"accuracy": float(correct_count / point_count), "false_tumour": false_tumour}


def get_cached_scores(model_path: Path, corpus_directory: Path) -> dict[str, Any]:
    """Score `model_path` on the validation slides, unless the JSON file beside it exists."""
    scores_path = model_path.with_suffix(".json")
    if not scores_path.exists():
        is_tissue_model = read_spec(model_path).segments_tissue
        score_model = score_tissue_model if is_tissue_model else score_heatmap_model
        scores = score_model(corpus_directory / "valid/slides", model_path)
        with write_atomically(scores_path) as temporary_path:
            temporary_path.write_text(json.dumps(scores))
    return json.loads(scores_path.read_bytes())


def adapt_model(original_path: Path, method: str, arguments: argparse.Namespace) -> Path:
    """Return the adapted model, or `original_path` if adaptation kept the original weights."""
    name = f"{original_path.stem}-{method}-{arguments.select}-{arguments.steps or 'timed'}"
    model_path = arguments.output_directory / f"{name}.safetensors"
    if not model_path.exists():
        # The slides with test areas are left out whole, since adaptation reads no annotations.
        slide_paths = sorted(arguments.corpus_directory.glob("train/slides/*.tiff"))
        targets = [path for path in slide_paths if path.stem not in IGNORED_BOXES]
        budget = {"steps": arguments.steps, "minutes": None} if arguments.steps else {}
        adapt(original_path, targets, model_path, method=method, select=arguments.select, **budget)
    entry = read_spec(model_path).history[-1]
    print(f"  {original_path.stem}, {method}: {entry['outcome']}")
    return model_path if entry["kept"]["step"] else original_path


def benchmark_model(original_path: Path, method: str, arguments: argparse.Namespace) -> float:
    """Print the scores before and after adaptation, and return the gain in accuracy or PxAP."""
    before, after = (
        get_cached_scores(path, arguments.corpus_directory)
        for path in (original_path, adapt_model(original_path, method, arguments))
    )
    metric = "accuracy" if "accuracy" in before else "pxap"
    print_result(f"    Validation points: {metric}", f"{before[metric]:.3f} → {after[metric]:.3f}")
    for name, fraction in before["false_tumour"].items():
        change = f"{fraction:.2%} → {after['false_tumour'][name]:.2%}"
        print_result(f"    False tumour on {name}", change)
    return after[metric] - before[metric]


def main() -> None:
    methods, models = get_args(AdaptMethod), [TISSUE_MODEL, *CAM_MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus_directory", type=Path, help="the output of build_data.py")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--steps", type=int, help="in place of the default time budget")
    parser.add_argument("--select", choices=["label-free", "last"], default="label-free")
    arguments = parser.parse_args()
    for method in arguments.methods:
        gains = {
            model: benchmark_model(
                extract_release_model(model, arguments.output_directory), method, arguments
            )
            for model in arguments.models
            if (model, method) != ("tscam", "adadsa")
        }
        if TISSUE_MODEL in gains:
            print_result(f"{method}: gain in accuracy", f"{100 * gains.pop(TISSUE_MODEL):+.1f}")
        if gains:
            mean_gain = f"{100 * fmean(gains.values()):+.1f} ({', '.join(gains)})"
            print_result(f"{method}: mean gain in PxAP", mean_gain)


if __name__ == "__main__":
    main()
