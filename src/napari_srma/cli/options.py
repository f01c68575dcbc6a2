"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_srma.core.settings import PrecisionSetting
from napari_srma.workflows.settings import EvaluateSettings, SegmentSettings

DEFAULT_SETTINGS = SegmentSettings()

SlidesArgument = Annotated[list[Path], Argument(help="Slides, or directories of slides.")]
OutputDirectoryOption = Annotated[Path, Option(help="Each slide gets a directory in here.")]
RoiOption = Annotated[str | None, Option(help="An annotation file, or X,Y,W,H in pixels.")]
MppOption = Annotated[float | None, Option(help=DEFAULT_SETTINGS.get_help("mpp"))]
ModelMppOption = Annotated[float | None, Option(help=DEFAULT_SETTINGS.get_help("model_mpp"))]
DeviceOption = Annotated[str, Option(help=DEFAULT_SETTINGS.get_help("device"))]
PrecisionOption = Annotated[PrecisionSetting, Option(help=DEFAULT_SETTINGS.get_help("precision"))]
WorkersOption = Annotated[
    int | None, Option(min=1, help="Processes on this machine. Unset: one for each GPU.")
]
SchedulerOption = Annotated[str | None, Option(help="The address of a dask scheduler to run on.")]
UnannotatedNegativeOption = Annotated[
    bool, Option("--unannotated-negative", help=EvaluateSettings.get_help("unannotated_negative"))
]
AllowUnsuitableOption = Annotated[
    bool, Option("--allow-unsuitable", help=DEFAULT_SETTINGS.get_help("allow_unsuitable"))
]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace a different, earlier result.")
]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
