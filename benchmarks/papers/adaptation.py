"""The adaptation paper's Table 2, on public samples. Arguments: DATA OUTPUT

Models and scores are saved in OUTPUT, and a rerun resumes. Each run adapts on the target's train
split, with its valid split for B-LOC and B-CL. The test splits are scored last.
"""

import json
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import get_data_directory
from benchmarks.papers.source_models import DATASET_MPP, SOURCE_METHODS, train_source_model
from napari_srma import adapt, validate
from napari_srma.core.atomic_write import write_atomically
from napari_srma.models.spec import read_spec

DOMAIN_SHIFTS = [("pcam", "glas"), ("ebhi", "glas"), ("glas", "pcam")]
ADAPTATION_METHODS = ["shot", "cdcl", "sfda-de", "adadsa", "guided"]
SCHEDULE_OPTIONS = {"steps": 72, "reviews": 4, "minutes": None}


class Experiment(NamedTuple):
    """One source model and its target dataset."""

    source: str
    target: str
    architecture: str
    source_selection: str = "b-cl"

    @property
    def name(self) -> str:
        return "_".join(self)

    @property
    def selections(self) -> list[str]:
        return ["label-free", "b-cl"] if self.target == "pcam" else ["label-free", "b-loc", "b-cl"]

    @property
    def methods(self) -> list[str]:
        """The applicable methods. AdaDSA needs batch norm, which TS-CAM lacks."""
        return [
            method
            for method in ADAPTATION_METHODS
            if (method, self.architecture) != ("adadsa", "tscam")
        ]

    def ensure_source_model(self, output_directory: Path) -> Path:
        return train_source_model(
            output_directory, self.source, self.architecture, self.source_selection
        )

    def get_adapted_path(self, output_directory: Path, method: str, selection: str) -> Path:
        return output_directory / "adapted" / f"{self.name}_{method}_{selection}.safetensors"


EXPERIMENTS = [
    *(
        Experiment(*shift, architecture)
        for shift in DOMAIN_SHIFTS
        for architecture in SOURCE_METHODS
    ),
    Experiment("ebhi", "glas", "deepmil", source_selection="b-loc"),
]


def run_adaptation(output_directory: Path, experiment: Experiment, method: str) -> None:
    model_paths = {
        selection: experiment.get_adapted_path(output_directory, method, selection)
        for selection in experiment.selections
    }
    if all(path.exists() for path in model_paths.values()):
        return
    label_free_path = model_paths.pop("label-free")
    adaptation = adapt(
        experiment.ensure_source_model(output_directory),
        output_directory / experiment.target / "train",
        label_free_path,
        also=model_paths,
        overwrite=True,
        method=method,
        valid=output_directory / experiment.target / "valid",
        mpp=DATASET_MPP[experiment.target],
        **SCHEDULE_OPTIONS,
    )
    print(*experiment, method, adaptation.outcome, file=sys.stderr, flush=True)


def compute_test_scores(
    output_directory: Path,
    experiment: Experiment,
    method: str | None = None,
    selection: str = "label-free",
) -> np.ndarray:
    """Return PxAP and accuracy out of 100, for the source model if `method` is None.

    Scores are cached by checkpoint, so selections that kept the same step share them.
    """
    if method is None:
        model_path, checkpoint_name = experiment.ensure_source_model(output_directory), "source"
    else:
        model_path = experiment.get_adapted_path(output_directory, method, selection)
        step = read_spec(model_path).history[-1]["kept"]["step"]
        checkpoint_name = f"{method}_{step}" if step else "source"
    scores_path = output_directory / "scores" / f"{experiment.name}_{checkpoint_name}.json"
    if not scores_path.exists():
        test_directory = output_directory / experiment.target / "test"
        scores = validate(test_directory, model=model_path, mpp=DATASET_MPP[experiment.target])
        with write_atomically(scores_path) as temporary_path:
            temporary_path.write_text(json.dumps([scores.pxap, scores.accuracy]))
    return 100 * np.array(json.loads(scores_path.read_text()), float)


def format_scores(scores: np.ndarray, sign: str = "") -> str:
    return " / ".join(f"{score:{sign}.1f}" for score in scores if not np.isnan(score))


def print_scores(output_directory: Path, experiment: Experiment) -> None:
    source, target, architecture, source_selection = experiment
    print(f"\n{source} → {target}, {architecture} chosen by {source_selection}")
    print(
        f"  {'source only':<12}{format_scores(compute_test_scores(output_directory, experiment))}"
    )
    for method in experiment.methods:
        line = f"  {method:<12}"
        for selection in experiment.selections:
            scores = compute_test_scores(output_directory, experiment, method, selection)
            line += f"{selection} {format_scores(scores):<14}"
        print(line)


def print_mean_gains(output_directory: Path) -> None:
    print("\nMean gain over source only, label-free. AdaDSA's gain for TS-CAM counts as 0.")
    for source, target in DOMAIN_SHIFTS:
        experiments = [Experiment(source, target, architecture) for architecture in SOURCE_METHODS]
        for method in ADAPTATION_METHODS:
            total_gain = sum(
                compute_test_scores(output_directory, experiment, method)
                - compute_test_scores(output_directory, experiment)
                for experiment in experiments
                if method in experiment.methods
            )
            mean_gain = format_scores(total_gain / len(experiments), sign="+")
            print(f"  {source} → {target} {method:<9}{mean_gain}")


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    for dataset in DATASET_MPP:
        with zipfile.ZipFile(data_directory / f"{dataset}.zip") as archive:
            archive.extractall(output_directory)
    for method in reversed(ADAPTATION_METHODS):
        for experiment in EXPERIMENTS:
            if method in experiment.methods:
                run_adaptation(output_directory, experiment, method)
    print("Each entry is PxAP / accuracy, or only accuracy for a dataset without masks.")
    for experiment in EXPERIMENTS:
        print_scores(output_directory, experiment)
    print_mean_gains(output_directory)


if __name__ == "__main__":
    run_benchmark(get_data_directory(), Path(sys.argv[2]))
