"""`napari-srma validate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from napari_srma.cli.options import (
    DEFAULT_SETTINGS,
    DeviceOption,
    JsonOption,
    ModelMppOption,
    MppOption,
)
from napari_srma.cli.slide_labels import FreeOfOption, MatchOption, parse_free_of, parse_matches
from napari_srma.cli.terminal import print_report, show_progress_bar


def run_validate(
    model: Annotated[str, Argument(help=DEFAULT_SETTINGS.get_help("model"))],
    dataset: Annotated[
        list[Path],
        Argument(help="Directories of annotated slides, or with one subdirectory per class."),
    ],
    mpp: MppOption = None,
    free_of: FreeOfOption = None,
    match: MatchOption = None,
    model_mpp: ModelMppOption = None,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    json: JsonOption = False,
) -> None:
    """Score a model on annotated slides or labelled patches."""
    from napari_srma.workflows.validate import validate

    with show_progress_bar() as progress:
        scores = validate(
            dataset,
            progress,
            model=model,
            mpp=mpp,
            model_mpp=model_mpp,
            device=device,
            free_of=parse_free_of(free_of),
            matches=parse_matches(match),
        )
    report = scores.model_dump()
    if not json and "slides" in report:
        slide_report = report.pop("slides")
        report |= slide_report.pop("per_slide")
        if scores.accepted:  # The top-level scores are the patches'.
            report["slides"] = slide_report
    print_report(report, json)
