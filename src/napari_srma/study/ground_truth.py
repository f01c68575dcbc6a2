"""The file of a slide's annotations."""

from pathlib import Path
from typing import Literal

import shapely
from pydantic import BaseModel

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import UnreadableFileError
from napari_srma.io.annotations.drawn import Annotations, AnnotationScoring
from napari_srma.io.annotations.outlines import Region
from napari_srma.io.results.history import archive_files, list_history

DRAWN_TRUTH_FILENAME = "drawn-truth.json"
_CAUSE, _REMEDY = "is damaged, or from a newer napari-srma", "Update it, or move the file away."


class _AnnotationFile(BaseModel):
    format_version: Literal[1] = 1
    regions: list[tuple[str, str]]
    """(name, WKT in full-resolution slide pixels)."""
    scoring: AnnotationScoring = AnnotationScoring()


def load_annotations(directory: Path) -> Annotations:
    """Read the annotations in a slide's result `directory`. Raises `UnreadableFileError`."""
    path = directory / DRAWN_TRUTH_FILENAME
    if not path.exists():
        return Annotations()
    try:
        content = _AnnotationFile.model_validate_json(path.read_bytes())
        geometries = shapely.from_wkt([text for _, text in content.regions])
    except (OSError, ValueError, shapely.errors.ShapelyError) as error:
        raise UnreadableFileError(path, _CAUSE, _REMEDY) from error
    names = (name for name, _ in content.regions)
    return Annotations(tuple(map(Region, names, geometries)), content.scoring)


def save_annotation_change(
    directory: Path, before: Annotations, after: Annotations, *, archives: bool = False
) -> None:
    """Store the change from `before` to `after`, preserving edits made elsewhere.

    The caller holds the slide's lock. The previous file goes to the history if `archives` is
    true, or if no region remains.
    """
    path, stored = directory / DRAWN_TRUTH_FILENAME, load_annotations(directory).regions
    base_regions = set(before.regions)
    removed_elsewhere, known = base_regions.difference(stored), base_regions.union(after.regions)
    regions = [region for region in after.regions if region not in removed_elsewhere]
    regions += [region for region in stored if region not in known]
    if archives or not regions:
        archive_files(directory, [path], "truth", "Earlier annotations")
    if not regions:
        path.unlink(missing_ok=True)
        return
    texts = shapely.to_wkt([region.geometry for region in regions], rounding_precision=-1)
    content = _AnnotationFile(
        regions=[(region.name, text) for region, text in zip(regions, texts, strict=True)],
        scoring=after.scoring,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(content.model_dump_json(), "utf-8")


def import_annotations(directory: Path, source_directory: Path) -> bool:
    """Copy the annotations of `source_directory`, unless `directory` has ever had its own."""
    if (
        not (source_directory / DRAWN_TRUTH_FILENAME).exists()
        or (directory / DRAWN_TRUTH_FILENAME).exists()
        or any(entry.kind == "truth" for entry in list_history(directory))
    ):
        return False
    save_annotation_change(directory, Annotations(), load_annotations(source_directory))
    return True
