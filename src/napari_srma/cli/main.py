"""The `napari-srma` command. Each subcommand imports its workflow only when it runs."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer
from typer.main import get_group

from napari_srma.cli.commands import train
from napari_srma.cli.commands.accept import run_accept
from napari_srma.cli.commands.adapt import run_adapt
from napari_srma.cli.commands.cam import run_cam
from napari_srma.cli.commands.evaluate import run_evaluate
from napari_srma.cli.commands.export import run_export
from napari_srma.cli.commands.measure import run_measure
from napari_srma.cli.commands.report import run_report
from napari_srma.cli.commands.segment import run_segment
from napari_srma.cli.commands.validate import run_validate
from napari_srma.cli.options import JsonOption, MppOption
from napari_srma.cli.terminal import print_error, print_report
from napari_srma.core.errors import GpuMemoryError, InputError, is_out_of_memory

_DISPLAY_VARIABLES = {"DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"}
_GC_THRESHOLD = 20_000
"""With the default threshold, garbage collection slows the import of torch."""
_SWITCH_INTERVAL_SECONDS = 0.0002
"""While torch is imported, reader threads wait this long for the GIL after each decoded tile."""

app = Typer(
    help="Tissue segmentation of whole slides, for research use. "
    "With no command, opens napari on the slides or the study given.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("segment")(run_segment)
app.command("cam")(run_cam)
app.command("evaluate")(run_evaluate)
app.command("measure")(run_measure)
app.command("accept")(run_accept)
app.command("report")(run_report)
app.command("export")(run_export)
app.command("adapt")(run_adapt)
app.add_typer(train.app, name="train")


def _open_window(slides: list[Path], mpp: float | None = None, demo: bool = False) -> None:
    if not any(map(find_spec, ("PyQt6", "PySide6"))):
        raise InputError("The window needs Qt. Install napari-srma with its [app] extra.")
    if sys.platform == "linux" and _DISPLAY_VARIABLES.isdisjoint(os.environ):
        raise InputError("There is no display for the window. `napari-srma segment` needs none.")
    from napari_srma.gui.plugin.launch import run_application

    run_application(slides, mpp, demo)


@app.command("view")
def run_view(
    slides: Annotated[list[Path] | None, Argument()] = None, mpp: MppOption = None
) -> None:
    """Open napari on slides, results, annotations or a study, with the panels docked."""
    _open_window(slides or [], mpp)


@app.command("demo")
def run_demo() -> None:
    """Open napari on a sample, and segment it."""
    _open_window([], demo=True)


@app.command("info")
def run_info(
    file: Annotated[str | None, Argument()] = None, mpp: MppOption = None, json: JsonOption = False
) -> None:
    """Describe a slide, model, result or annotation file; with no file, this computer."""
    from napari_srma.workflows.info import describe_file, describe_system

    print_report(describe_file(file, mpp) if file else describe_system(), json)


app.command("validate")(run_validate)


def _skip_final_collection() -> None:
    """Skip the 0.5 s garbage collection at exit, unless Triton would report leaked objects."""
    if "triton" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] not in {*get_group(app).commands, "--help", "-h"}:
        arguments = ["view", *arguments]
    # Without transparent huge pages, page faults take a tenth of the inference time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if arguments[0] not in {"view", "demo"}:  # A window's discarded layers must be freed promptly.
        gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    # A damaged file is reported by one `InputError`, so the TIFF parser's warnings are suppressed.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # Notes about an annotation file reach the terminal even while a cohort logs to its file.
    logging.getLogger("napari_srma.io.annotations").addHandler(logging.lastResort)  # type: ignore[arg-type]
    for stream in (sys.stdout, sys.stderr):  # An ASCII locale cannot encode "µ" or a slide's name.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    atexit.register(_skip_final_collection)
    try:
        app(arguments, prog_name="napari-srma")
    except InputError as error:
        print_error(error)
        sys.exit(2)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print_error(GpuMemoryError())
        sys.exit(2)
