"""Train each localiser on GlaS and score it on the 80 test images. Arguments: DATA OUTPUT

The models are saved in OUTPUT, and a rerun resumes.
"""

import sys
import time
import zipfile
from pathlib import Path

from benchmarks.common import get_data_directory, print_result
from napari_srma import LocaliserSettings, Source, train_localiser, validate

PAPER_PXAP = {"deepmil": 79.9, "gradcampp": 76.8, "tscam": 65.4, "pixelcam": None, "unet": 95.8}


def train_model(method: str, glas_directory: Path, output_directory: Path) -> dict[str, Path]:
    """Train the model unless it exists, and return its path for each checkpoint selection."""
    selections = ["b-loc"] if method == "unet" else ["b-loc", "b-cl", "both"]
    model_paths = {name: output_directory / f"{method}-{name}.safetensors" for name in selections}
    if model_paths["b-loc"].exists():
        return model_paths
    settings = LocaliserSettings.of(
        method,
        sources=[Source(folder=glas_directory / "train")],
        valid=glas_directory / "valid",
        select="b-loc",
    )
    other_paths = {name: model_paths[name] for name in selections[1:]}
    start_time = time.perf_counter()
    train_localiser(settings, model_paths["b-loc"], also=other_paths, overwrite=True)
    minutes = (time.perf_counter() - start_time) / 60
    image_count = len(list(glas_directory.glob("train/images/*/*")))
    epoch_count = settings.steps * settings.batch / image_count
    print_result(
        f"{method}: {settings.backbone}, {epoch_count:.0f} epochs of {settings.view_px} px crops",
        f"{minutes:.1f} min",
    )
    return model_paths


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    with zipfile.ZipFile(data_directory / "glas.zip") as archive:
        archive.extractall(output_directory)
    glas_directory = output_directory / "glas"
    for method, paper_pxap in PAPER_PXAP.items():
        for selection, model_path in train_model(method, glas_directory, output_directory).items():
            scores = validate(glas_directory / "test", model=model_path)
            summary = f"PxAP {100 * scores.pxap:.1f}"
            if scores.accuracy is not None:
                summary += f", accuracy {100 * scores.accuracy:.1f}"
            print_result(f"{method}, {selection} (paper: {paper_pxap})", summary)


if __name__ == "__main__":
    run_benchmark(get_data_directory(), Path(sys.argv[2]))
