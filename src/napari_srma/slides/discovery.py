"""Finding the slides in a directory, including slides that are themselves directories."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from napari_srma.slides.backends.tiff_metadata import TIFF_MAGICS

READABLE_SUFFIXES = (
    ".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".dicom", ".vms", ".vmu", ".svslide", ".czi",
    ".avs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif", ".ptiff", ".zarr",
    ".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2",
)  # fmt: skip
UNSUPPORTED_FORMATS = {
    ".vsi": "Olympus VSI", ".isyntax": "Philips iSyntax", ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBio", ".sdpc": "SDPC", ".zvi": "Zeiss ZVI", ".lif": "Leica LIF", ".nd2": "Nikon ND2",
    ".ims": "Imaris", ".svp": "SVP", ".tmap": "TMAP", ".mds": "Motic MDS", ".mdsx": "Motic MDSX",
}  # fmt: skip
"""Slides that are listed, so that each gets a row that says why it failed."""
SLIDE_SUFFIXES = (*READABLE_SUFFIXES, *UNSUPPORTED_FORMATS)
_PLAIN_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_DICOM_MAGIC, _DICOM_MAGIC_OFFSET = b"DICM", 128
_SERIES_UID_TAG = 0x0020000E


def is_zarr(path: Path) -> bool:
    return (path / ".zgroup").exists() or (path / "zarr.json").exists()


def read_header(path: Path) -> bytes:
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(_DICOM_MAGIC_OFFSET + len(_DICOM_MAGIC))
    except OSError:
        return b""


def has_dicom_magic(path: Path) -> bool:
    return read_header(path)[_DICOM_MAGIC_OFFSET:] == _DICOM_MAGIC


def is_dicom(path: Path) -> bool:
    """Detect DICOM by its suffix, or by content, since its files are often named by UID."""
    suffix = path.suffix.lower()
    if suffix in SLIDE_SUFFIXES or path.name == "DICOMDIR":
        return suffix in {".dcm", ".dicom"}
    return has_dicom_magic(path)


def _may_be_slide(path: Path) -> bool:
    return (
        path.suffix.lower() in SLIDE_SUFFIXES
        or is_dicom(path)
        or read_header(path).startswith(TIFF_MAGICS)
    )


def _get_slide_key(path: Path) -> object:
    """Return a key that is equal for all files of one slide, such as a DICOM series."""
    if not is_dicom(path):
        return path
    from pydicom import filereader  # It is slow to import.

    try:
        with path.open("rb") as file:
            header = filereader.read_partial(file, lambda tag, *_: tag > _SERIES_UID_TAG)
        return header.get("SeriesInstanceUID") or path
    except Exception:  # A damaged header can make the parser raise any exception.
        return path


def _list_slide_files(directory: Path) -> list[Path]:
    """List one file for each slide directly in `directory`."""
    files = [path for path in sorted(directory.glob("[!.]*")) if _may_be_slide(path)]
    return list({_get_slide_key(file): file for file in files}.values())


def _select_single_dicom(files: list[Path]) -> Path | None:
    scans = [file for file in files if file.suffix.lower() not in _PLAIN_IMAGE_SUFFIXES]
    return scans[0] if len(scans) == 1 and is_dicom(scans[0]) else None


def find_single_dicom(directory: Path) -> Path | None:
    """Return a file of the DICOM slide in `directory`, if it holds no other scan."""
    return _select_single_dicom(_list_slide_files(directory))


def is_slide_directory(path: Path) -> bool:
    return is_zarr(path) or find_single_dicom(path) is not None


def list_slides(directory: Path) -> list[Path]:
    return sorted(
        {*_list_slide_files(directory), *filter(is_slide_directory, directory.glob("[!.]*"))}
    )


def walk_slides(root: Path, is_output: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield everything at any depth of `root` that may be a slide, following symbolic links.

    Paths for which `is_output` is true are skipped. An unreadable directory is yielded, so that
    opening it reports the error.
    """
    pending, visited = [root], set()
    while pending:
        directory = pending.pop()
        if (resolved := directory.resolve()) in visited:
            continue
        visited.add(resolved)
        try:
            with os.scandir(directory) as entries:
                subdirectories = sorted(Path(entry) for entry in entries if entry.is_dir())
        except OSError:
            yield directory
            continue
        if is_zarr(directory) or directory.suffix.lower() == ".zarr":
            yield directory
            continue
        files = [path for path in _list_slide_files(directory) if not path.is_dir()]
        dicom_path = _select_single_dicom(files)
        yield from (
            directory if path == dicom_path else path for path in files if not is_output(path)
        )
        pending += [
            path
            for path in reversed(subdirectories)
            if not path.name.startswith(".") and not is_output(path)
        ]
