"""Exporting a result or annotations as one file, in the format of its extension."""

from pathlib import Path

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.maps import Segmentation
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.exports.geojson import write_annotation_geojson, write_geojson
from napari_srma.io.exports.rasters import write_label_png, write_label_tiff
from napari_srma.io.exports.tables import write_areas


def export(
    result: Segmentation,
    path: str | Path,
    *,
    overwrite: bool = False,
    uncropped: bool = False,
    qupath_names: bool = False,
    smooth: bool = False,
) -> None:
    """Write `result`'s labels, including corrections, in the format of `path`'s extension.

    Args:
        result: The result to export.
        path: A mask with one pixel per map pixel (.ome.tif, .png), outlines in full-resolution
            slide pixels (.geojson), or class areas in mm² (.csv).
        overwrite: Replace an existing file with different content.
        uncropped: Measure outlines from the corner of the scanner's whole frame, for a slide that
            QuPath opens without cropping it to the scanned area.
        qupath_names: Classify outlines by QuPath's names, such as "Tumor", instead of by code.
        smooth: Smooth the outlines. Neighbours still share their borders, and the centre of each
            map pixel stays in its class.

    Raises:
        ResultExistsError: `path` has different content and `overwrite` is false.
        InputError: The extension is unsupported or takes no outline options, or `path` cannot be
            written.
    """
    path = Path(path)
    if (qupath_names or smooth) and path.suffix.lower() != ".geojson":
        raise InputError(
            f"QuPath's class names and smoothing apply only to outlines; got {path.name}. "
            "Use .geojson."
        )
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        match path.suffix.lower():
            case ".tif" | ".tiff":
                write_label_tiff(temporary_path, result.labels)
            case ".png":
                write_label_png(temporary_path, result.labels)
            case ".geojson":
                write_geojson(
                    temporary_path,
                    result.labels,
                    result.record,
                    uncropped,
                    qupath_names=qupath_names,
                    smooth=smooth,
                )
            case ".csv":
                write_areas(temporary_path, result.labels)
            case _:
                raise InputError(f"Cannot export {path}. Use .ome.tif, .png, .geojson or .csv.")


def export_annotations(
    annotations: Annotations,
    path: str | Path,
    frame: SlideFrame,
    *,
    classes: ClassSet = COLORECTAL_CLASSES,
    uncropped: bool = False,
    overwrite: bool = False,
) -> None:
    """Write `annotations` of the slide `frame` as QuPath GeoJSON, in the colours of `classes`."""
    path = Path(path)
    if path.suffix.lower() != ".geojson":
        raise InputError(f"Cannot export annotations as {path.name}. Use .geojson.")
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        write_annotation_geojson(temporary_path, annotations, classes, frame, uncropped)
