"""Train and calibrate the bundled heatmap models. The same command resumes after a stop."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from recipes.cams.calibrate import CARCINOMA_SLIDE, TUMOUR_FREE_SLIDES, calibrate_model

RECIPE_PATH = Path(__file__).with_name("recipe.toml")
_RELEASE_COMMIT = "e210a81"


class Stage(NamedTuple):
    pretrained: str
    """The initial model, relative to the output directory and without its extension."""
    steps: int
    learning_rate: float


# The three ResNets share most of their training, through PixelCAM's backbone.
STAGES = {
    "pixelcam": Stage("0.4.0/pixelcam", steps=4000, learning_rate=7e-4),
    "deepmil": Stage("uncalibrated/pixelcam", steps=1000, learning_rate=4e-4),
    "gradcampp": Stage("uncalibrated/pixelcam", steps=1000, learning_rate=4e-4),
    "tscam": Stage("0.4.0/tscam", steps=4500, learning_rate=4e-4),
}


def extract_release_model(name: str, output_directory: Path) -> Path:
    """Write version 0.4.0's model `name`, from git, to `0.4.0/` in `output_directory`."""
    path = output_directory / f"0.4.0/{name}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"{_RELEASE_COMMIT}:src/napari_srma/weights/{path.name}"
    path.write_bytes(subprocess.check_output(["git", "show", source], cwd=RECIPE_PATH.parent))
    return path


def link_training_data(corpus_directory: Path, data_directory: Path) -> None:
    """Link the corpus's `train`, and as `slides` its colorectal slides that are not held out."""
    targets = {data_directory / "train": corpus_directory / "train"}
    for path in corpus_directory.glob("train/slides/*"):
        if path.stem not in {CARCINOMA_SLIDE, *TUMOUR_FREE_SLIDES}:
            targets[data_directory / "slides" / path.name] = path
    for link, target in targets.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target.resolve())


def train_model(method: str, output_directory: Path, step_factor: float, device: str) -> Path:
    """Run `napari-srma train` unless its output exists, and return the uncalibrated model."""
    stage, model_path = STAGES[method], output_directory / f"uncalibrated/{method}.safetensors"
    if model_path.exists():
        return model_path
    pretrained_path = output_directory / f"{stage.pretrained}.safetensors"
    options = {
        "--recipe": RECIPE_PATH,
        "--pretrained": pretrained_path,
        "--steps": round(stage.steps * step_factor),
        "--learning-rate": stage.learning_rate,
        "--seed": list(STAGES).index(method),
        "--cache-directory": output_directory / "cache",
        "--device": device,
        "--out": model_path,
    }
    if method == "pixelcam":
        options["--seeds-from"] = pretrained_path
    command = [sys.executable, "-m", "napari_srma", "train", method, output_directory / "data"]
    subprocess.run(command + [f"{name}={value}" for name, value in options.items()], check=True)
    return model_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus_directory", type=Path, help="the output of build_data.py")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--step-factor", type=float, default=1, help="scales each model's steps")
    parser.add_argument("--device", default="auto", help="the training device")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory.resolve()
    link_training_data(arguments.corpus_directory, output_directory / "data")
    for method in arguments.models:
        extract_release_model(method, output_directory)
        model_path = train_model(method, output_directory, arguments.step_factor, arguments.device)
        calibrated_path = output_directory / model_path.name
        if not calibrated_path.exists():
            slide_directory = arguments.corpus_directory / "train/slides"
            calibrate_model(model_path, slide_directory, calibrated_path)


if __name__ == "__main__":
    main()
