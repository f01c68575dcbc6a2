"""OME-Zarr images, 0.1 to 0.5."""

import math
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import zarr

from napari_srma.core.errors import UnreadableFileError
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.resolution import MICRONS_PER_UNIT, Resolution
from napari_srma.slides.scenes import Scene


def _get_attribute(group: Any, name: str) -> Any:
    return group.attrs.get("ome", group.attrs).get(name)


def _get_scale(metadata: dict[str, Any], axis_index: int) -> float | None:
    transforms = metadata.get("coordinateTransformations", [])
    return next((item["scale"][axis_index] for item in transforms if item["type"] == "scale"), None)


def _get_spacing_um(
    multiscale: dict[str, Any], axis: dict[str, str], axis_index: int
) -> float | None:
    unit_um = MICRONS_PER_UNIT.get(axis.get("unit", ""))
    scales = [_get_scale(item, axis_index) for item in (multiscale["datasets"][0], multiscale)]
    stated_scales = [scale for scale in scales if scale is not None]
    return unit_um * math.prod(stated_scales) if unit_um and stated_scales else None


def _list_downsamples(multiscale: dict[str, Any], axes: str) -> list[tuple[float, float]]:
    """List each level's stated (x, y) downsample, which is 1 where none is stated."""
    scales = [
        [_get_scale(dataset, axes.index(axis)) or 1 for axis in "XY"]
        for dataset in multiscale["datasets"]
    ]
    return [(round(x / scales[0][0], 6), round(y / scales[0][1], 6)) for x, y in scales]


def _list_image_groups(root: Any) -> list[Any]:
    """List the root image, or else the series of a collection such as bioformats2raw writes."""
    if _get_attribute(root, "multiscales"):
        return [root]
    names = _get_attribute(root["OME"], "series") if "OME" in root else None
    names = names or list(takewhile(root.__contains__, map(str, count())))
    names = names or sorted(
        name for name, group in root.groups() if _get_attribute(group, "multiscales")
    )
    return [root[name] for name in names]


def _open_planes(
    path: Path,
    pyramid: list[Any],
    axes: str,
    resolution: Resolution,
    downsamples: list[tuple[float, float]],
    time_index: int,
) -> list[ArrayBackend]:
    if any("pickle" in str(array.metadata.to_dict()).lower() for array in pyramid):
        raise UnreadableFileError(
            path, "is stored as pickles, which can run code", "Export it again."
        )
    plane_count = dict(zip(axes, pyramid[0].shape, strict=False)).get("Z", 1)
    planes = [
        ArrayBackend(path, pyramid, axes, {"T": time_index, "Z": focal_index})
        for focal_index in range(plane_count)
    ]
    for backend in planes:
        backend.format, backend.resolution = "OME-Zarr", resolution
        backend.remove_padding(downsamples)
    return planes


def _list_group_scenes(path: Path, group: Any) -> list[Scene]:
    multiscale = _get_attribute(group, "multiscales")[0]
    pyramid = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    axes = [
        axis if isinstance(axis, dict) else {"name": axis}
        for axis in multiscale.get("axes", "tczyx")
    ]
    letters = "".join(axis["name"][0].upper() for axis in axes)
    x_um, y_um = (
        _get_spacing_um(multiscale, axes[index], index) for index in map(letters.index, "XY")
    )
    resolution = Resolution.from_metadata(x_um, y_um, "OME-Zarr metadata")
    downsamples = _list_downsamples(multiscale, letters)
    open_planes = partial(_open_planes, path, pyramid, letters, resolution, downsamples)
    lengths = dict(zip(letters, pyramid[0].shape, strict=False))
    return [
        Scene(
            size=(lengths["X"], lengths["Y"]),
            open_planes=partial(open_planes, time_index),
            name=f"{multiscale.get('name') or ''} {group.basename}",
            mpp=resolution.mpp,
            is_colour=lengths.get("C") in (3, 4),
        )
        for time_index in range(lengths.get("T", 1))
    ]


def list_zarr_scenes(path: Path) -> list[Scene]:
    error = UnreadableFileError(
        path, "is a directory, but not one OME-Zarr or DICOM slide", "Open a slide inside it."
    )
    try:
        groups = _list_image_groups(zarr.open_group(path, mode="r"))
        scenes = [scene for group in groups for scene in _list_group_scenes(path, group)]
    except (OSError, ValueError, LookupError, TypeError) as cause:
        raise error from cause
    if not scenes:
        raise error
    return scenes
