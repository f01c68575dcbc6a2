"""`napari-srma segment`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from napari_srma.cli.options import (
    DEFAULT_SETTINGS,
    AllowUnsuitableOption,
    DeviceOption,
    ModelMppOption,
    MppOption,
    OutputDirectoryOption,
    OverwriteOption,
    PrecisionOption,
    RoiOption,
    SchedulerOption,
    SlidesArgument,
    UnannotatedNegativeOption,
    WorkersOption,
)
from napari_srma.cli.slide_jobs import parse_roi, run_slide_jobs
from napari_srma.models.spec import DEFAULT_MODEL
from napari_srma.workflows.settings import EvaluateSettings, SegmentSettings


def run_segment(
    slides: SlidesArgument,
    out: OutputDirectoryOption,
    model: Annotated[str, Option(help=SegmentSettings.get_help("model"))] = DEFAULT_MODEL,
    mpp: MppOption = None,
    roi: RoiOption = None,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    precision: PrecisionOption = DEFAULT_SETTINGS.precision,
    smooth: Annotated[
        bool, Option(help=SegmentSettings.get_help("smooth"))
    ] = DEFAULT_SETTINGS.smooth,
    stride: Annotated[int | None, Option(help=SegmentSettings.get_help("stride"))] = None,
    model_mpp: ModelMppOption = None,
    measure: Annotated[bool, Option("--measure", help="Also measure, and write reports.")] = False,
    heatmap: Annotated[
        list[str] | None, Option(help="Also this model's heatmap; may be repeated.")
    ] = None,
    truth: Annotated[
        Path | None, Option(help="A directory of ground truth, named as the slides are.")
    ] = None,
    classes: Annotated[Path | None, Option(help="A class table for the ground truth.")] = None,
    unannotated_negative: UnannotatedNegativeOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    allow_unsuitable: AllowUnsuitableOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Map the tissue classes of slides, and write masks, outlines and areas.
    On many slides, the same command resumes after a stop."""
    from napari_srma.io.annotations.class_table import read_class_table
    from napari_srma.workflows.cohort.jobs import SegmentJob

    settings = SegmentSettings(
        model=model,
        mpp=mpp,
        device=device,
        precision=precision,
        smooth=smooth,
        stride=stride,
        model_mpp=model_mpp,
        allow_unsuitable=allow_unsuitable,
    )
    scoring = EvaluateSettings(
        matches=read_class_table(classes) if classes else {},
        unannotated_negative=unannotated_negative,
    )
    job = SegmentJob(
        settings=settings,
        region=parse_roi(roi),
        overwrite=overwrite,
        measure=measure,
        heatmaps=tuple(heatmap or ()),
    )
    run_slide_jobs(slides, out, job, workers, scheduler, truth, scoring)
