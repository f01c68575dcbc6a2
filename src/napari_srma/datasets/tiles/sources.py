"""From sources to annotated slides and patches, and from those to cached tile sets."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from napari_srma.analysis.evaluation.class_matching import IGNORE_LABEL, parse_class_label
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch, list_patches
from napari_srma.datasets.patch_groups import SourcePatches, list_source_patches
from napari_srma.datasets.recipe import Source
from napari_srma.datasets.tiles.cache import TileSet
from napari_srma.datasets.tiles.discovery import (
    AnnotatedSlide,
    list_annotated_slides,
    matches_slide,
)
from napari_srma.datasets.tiles.patches import cache_patches
from napari_srma.datasets.tiles.slides import cache_slide
from napari_srma.slides.reader import open_slide


@dataclass(frozen=True, kw_only=True)
class LabelledData:
    slides: Sequence[AnnotatedSlide] = ()
    patch_sources: Sequence[SourcePatches] = ()


def _list_patches_beside_slides(directory: Path) -> list[Patch]:
    """List only the subdirectories that are named after a class: others may hold exports."""
    with suppress(InputError):
        return [
            patch
            for patch in list_patches(directory)
            if parse_class_label(patch.label, COLORECTAL_CLASSES) not in {None, IGNORE_LABEL}
        ]
    return []


def _prefer_file_resolution(annotated: AnnotatedSlide) -> AnnotatedSlide:
    with open_slide(annotated.slide_path) as slide:
        return replace(annotated, mpp=slide.resolution.mpp or annotated.mpp)


def _check_declarations(source: Source, slides: Sequence[AnnotatedSlide]) -> None:
    """Refuse a `free_of` pattern that matches no slide of any source with the same `free_of`."""
    paths = [slide.slide_path for slide in slides if slide.source.free_of == source.free_of]
    for class_name, patterns in source.free_of.items():
        for pattern in patterns:
            if not any(matches_slide(pattern, path) for path in paths):
                raise InputError(
                    f"No slide in {source.folder} is named '{pattern}', which is declared free of "
                    f"{class_name}. Give a slide's file name, or a pattern such as colitis*."
                )


def list_labelled_data(sources: Sequence[Source]) -> LabelledData:
    """List the annotated slides and the labelled patches of `sources`.

    An `mpp` that patches share is the patches' resolution, so a slide that states its own keeps it.
    """
    slides, patch_sources = [], []
    for source in sources:
        source_slides = list_annotated_slides(source)
        slides += source_slides
        if not source_slides:
            patch_sources += list_source_patches([source])
        elif patches := _list_patches_beside_slides(source.folder):
            patch_sources.append((source, patches))
    for source in sources:
        _check_declarations(source, slides)
    patch_mpps = {source.mpp for source, _ in patch_sources if source.mpp}
    slides = [
        _prefer_file_resolution(slide) if slide.mpp in patch_mpps else slide for slide in slides
    ]
    return LabelledData(slides=slides, patch_sources=patch_sources)


def cache_tile_sets(
    data: LabelledData,
    *,
    cell_um: float,
    patch_um: float,
    cache_directory: Path,
    progress: Progress,
) -> list[TileSet]:
    """Return a tile set for each slide, in order, and then one for each label of each source."""
    tile_sets = []
    if data.slides:
        progress.start_stage("Indexing slides", len(data.slides))
    for slide in data.slides:
        tile_sets.append(
            cache_slide(slide, cell_um=cell_um, cache_directory=cache_directory, progress=progress)
        )
        progress.advance()
    if data.patch_sources:
        patch_count = sum(len(patches) for _, patches in data.patch_sources)
        progress.start_stage("Reading patches", patch_count)
    for source, patches in data.patch_sources:
        patches_by_label = defaultdict(list)
        for patch in patches:
            patches_by_label[patch.label].append(patch)
        tile_sets += [
            cache_patches(
                same_label,
                source,
                cell_um=cell_um,
                patch_um=patch_um,
                cache_directory=cache_directory,
                progress=progress,
            )
            for same_label in patches_by_label.values()
        ]
    return tile_sets
