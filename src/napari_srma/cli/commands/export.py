"""`napari-srma export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_srma.cli.options import OverwriteOption
from napari_srma.core.errors import InputError


def run_export(
    result: Annotated[Path, Argument(help="A result directory.")],
    out: Annotated[Path, Option(help="A .geojson, .ome.tif, .png or .csv file.")],
    qupath_names: Annotated[
        bool, Option("--qupath-names", help="Use QuPath's class names, such as Tumor.")
    ] = False,
    smooth: Annotated[bool, Option("--smooth", help="Smooth the outlines.")] = False,
    uncropped: Annotated[
        bool, Option("--uncropped", help="For a slide that QuPath opens with --no-crop.")
    ] = False,
    annotations: Annotated[
        bool, Option("--annotations", help="Write the slide's annotations instead of its map.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a result's map, or its slide's annotations, as one file."""
    from napari_srma.io.exports.segmentation import export, export_annotations
    from napari_srma.io.results.result_directory import load_result, read_summary
    from napari_srma.study.ground_truth import load_annotations

    if not annotations:
        export(
            load_result(result),
            out,
            overwrite=overwrite,
            uncropped=uncropped,
            qupath_names=qupath_names,
            smooth=smooth,
        )
        return
    if qupath_names or smooth:
        raise InputError("--annotations writes regions as drawn. Omit --qupath-names and --smooth.")
    saved = load_annotations(result)
    if not saved.regions:
        raise InputError(f"{result} has no annotations. Draw them in the Annotate panel.")
    export_annotations(saved, out, read_summary(result), uncropped=uncropped, overwrite=overwrite)
