"""Finding the slides for a study, and identifying them by content."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.io.results import result_directory as files
from napari_srma.io.results.history import HISTORY_DIRECTORY_NAME
from napari_srma.slides.discovery import walk_slides
from napari_srma.slides.fingerprint import compute_file_fingerprint
from napari_srma.slides.reader import expand_scenes, open_slide
from napari_srma.slides.scene_paths import get_file_path, split_scene_path

_OUTPUT_MARKERS = (
    files.PREDICTION_FILENAME,
    files.AUTOSAVE_FILENAME,
    files.OUTLINES_FILENAME,
    HISTORY_DIRECTORY_NAME,
)


def _is_output(path: Path) -> bool:
    """Return whether `path` is a file that napari-srma wrote. A slide beside it is not."""
    if path.name == files.COMPARISON_FILENAME:
        return bool(files.list_result_directories(path.parent))
    is_output_name = (
        path.name in files.RESULT_FILENAMES
        or path.name.startswith("earlier-corrections-")  # Written by version 0.4.0.
    )
    return is_output_name and any((path.parent / name).exists() for name in _OUTPUT_MARKERS)


def find_slides(paths: Sequence[Path], truth_directory: Path | None = None) -> list[Path]:
    """Return `paths` without duplicates, with each directory replaced by its slides at any depth.

    Each scene of a file is a slide. Results and a subdirectory `truth_directory` are skipped.
    Raises `InputError` for a directory without slides.
    """
    skipped_directory = truth_directory.resolve() if truth_directory else None

    def is_skipped(path: Path) -> bool:
        return _is_output(path) or (bool(skipped_directory) and path.resolve() == skipped_directory)

    slide_paths = []
    for path in paths:
        contained_paths = list(walk_slides(path, is_skipped)) if path.is_dir() else [path]
        if not contained_paths:
            raise InputError(f"{path} holds no slides. Give slide files, or a directory of them.")
        slide_paths += contained_paths
    return expand_scenes({path.resolve(): path for path in slide_paths}.values())


@dataclass(frozen=True)
class SlideIdentity:
    slide_id: str
    is_provisional: bool = False
    """Whether `slide_id` is a hash of the path, because the content cannot be read."""
    file_version: str | None = None


def get_slide_version(path: Path) -> str | None:
    """Return a token that changes with the file, or None for a directory or a missing file."""
    try:
        path = get_file_path(path)
        file_stat = path.stat()
    except OSError:
        return None
    if path.is_dir():
        return None
    return f"{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}"


def identify_slide(path: Path) -> SlideIdentity:
    file_version = get_slide_version(path)
    try:
        if path.is_dir() or split_scene_path(path)[1]:
            with open_slide(path) as slide:
                return SlideIdentity(slide.fingerprint, file_version=file_version)
        if path.stat().st_size:
            return SlideIdentity(compute_file_fingerprint(path), file_version=file_version)
    except (OSError, InputError):
        pass  # Analysing the slide reports the cause.
    path_hash = hashlib.sha256(bytes(path.absolute())).hexdigest()[:32]
    return SlideIdentity(path_hash, is_provisional=True)
