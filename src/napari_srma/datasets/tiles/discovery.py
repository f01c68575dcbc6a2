"""Directories of slides with annotation files beside them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.datasets.recipe import Source
from napari_srma.io.annotations.mask_names import get_exported_slide_name
from napari_srma.slides.discovery import list_slides
from napari_srma.slides.reader import expand_scenes

_ANNOTATION_ENDING = re.compile(
    r"([._ -](masks?|annotations?|truth|labels?))?"
    r"(\.(geojson|json|xml|annotations|ndpa|png|ome|tiff?|gz|zip))+$"
)


@dataclass(frozen=True, kw_only=True)
class AnnotatedSlide:
    source: Source
    slide_path: Path
    mpp: float | None
    """µm per pixel, in place of the file's."""
    annotation_path: Path | None
    absent_classes: tuple[str, ...]
    """The classes that the whole slide is declared free of."""

    @property
    def is_labelled(self) -> bool:
        return bool(self.annotation_path or self.absent_classes)


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _get_slide_names(slide_path: Path) -> set[str]:
    names = slide_path.name, slide_path.stem, slide_path.stem.removesuffix(".ome")
    return set(map(_normalise_name, names))


def _get_annotated_name(path: Path, slide_names: Container[str]) -> str | None:
    """Return the name of the slide that `path` would annotate, or None for another ending.

    `a [x=0,y=0,w=9,h=9].png` is a mask of part of `a`, if that slide is in `slide_names`.
    """
    name, ending_count = _ANNOTATION_ENDING.subn("", _normalise_name(path.name))
    whole_slide_name = get_exported_slide_name(_normalise_name(path.name))
    if whole_slide_name and whole_slide_name in slide_names:
        name = whole_slide_name
    return name if ending_count else None


def match_annotation_files(directory: Path, slide_paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files in `directory` that are named after each slide.

    `a.svs` matches `a.geojson`, `a.svs.xml` and `a_mask.png`, but no file in `slide_paths`.
    """
    resolved_slides = {path.resolve() for path in slide_paths}
    slide_names = {name for path in slide_paths for name in _get_slide_names(path)}
    files_by_name: dict[str, list[Path]] = {}
    for path in directory.glob("[!.]*"):
        name = _get_annotated_name(path, slide_names)
        if name is not None and path.resolve() not in resolved_slides:
            files_by_name.setdefault(name, []).append(path)
    return {
        slide_path: sorted(
            path for name in _get_slide_names(slide_path) for path in files_by_name.get(name, [])
        )
        for slide_path in slide_paths
    }


def _list_slides(directory: Path) -> list[Path]:
    """List the slides in `directory`, without the mask images that are named after another."""
    images = list_slides(directory)
    owners: dict[str, set[Path]] = {}
    for path in images:
        for name in _get_slide_names(path):
            owners.setdefault(name, set()).add(path)

    def is_mask(path: Path) -> bool:
        name = _get_annotated_name(path, owners) or ""
        others = owners.get(name, set()) - {path}
        if name not in _get_slide_names(path) or path.suffix.lower() == ".png":
            return bool(others)
        return any(other.suffix.lower() not in {".png", ".tif", ".tiff"} for other in others)

    return expand_scenes([path for path in images if not is_mask(path)])


def matches_slide(pattern: str, slide_path: Path) -> bool:
    """Return whether `pattern` is the slide's name, with or without its ending, or a glob of it."""
    pattern = _normalise_name(pattern)
    return any(
        name == pattern or fnmatchcase(name, pattern) for name in _get_slide_names(slide_path)
    )


def _list_absent_classes(slide_path: Path, source: Source) -> tuple[str, ...]:
    return tuple(
        class_name
        for class_name, patterns in source.free_of.items()
        if any(matches_slide(pattern, slide_path) for pattern in patterns)
    )


def list_annotated_slides(source: Source) -> list[AnnotatedSlide]:
    """List every slide of `source`, or none if no slide has an annotation or a declaration.

    Raises `InputError` if it is ambiguous which annotation file belongs to a slide.
    """
    slide_paths = _list_slides(source.folder)
    candidates = match_annotation_files(source.folder, slide_paths)
    absent_classes = {path: _list_absent_classes(path, source) for path in slide_paths}
    if not any(absent_classes.values()) and not any(candidates.values()):
        return []
    use_counts = Counter(path for paths in candidates.values() for path in paths)
    for slide_path, paths in candidates.items():
        if sum(use_counts[path] for path in paths) > 1:
            names = ", ".join(path.name for path in paths)
            raise InputError(
                f"The annotations of {slide_path} are ambiguous ({names}). Give each slide one "
                "annotation file, with a name that fits no other slide."
            )
    return [
        AnnotatedSlide(
            source=source,
            slide_path=slide_path,
            mpp=source.mpp,
            annotation_path=next(iter(paths), None),
            absent_classes=absent_classes[slide_path],
        )
        for slide_path, paths in candidates.items()
    ]
