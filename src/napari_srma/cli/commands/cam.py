"""`napari-srma cam`."""

from typing import Annotated

from typer import Option

from napari_srma.cli.options import (
    AllowUnsuitableOption,
    DeviceOption,
    MppOption,
    OutputDirectoryOption,
    OverwriteOption,
    PrecisionOption,
    RoiOption,
    SchedulerOption,
    SlidesArgument,
    WorkersOption,
)
from napari_srma.cli.slide_jobs import parse_roi, run_slide_jobs
from napari_srma.workflows.settings import CamSettings

_DEFAULTS = CamSettings()


def run_cam(
    slides: SlidesArgument,
    out: OutputDirectoryOption,
    model: Annotated[list[str] | None, Option(help=CamSettings.get_help("models"))] = None,
    target: Annotated[str | None, Option("--class", help=CamSettings.get_help("target"))] = None,
    threshold: Annotated[
        float, Option(help=CamSettings.get_help("threshold"))
    ] = _DEFAULTS.threshold,
    mpp: MppOption = None,
    model_mpp: Annotated[float | None, Option(help=CamSettings.get_help("model_mpp"))] = None,
    roi: RoiOption = None,
    device: DeviceOption = _DEFAULTS.device,
    precision: PrecisionOption = _DEFAULTS.precision,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    allow_unsuitable: AllowUnsuitableOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Map where models see a class, and write heatmaps, masks, outlines and a figure."""
    from napari_srma.workflows.cohort.jobs import CamJob

    settings = CamSettings(
        models=model or _DEFAULTS.models,
        target=target,
        threshold=threshold,
        mpp=mpp,
        model_mpp=model_mpp,
        device=device,
        precision=precision,
        allow_unsuitable=allow_unsuitable,
    )
    job = CamJob(settings=settings, region=parse_roi(roi), overwrite=overwrite)
    run_slide_jobs(slides, out, job, workers, scheduler)
