"""`napari-srma train deepmil|gradcampp|tscam|pixelcam|unet`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from napari_srma.cli.options import DEFAULT_SETTINGS, DeviceOption, OverwriteOption
from napari_srma.cli.slide_labels import FreeOfOption, MatchOption, add_slide_labels
from napari_srma.cli.terminal import print_warning, show_progress_bar
from napari_srma.cli.train_options import (
    DataArgument,
    OutputModelOption,
    PatchMppOption,
    RecipeOption,
    build_settings,
)
from napari_srma.core.text import format_value
from napari_srma.datasets.recipe import Preset
from napari_srma.models.spec import BackboneName, LocalisationMethod
from napari_srma.training.wsol.settings import LocaliserSettings, SelectionRule

METHOD_SUMMARIES: dict[LocalisationMethod, str] = {
    "deepmil": "Train DeepMIL, an attention model, from image labels.",
    "gradcampp": "Train a classifier for GradCAM++ from image labels.",
    "tscam": "Train TS-CAM, a transformer, from image labels.",
    "pixelcam": "Train PixelCAM from image labels and another model's heatmaps.",
    "unet": "Train U-Net from masks, as the fully supervised baseline.",
}
_get_help = LocaliserSettings.get_help


def create_train_command(method: LocalisationMethod) -> Callable[..., None]:
    def run_train_localiser(
        data: DataArgument,
        out: OutputModelOption,
        preset: Annotated[Preset, Option(help="paper needs a GPU.")] = "quick",
        valid: Annotated[Path | None, Option(help=_get_help("valid"))] = None,
        select: Annotated[SelectionRule | None, Option(help=_get_help("select"))] = None,
        mpp: PatchMppOption = None,
        model_mpp: Annotated[float | None, Option(help=_get_help("model_mpp"))] = None,
        recipe: RecipeOption = None,
        free_of: FreeOfOption = None,
        match: MatchOption = None,
        backbone: Annotated[BackboneName | None, Option(help=_get_help("backbone"))] = None,
        gated: Annotated[bool, Option("--gated", help=_get_help("gated"))] = False,
        seeds_from: Annotated[str | None, Option(help=_get_help("seeds_from"))] = None,
        pretrained: Annotated[str | None, Option(help=_get_help("pretrained"))] = None,
        steps: Annotated[int | None, Option(help=_get_help("steps"))] = None,
        epochs: Annotated[int | None, Option(help=_get_help("epochs"))] = None,
        cache_directory: Annotated[Path | None, Option(help=_get_help("cache_directory"))] = None,
        learning_rate: float | None = None,
        seed: int | None = None,
        device: DeviceOption = DEFAULT_SETTINGS.device,
        overwrite: OverwriteOption = False,
    ) -> None:
        from napari_srma.datasets.tiles.sources import list_labelled_data
        from napari_srma.workflows.train.localiser import get_curve_path, train_localiser

        if not recipe and len(data) == 1 and (data[0] / "train").is_dir():
            if valid is None and (data[0] / "valid").is_dir():
                valid = data[0] / "valid"
            data = [data[0] / "train"]
        options: dict[str, Any] = {
            "valid": valid,
            "select": select,
            "model_mpp": model_mpp,
            "backbone": backbone,
            "gated": gated or None,
            "seeds_from": seeds_from,
            "pretrained": pretrained,
            "steps": steps,
            "epochs": epochs,
            "cache_directory": cache_directory,
            "learning_rate": learning_rate,
            "seed": seed,
            "device": device,
        }
        settings = build_settings(
            partial(LocaliserSettings.of, method, preset), data, mpp, recipe, options
        )
        if epochs and not steps:
            settings = settings.with_options(steps=None)
        settings = add_slide_labels(settings, free_of, match)
        labelled_data = list_labelled_data(settings.sources)
        if any(source.mpp is None for source, _ in labelled_data.patch_sources):
            print_warning(
                f"No resolution was given, so images are resized to {settings.image_px} px. "
                "To use the model on slides, give --mpp."
            )
        for slide in labelled_data.slides:
            if not slide.is_labelled:
                print_warning(f"{slide.slide_path.name} has no annotation file, so it is unused.")
        with show_progress_bar() as progress:
            model = train_localiser(settings, out, overwrite=overwrite, progress=progress)
        scores = model.spec.history[-1]["kept"]
        summary = ", ".join(f"{name} {format_value(value)}" for name, value in scores.items())
        print(f"Wrote {out} ({summary}) and {get_curve_path(out).name}.")

    return run_train_localiser
