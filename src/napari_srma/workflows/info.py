"""Descriptions of files and of this system, for `napari-srma info`."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import MASK_BACKGROUND
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.core.text import decode_file_name
from napari_srma.io.annotations.class_table import read_mask_codes
from napari_srma.io.annotations.masks import MaskAnnotation
from napari_srma.io.annotations.reader import is_outline_file, read_outlines
from napari_srma.io.results.result_directory import (
    LABELS_FILENAME,
    find_result_directory,
    read_summary,
)
from napari_srma.models import external
from napari_srma.models.registry import is_model_reference, list_registered_models, load_model_spec
from napari_srma.slides.backends.base import NotColourError
from napari_srma.slides.backends.image import ImageTooLargeError
from napari_srma.slides.reader import list_scenes, open_slide

_MASK_SAMPLE_SIDE = 2048


def describe_system() -> dict[str, Any]:
    from napari_srma.models.devices import choose_device, describe_device, get_gpu_status

    device = choose_device()
    return {
        "version": version("napari-srma"),
        "device": str(device),
        "device_name": describe_device(device),
        "gpu": get_gpu_status(),
        "models": list(list_registered_models()),
    }


def _describe_mask(path: Path, *, exact_colours: bool = False) -> dict[str, Any]:
    from skimage.measure import label

    mask = MaskAnnotation(path, exact_colours)
    grid = Grid.from_max_side(mask.size, _MASK_SAMPLE_SIDE)
    truth = mask.sample_on_grid(SlideFrame(slide=path.name, slide_size=mask.size), grid, None)
    background_value = (
        truth.names.index(MASK_BACKGROUND) + 1 if MASK_BACKGROUND in truth.names else 0
    )
    return {
        "kind": "mask",
        "width": mask.size[0],
        "height": mask.size[1],
        "regions": label(truth.values, background_value, return_num=True)[1],
        "classes": list(truth.names),
    }


def _describe_image(path: Path, mpp: float | None) -> dict[str, Any]:
    if len(scene_paths := list_scenes(path)) > 1:
        scenes = {
            decode_file_name(scene.name): _describe_image(scene, mpp) for scene in scene_paths
        }
        return {"kind": "slide", **next(iter(scenes.values())), "scenes": scenes}
    try:
        slide = open_slide(path, mpp)
    except (NotColourError, ImageTooLargeError):
        with suppress(InputError):
            return _describe_mask(path)
        raise
    description = {
        "kind": "slide",
        "format": slide.backend.format,
        "width": slide.size[0],
        "height": slide.size[1],
        "mpp": slide.resolution.mpp,
        "mpp_source": slide.resolution.source,
        "scan_offset": slide.backend.scan_offset,
    }
    if slide.frame.pixel_scale != (1, 1):
        description["pixel_scale"] = slide.frame.pixel_scale
    # An image with only a few colours is a mask.
    if slide.backend.format in {"PNG", "BMP"} or slide.backend.has_palette:
        with suppress(InputError):
            return description | _describe_mask(path, exact_colours=True)
    return description


def describe_file(file: str | Path, mpp: float | None = None) -> dict[str, Any]:
    """Return the properties of a slide, a model, a saved result or an annotation file."""
    path = Path(file)
    is_timm = (
        str(file).startswith(external.HUB_PREFIX) or (path / external.CONFIG_FILENAME).is_file()
    )
    if is_timm or is_model_reference(str(file)):
        spec = load_model_spec(file)
        fields = spec.dump_applicable_fields() | {"classes": spec.classes.codes}
        return {"kind": "model", **fields, "cell_um": spec.cell_um if spec.mpp else None}
    result_directory = None if path.name == LABELS_FILENAME else find_result_directory(path)
    if result_directory:
        summary = read_summary(result_directory)
        return {"kind": "result", **summary.model_dump(mode="json", exclude={"classes"})}
    if path.suffix.lower() == ".csv":
        return {"kind": "mask codes", "regions": 0, "classes": list(read_mask_codes(path).values())}
    if not is_outline_file(path):
        return _describe_image(path, mpp)
    outlines = read_outlines(path)
    return {
        "kind": "annotations",
        "format": outlines.format,
        "regions": len(outlines.regions),
        "classes": outlines.names,
        "skipped": outlines.skipped_count,
    }
