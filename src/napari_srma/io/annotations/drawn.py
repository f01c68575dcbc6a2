"""A slide's annotation layer: its regions, and how their names are scored."""

import colorsys
import zlib
from dataclasses import dataclass, field

from pydantic import BaseModel

from napari_srma.analysis.evaluation.class_matching import IGNORE_LABEL, match_class_name
from napari_srma.core.classes import ClassSet, TissueClass
from napari_srma.io.annotations.outlines import Outlines, Region

IGNORE_CLASS = TissueClass(IGNORE_LABEL, "Ignore", (90, 90, 90))
ANNOTATIONS_SOURCE = "the annotation layer"


class AnnotationScoring(BaseModel, frozen=True):
    """The options of `evaluate` that say what a slide's annotations mean."""

    matches: dict[str, str] = {}
    mask_codes: dict[str, str] = {}
    unannotated_negative: bool = False
    complex_stroma: bool = False


@dataclass(frozen=True)
class Annotations:
    """Regions in full-resolution slide pixels. Where they overlap, the smaller takes precedence."""

    regions: tuple[Region, ...] = ()
    scoring: AnnotationScoring = field(default_factory=AnnotationScoring)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(region.name for region in self.regions))

    def to_outlines(self) -> Outlines:
        return Outlines("napari-srma", list(self.regions), source=ANNOTATIONS_SOURCE)

    def resolve_class(self, name: str, classes: ClassSet) -> TissueClass:
        """Return the member of `classes` that `name` is scored as, or else a class of its own."""
        name = self.scoring.mask_codes.get(name, name)
        label = match_class_name(name, classes, classes.default_target.code, self.scoring.matches)
        for tissue_class in (*classes, IGNORE_CLASS):
            if tissue_class.code == label:
                return tissue_class
        hue = zlib.crc32((label or name).encode()) / 2**32
        red, green, blue = map(round, colorsys.hsv_to_rgb(hue, 0.9, 200))
        return TissueClass(label or name, label or name, (red, green, blue))
