"""`napari-srma train`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from napari_srma.cli.commands.train_localiser import METHOD_SUMMARIES, create_train_command
from napari_srma.cli.commands.train_srma import MultiValueCommand, run_train_srma
from napari_srma.cli.options import DEFAULT_SETTINGS, DeviceOption, OverwriteOption
from napari_srma.cli.slide_labels import FreeOfOption, MatchOption, add_slide_labels
from napari_srma.cli.terminal import print_report, print_warning, show_progress_bar
from napari_srma.cli.train_options import (
    DataArgument,
    OutputModelOption,
    PatchMppOption,
    RecipeOption,
    build_settings,
)
from napari_srma.training.supervised.settings import TrainSettings

app = Typer(help="Train a model.", no_args_is_help=True)


@app.command("supervised")
def run_train_supervised(
    data: DataArgument,
    out: OutputModelOption,
    mpp: PatchMppOption = None,
    recipe: RecipeOption = None,
    free_of: FreeOfOption = None,
    match: MatchOption = None,
    steps: Annotated[int | None, Option(help=TrainSettings.get_help("steps"))] = None,
    pretrained: Annotated[str | None, Option(help=TrainSettings.get_help("pretrained"))] = None,
    model_mpp: Annotated[float | None, Option(help=TrainSettings.get_help("model_mpp"))] = None,
    valid_fraction: Annotated[
        float | None, Option(help=TrainSettings.get_help("valid_fraction"))
    ] = None,
    cache_directory: Annotated[
        Path | None, Option(help=TrainSettings.get_help("cache_directory"))
    ] = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a tissue model on annotated slides or labelled patches. Rerun it to resume."""
    from napari_srma.datasets.tiles.sources import list_labelled_data
    from napari_srma.workflows.train.supervised import train_supervised

    overrides = {
        "steps": steps,
        "pretrained": pretrained,
        "model_mpp": model_mpp,
        "valid_fraction": valid_fraction,
        "cache_directory": cache_directory,
        "learning_rate": learning_rate,
        "seed": seed,
        "device": device,
    }
    settings = build_settings(TrainSettings, data, mpp, recipe, overrides)
    settings = add_slide_labels(settings, free_of, match)
    labelled_data = list_labelled_data(settings.sources)
    if any(source.mpp is None for source, _ in labelled_data.patch_sources):
        print_warning(f"No resolution was given, so patches are resized to {settings.patch_px} px.")
    for slide in labelled_data.slides:
        if not slide.is_labelled:
            print_warning(f"{slide.slide_path.name} has no annotation file, so it is unlabelled.")
    with show_progress_bar() as progress:
        model = train_supervised(settings, out, overwrite=overwrite, progress=progress)
    print(f"Wrote {out}, with the classes {', '.join(model.spec.classes.codes)}.")
    if validation := model.spec.history[-1].get("validation"):
        print("Scores on the held-out slides:")
        print_report(validation, as_json=False)


app.command("srma", cls=MultiValueCommand)(run_train_srma)
for method, summary in METHOD_SUMMARIES.items():
    app.command(method, help=f"{summary} Run it again to resume after a stop.")(
        create_train_command(method)
    )
