"""Train the bundled heatmap models from the output of prepare_colorectal.py. A rerun resumes."""

import argparse
from functools import partial
from pathlib import Path

from napari_srma import LocaliserSettings, train_localiser
from napari_srma.cli.terminal import show_progress_bar
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.datasets.recipe import read_recipe

RECIPE_PATH = Path(__file__).with_name("cam.toml")


def list_training_runs(teacher_path: str) -> dict[str, tuple[str, dict]]:
    """Return each model's method and options by name, in training order.

    The teacher has all ten tissue classes, so its CAM of normal mucosa excludes stroma. It
    initialises the three ResNet models and provides PixelCAM's seeds, and is not bundled.
    """
    teacher_options = {
        "classes": COLORECTAL_CLASSES.codes,
        "learning_rate": 1.5e-3,
        "head_boost": 3,
    }
    student_options = {
        "pretrained": teacher_path,
        "learning_rate": 5e-4,
        "head_boost": 10,
        "seed": 1,
    }
    return {
        "teacher": ("gradcampp", {**teacher_options, "steps": 2400}),
        "pixelcam": ("pixelcam", {**student_options, "seeds_from": teacher_path, "steps": 800}),
        "deepmil": ("deepmil", {**student_options, "steps": 500}),
        "gradcampp": ("gradcampp", {**student_options, "steps": 500}),
        "tscam": ("tscam", {"learning_rate": 4e-4, "steps": 3000, "train_attention": False}),
    }


def train_models(patch_directory: Path, output_directory: Path) -> None:
    runs = list_training_runs(str(output_directory / "teacher.safetensors"))
    for name, (method, options) in runs.items():
        model_path = output_directory / f"{name}.safetensors"
        if model_path.exists():
            continue
        settings = read_recipe(RECIPE_PATH, patch_directory, partial(LocaliserSettings.of, method))
        with show_progress_bar() as progress:
            train_localiser(settings.with_options(**options), model_path, progress=progress)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patch_directory", type=Path, help="the output of prepare_colorectal.py")
    parser.add_argument("output_directory", type=Path)
    train_models(**vars(parser.parse_args()))
