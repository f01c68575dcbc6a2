"""`napari-srma adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_srma.cli.options import (
    DEFAULT_SETTINGS,
    DeviceOption,
    JsonOption,
    MppOption,
    OverwriteOption,
)
from napari_srma.cli.review import KeepAnywayOption, StudyOption, print_review
from napari_srma.cli.terminal import print_report, print_warning, show_progress_bar
from napari_srma.cli.train_options import OutputModelOption
from napari_srma.training.sfda.settings import (
    DEFAULT_MINUTES,
    AdaptMethod,
    AdaptSelection,
    AdaptSettings,
)

_DEFAULTS = AdaptSettings()
_get_help = AdaptSettings.get_help


def run_adapt(
    model: Annotated[str, Argument(help=DEFAULT_SETTINGS.get_help("model"))],
    targets: Annotated[
        list[Path], Argument(help="Slides, slide directories or patch directories.")
    ],
    out: OutputModelOption,
    method: Annotated[AdaptMethod, Option(help=_get_help("method"))] = _DEFAULTS.method,
    minutes: Annotated[
        float | None,
        Option(help=f"The time budget: {DEFAULT_MINUTES}, unless --steps alone is given."),
    ] = None,
    steps: Annotated[int | None, Option(help=_get_help("steps"))] = None,
    select: Annotated[AdaptSelection, Option(help=_get_help("select"))] = _DEFAULTS.select,
    valid: Annotated[Path | None, Option(help=_get_help("valid"))] = None,
    mpp: MppOption = None,
    learning_rate: Annotated[float | None, Option(help=_get_help("learning_rate"))] = None,
    seed: int = _DEFAULTS.seed,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    study: StudyOption = None,
    keep_anyway: KeepAnywayOption = False,
    overwrite: OverwriteOption = False,
    json: JsonOption = False,
) -> None:
    """Adapt a model to your own slides, without labels. The same command resumes after a stop."""
    from napari_srma.workflows.adapt import AdaptOptions, adapt

    options: AdaptOptions = {
        "method": method,
        "select": select,
        "valid": valid,
        "mpp": mpp,
        "seed": seed,
        "learning_rate": learning_rate,
        "device": device,
    }
    if steps is not None:
        options.update({"steps": steps, "minutes": None})
    if minutes is not None:
        options["minutes"] = minutes
    with show_progress_bar() as progress:
        result = adapt(
            model,
            targets,
            out,
            study=study,
            keep_anyway=keep_anyway,
            overwrite=overwrite,
            progress=progress,
            **options,
        )
    for note in result.notes:
        print_warning(note)
    if json:
        report = {
            "model": str(out),
            "changed": result.is_changed,
            "outcome": result.outcome,
            "kept": result.selected_scores,
            "reviews": result.reviews,
            "review": result.review and result.review.model_dump(mode="json"),
        }
        print_report(report, as_json=True)
        return
    if result.review is None:
        print(f"Wrote {out}. {result.outcome}")
    else:
        print(f"Wrote {out}.")
        print_review(result.review)
