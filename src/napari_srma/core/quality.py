"""The outcome of a slide's quality check, and the kinds of artefact."""

from enum import IntEnum
from typing import Literal

import numpy as np
from pydantic import BaseModel

from napari_srma.core.classes import ClassSet, TissueClass

NO_ARTEFACT = 0


class ArtefactKind(IntEnum):
    """The values of an artefact mask. They are stored in result directories."""

    FOLD = 1
    INK = 2
    BUBBLE = 3
    OUT_OF_FOCUS = 4

    @property
    def key(self) -> str:
        """The kind's key in `Quality.artefact_mm2`."""
        return self.name.lower()

    @property
    def title(self) -> str:
        return self.key.replace("_", " ").capitalize()

    @property
    def colour(self) -> tuple[int, int, int]:
        return _ARTEFACT_COLOURS[self]


_ARTEFACT_COLOURS = {
    ArtefactKind.FOLD: (0, 255, 255),
    ArtefactKind.INK: (255, 110, 0),
    ArtefactKind.BUBBLE: (118, 255, 3),
    ArtefactKind.OUT_OF_FOCUS: (96, 125, 139),
}
"""None is pink or purple, which would vanish on H&E."""
ARTEFACT_CLASSES = ClassSet(
    tuple(TissueClass(kind.key, kind.title, kind.colour) for kind in ArtefactKind)
)
"""The kinds as classes, whose label values equal the kinds."""


class Quality(BaseModel, frozen=True):
    """Whether a result can be trusted without a review of the slide."""

    status: Literal["ok", "review"] = "ok"
    reasons: tuple[str, ...] = ()
    """One sentence for each cause of the status "review"."""
    artefact_mm2: dict[str, float] = {}
    """The area that is excluded from the map, by `ArtefactKind.key`. Absent kinds are omitted."""
    notes: tuple[str, ...] = ()
    """Sentences that need no action: applied corrections, and checks that could not run."""
    accepted: bool = False
    """Whether the user has accepted the result despite `reasons`."""

    @property
    def needs_acceptance(self) -> bool:
        return self.status == "review" and not self.accepted

    @property
    def label(self) -> str:
        """The status for display: "ok", "review" or "accepted"."""
        return "accepted" if self.status == "review" and self.accepted else self.status


def measure_artefact_areas(artefacts: np.ndarray, cell_mm2: float) -> dict[str, float]:
    """Return the mm² of each kind that occurs in the uint8 mask `artefacts`, by its key."""
    counts = np.bincount(artefacts[artefacts != NO_ARTEFACT], minlength=len(ArtefactKind) + 1)
    return {
        kind.key: round(int(counts[kind]) * cell_mm2, 6) for kind in ArtefactKind if counts[kind]
    }


def format_artefact_areas(artefact_mm2: dict[str, float]) -> str:
    """Return a phrase such as "fold 0.12 mm², ink 0.40 mm²", or "" if there is no artefact."""
    return ", ".join(
        f"{key.replace('_', ' ')} {area:.{2 if area >= 0.1 else 3}f} mm²"
        for key, area in artefact_mm2.items()
    )
