"""Opening a slide with the backend that its content requires."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import openslide
import tifffile

from napari_srma.core.errors import InputError, UnreadableFileError
from napari_srma.core.text import decode_file_name
from napari_srma.slides import discovery
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.backends.base import (
    CONVERSION_REMEDY,
    Backend,
    NotColourError,
    UnsupportedFormatError,
)
from napari_srma.slides.backends.image import open_plain_image
from napari_srma.slides.backends.openslide import OpenSlideBackend
from napari_srma.slides.backends.tiff_metadata import (
    TIFF_MAGICS,
    check_not_truncated,
    has_overlapping_tiles,
    list_pages,
)
from napari_srma.slides.backends.tiff_scenes import list_tiff_scenes
from napari_srma.slides.fingerprint import compute_file_fingerprint, hash_samples
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.sampling import select_sharpest_plane
from napari_srma.slides.scene_paths import create_scene_path, split_scene_path
from napari_srma.slides.scenes import Scene, select_scans
from napari_srma.slides.slide import Slide

_CZI_MAGIC = b"ZISRAWFILE"
_SINGLE_SCENE_SUFFIXES = {".svs", ".ndpi", ".bif", ".qptiff", ".dcm"}

# tifffile warns of every BIF file. One that needs stitching is refused here.
logging.getLogger("tifffile").addFilter(lambda record: "not stitched" not in record.getMessage())


class MultipleScenesError(InputError):
    """The file at `path` holds `scene_count` scans, and none of them was chosen."""

    def __init__(self, path: Path, scene_count: int) -> None:
        super().__init__(path, scene_count)
        self.path, self.scene_count = path, scene_count

    def __str__(self) -> str:
        first, last = (create_scene_path(self.path, number) for number in (1, self.scene_count))
        return (
            f"{self.path} holds {self.scene_count} scenes. Choose one, from {first} to "
            f"{last.name}, or run the file as a cohort, which analyses each."
        )


def _open_with_openslide(path: Path, resources: ExitStack) -> list[Scene]:
    backend = OpenSlideBackend(path)
    resources.callback(backend.close)
    return [Scene.from_backend(backend)]


def _list_tiff_family_scenes(path: Path, vendor: str | None, resources: ExitStack) -> list[Scene]:
    tiff = resources.enter_context(tifffile.TiffFile(path))
    if not tiff.pages:
        raise UnreadableFileError(path, "is truncated or damaged: it holds no image")
    # Aperio's YCbCr JPEG 2000 needs a colour conversion that only OpenSlide makes.
    is_ycbcr_jpeg2000 = tiff.pages.first.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC
    if vendor in {None, "generic-tiff", "aperio"} and not is_ycbcr_jpeg2000:
        return list_tiff_scenes(path, tiff, resources)
    if not tiff.is_ndpi:  # Its offsets overflow past 4 GB.
        check_not_truncated(path, list_pages(tiff))
    try:
        return _open_with_openslide(path, resources)
    except UnsupportedFormatError as error:
        if vendor == "ventana" and has_overlapping_tiles(tiff):
            cause = f"{error.cause}, and its overlapping tiles cannot be read without stitching"
            raise UnsupportedFormatError(path, cause, error.remedy) from error
        if (vendor, tiff.series[0].kind) not in {("ventana", "bif"), ("leica", "scn")}:
            raise
    return list_tiff_scenes(path, tiff, resources)


def _check_format(path: Path) -> None:
    """Refuse files of which a generic reader would see nothing, or only a preview."""
    suffix = path.suffix.lower()
    if suffix == ".vsi":
        cause = "is an Olympus VSI file, of which only a preview can be read"
        raise UnsupportedFormatError(path, cause, CONVERSION_REMEDY)
    if suffix == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").is_file():
        is_incomplete = path.with_suffix("").is_dir()
        missing = "Slidedat.ini in its directory" if is_incomplete else "its directory"
        raise UnreadableFileError(
            path,
            f"is only the preview of a MIRAX slide: {missing} '{path.stem}' is missing",
            "Copy that whole directory beside the file, and give both the same name.",
        )
    if suffix == ".mrxs" and openslide.OpenSlide.detect_format(path) is None:
        cause = "is a MIRAX slide, which is recognised only by the lower-case extension .mrxs"
        raise UnreadableFileError(path, cause, "Rename it.")


def _list_images(path: Path, resources: ExitStack) -> list[Scene]:
    # Each of zarr, pydicom and czifile is slow to import.
    file_path = discovery.find_single_dicom(path) if path.is_dir() else path
    if file_path is None:
        from napari_srma.slides.backends.ome_zarr import list_zarr_scenes

        return list_zarr_scenes(path)
    with file_path.open("rb") as file:
        header = file.read(len(_CZI_MAGIC))
    _check_format(file_path)
    vendor = openslide.OpenSlide.detect_format(file_path)
    is_tiff = header.startswith(TIFF_MAGICS)
    if vendor == "dicom" or (not is_tiff and discovery.has_dicom_magic(file_path)):
        from napari_srma.slides.backends.dicom import open_dicom_planes

        planes = open_dicom_planes(file_path, resources)
        return [Scene(planes[0].levels[0].size, lambda: planes)]
    if header == _CZI_MAGIC:
        from napari_srma.slides.backends.czi import list_czi_scenes

        return list_czi_scenes(file_path, resources)
    if is_tiff:
        return _list_tiff_family_scenes(file_path, vendor, resources)
    if vendor:
        return _open_with_openslide(file_path, resources)
    if format_name := discovery.UNSUPPORTED_FORMATS.get(file_path.suffix.lower()):
        cause = f"is in the {format_name} format, which napari-srma cannot read"
        raise UnsupportedFormatError(file_path, cause, CONVERSION_REMEDY)
    return [Scene.from_backend(open_plain_image(file_path))]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except OSError as error:
        raise UnreadableFileError(
            path,
            f"cannot be opened: {error.strerror or error}",
            "Check the name and your access to it.",
        ) from error
    except Exception as error:  # A damaged header can make a parser raise any exception.
        raise UnreadableFileError(path, f"is truncated or damaged ({error})") from error


def _may_have_scenes(path: Path) -> bool:
    if path.is_dir():
        return discovery.is_zarr(path)
    is_container = discovery.read_header(path).startswith((*TIFF_MAGICS, _CZI_MAGIC))
    return is_container and path.suffix.lower() not in _SINGLE_SCENE_SUFFIXES


def list_scenes(path: str | Path) -> list[Path]:
    """Return a path for `open_slide` for each scan in the file, such as `a.czi#scene-2`.

    Labels and overviews are not scans. A file with one scan, or an unreadable one, gives `[path]`.
    """
    path = Path(path)
    with suppress(InputError), _translate_errors(path), ExitStack() as resources:
        count = len(select_scans(_list_images(path, resources))) if _may_have_scenes(path) else 1
        if count > 1:
            return [create_scene_path(path, number) for number in range(1, count + 1)]
    return [path]


def expand_scenes(paths: Iterable[Path]) -> list[Path]:
    """Replace each file of `paths` that holds several scans by its scenes."""
    return list(dict.fromkeys(scene for path in paths for scene in list_scenes(path)))


def is_supported(path: Path) -> bool:
    """Return whether `path` is a colour image in a readable format. It may still be damaged."""
    try:
        with _translate_errors(path), ExitStack() as resources:
            select_scans(_list_images(path, resources))[0].open_planes()
    except (NotColourError, UnsupportedFormatError):
        return False
    except InputError:
        pass
    return True


def _compute_directory_fingerprint(path: Path, backend: Backend) -> str:
    """Hash the pixels without the corrections that version 0.4.0 lacked, to keep its hashes."""
    if dicom_path := discovery.find_single_dicom(path):
        with suppress(UnreadableFileError), Slide(path.name, OpenSlideBackend(dicom_path)) as slide:
            return slide.fingerprint
    elif isinstance(backend, ArrayBackend):
        backend = backend.copy_uncorrected()
    return Slide(path.name, backend).fingerprint


def _compute_fingerprint(path: Path, scenes: list[Scene], index: int, backend: Backend) -> str:
    if path.is_dir():
        return _compute_directory_fingerprint(path, backend)
    fingerprint = compute_file_fingerprint(path)
    # Version 0.4.0 gave the file's hash to a TIFF's largest scene, but to all of a CZI's together.
    is_largest = scenes[index] is max(scenes, key=lambda scene: scene.area)
    if len(scenes) == 1 or (is_largest and backend.format != "zeiss"):
        return fingerprint
    return hash_samples(index, [fingerprint.encode()])


def open_slide(source: str | Path | np.ndarray, mpp: float | None = None) -> Slide:
    """Open a slide, at its sharpest focal plane. Whole slides are decoded only as they are read.

    Args:
        source: A slide file, an OME-Zarr or DICOM directory, a scene from `list_scenes`, or an RGB
            or RGBA array of shape `(height, width, 3 or 4)`, integer or float.
        mpp: µm per full-resolution pixel, from 0.01 to 100. It overrides the file's value. Of a
            pixel that the file states is not square, it is the shorter side.

    Raises:
        InputError: `source` is missing, damaged or not a colour image, or holds several scenes,
            or `mpp` is out of range.
    """
    resolution = None if mpp is None else Resolution.from_override(mpp)
    if isinstance(source, np.ndarray):
        return Slide("array", ArrayBackend("The array", [source]), resolution)
    name = decode_file_name(Path(source).absolute().name)
    with _translate_errors(Path(source)):
        path, scene_number = split_scene_path(Path(source))
    with _translate_errors(path), ExitStack() as resources:
        scenes = select_scans(_list_images(path, resources))
        if scene_number is None and len(scenes) > 1:
            raise MultipleScenesError(path, len(scenes))
        index = (scene_number or 1) - 1
        if index >= len(scenes):
            raise InputError(f"{path} has no scene {scene_number}: it holds {len(scenes)}.")
        backend = select_sharpest_plane(name, scenes[index].open_planes())
        fingerprint = _compute_fingerprint(path, scenes, index, backend)
        backend.close = resources.pop_all().close  # type: ignore[method-assign]
        return Slide(name, backend, resolution, fingerprint)
